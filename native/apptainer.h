#pragma once

#include <stdbool.h>

/* By the last step of its path. The undo log's library, which also asks, has no strcmp. */
static inline bool is_apptainer(const char *path) {
    static const char *const NAMES[] = {"apptainer", "singularity"};
    for (const char *at = path; *at; at++)
        path = *at == '/' ? at + 1 : path;
    for (int n = 0; n < 2; n++)
        for (const char *name = NAMES[n], *at = path; *name == *at; name++, at++)
            if (!*name)
                return true;
    return false;
}
