/* The one stream of a process, on which the stand-in NCCL's work finishes in order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Those of one descriptor and direction move in order, and all others side by side. */
typedef struct Transfer {
    struct Transfer *next;
    int fd;
    bool sends;
    char *bytes;
    size_t left;
} Transfer;

typedef struct Ending {
    struct Ending *next;
    void (*function)(void *);
    void *argument;
} Ending;

typedef struct Kernel {
    struct Kernel *next;
    Transfer *transfers;
    Ending *endings;
} Kernel;

void add_transfer(Kernel *kernel, int fd, bool sends, const void *bytes, size_t size);
void add_ending(Kernel *kernel, void (*function)(void *), void *argument);
/* Both free it. */
void run(Kernel *kernel);
void launch(Kernel *kernel);
