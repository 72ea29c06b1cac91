/* Preloaded into `criu restore`, to put the job under a new filter for its recorder.
 *
 * The saved one is of no use, since a filter cannot be given a new listener, and CRIU itself may be
 * under none. Init leads a session before it makes any child, so all of the job inherits this one. */
#include "../../../../native/undo/filter.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static pid_t init;

__attribute__((constructor)) static void learn_init(void) {
    init = atoi(getenv("REPRISE_INIT"));
}

pid_t setsid(void) {
    if (getpid() == init) {
        int listener = install_filter();
        if (listener < 0 || sigqueue(1, SIGUSR1, (union sigval){.sival_int = listener}) < 0) {
            perror("reprise: cannot trap the job's changes to files, which takes Linux 5.9");
            return -1;
        }
        syscall(SYS_write, -1, NULL, 0, 0, 0, 0); /* Returns once the keeper has the listener. */
        close(listener);
    }
    return syscall(SYS_setsid);
}
