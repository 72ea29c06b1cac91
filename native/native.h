/* One static program with several roles, chosen by the name it is started under.
 *
 * Most roles run inside a job's namespaces, where there may be no Python and where nothing can be
 * trusted: they read no configuration, search no PATH and load no library. */
#pragma once

#include <stdbool.h>

#define EXIT_REFUSED 125

int launcher_main(char **argv);
int init_main(char **argv);
int enter_main(char **argv);
int hook_main(const char *action);

/* Reports the failed action with errno, and exits. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Closes every descriptor from `lowest` up, except those in `keep`. */
void close_others(int lowest, const int *keep, int count);

void write_file(const char *path, const char *text);
void deny_io_uring(void);

/* The keeper and what it needs of `enter`. */
void unshare_for_restore(long long monotonic, long long boottime);
void furnish_namespaces(long last_pid);
_Noreturn void keep(int criu, int link, int job_init);

void become(unsigned uid, unsigned gid, const unsigned *groups, int count, unsigned long long caps);
void limit_capabilities(unsigned long long caps);
void enter_own_user_namespace(void);
