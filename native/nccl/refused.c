/* Calls after which the gate no longer knows what the ranks wait for. They are only noted. */
#include "gate.h"

/* Their arguments are integers and pointers, and passing on too many does no harm. */
#define REFUSED(name, what, last_step)                                                             \
    EXPORT ncclResult_t name(long a, long b, long c, long d, long e, long f, long g, long h,       \
                             long i, long j, long k) {                                             \
        refuse(what " (" #name ")");                                                               \
        return last_step(REAL(name, a, b, c, d, e, f, g, h, i, j, k));                             \
    }

REFUSED(ncclCommShrink, "communicators that change in size", )
REFUSED(ncclCommRevoke, "communicators that change in size", )
REFUSED(ncclCommGrow, "communicators that change in size", )
REFUSED(ncclCommSuspend, "communicators that it suspends itself", )
REFUSED(ncclCommWindowRegister, "symmetric memory", )
REFUSED(ncclDevCommCreate, "NCCL's device API", )
REFUSED(ncclPutSignal, "one-sided calls", )
REFUSED(ncclSignal, "one-sided calls", )
REFUSED(ncclWaitSignal, "one-sided calls", )
REFUSED(ncclGroupSimulateEnd, "simulated groups", leave)
