/* The parts of the preloaded library. */
#pragma once

#include "undo.h"

#define EXPORTED __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))

/* library.c */
HIDDEN long intercept(long number, const long *arguments, bool cancels);
HIDDEN bool map_table(const char *path);
HIDDEN uint32_t own_thread(void);
HIDDEN bool take_lock(uint32_t thread);
HIDDEN void tell_gap(const char *path, const char *why);

/* libc.c */
HIDDEN extern int (*set_cancel_type)(int type, int *before);

/* programs.c */
HIDDEN long execute(int folder, const char *path, char **argv, char **variables, int flags);
HIDDEN bool is_go(const char *notes, size_t size);
HIDDEN void hide_from(char **variables, const char *own);

/* cpu_time.c. Each returns minus the error's number. */
struct timespec;
struct rusage;
struct tms;
HIDDEN extern int (*read_clock)(int clock, struct timespec *time); /* The vDSO's. */
HIDDEN long clock_time(int clock, struct timespec *time);
HIDDEN long usage_of(int who, struct rusage *usage);
HIDDEN long ticks_of(struct tms *used);
