/* CRIU's hook: holds the job, frozen and whole, until the worker lets it go.
 *
 * Its stdout is CRIU's log, which the worker has made a socket. The log also carries names that
 * the job chose, so the hook announces itself with a word that the job cannot know. */
#include "native.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int hook_main(const char *action) {
    if (strcmp(action, "post-dump") != 0 && strcmp(action, "post-restore") != 0)
        return 0;
    const char *word = getenv("REPRISE_HOLD");
    char go;
    return word && dprintf(1, "%s\n", word) > 0 && read(1, &go, 1) == 1 ? 0 : 1;
}
