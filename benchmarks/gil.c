/* Counts the ticks of CPU time at which the running thread has Python's lock. */
#include <signal.h>

int PyGILState_Check(void);
long held;

static void tick(int number) { __atomic_add_fetch(&held, PyGILState_Check(), __ATOMIC_RELAXED); }

void count(void) { sigaction(SIGPROF, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, 0); }
