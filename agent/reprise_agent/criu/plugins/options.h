/* CRIU gives a plugin no options, so it reads the command line. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first answer other than 0 that `ask` gives for the rest of an argument that begins so. */
static long find_option(const char *start, long (*ask)(char *rest, int detail), int detail) {
    FILE *arguments = fopen("/proc/self/cmdline", "re");
    char *argument = NULL;
    size_t size = 0;
    long answer = 0;

    if (!arguments)
        return 0;
    while (!answer && getdelim(&argument, &size, '\0', arguments) > 0)
        if (!strncmp(argument, start, strlen(start)))
            answer = ask(argument + strlen(start), detail);
    free(argument);
    fclose(arguments);
    return answer;
}
