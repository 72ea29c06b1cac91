/* PyTorch aborts a collective that is ten minutes old, without asking whether it has finished, and
 * starts that clock before it calls NCCL. So its check is left out while the gate is closed, and for
 * as long again afterwards. A collective that really hangs is found that much later. */
#include "gate.h"

#include <time.h>

/* bool c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout(std::optional<std::chrono::milliseconds>) */
#define CHECK_TIMEOUT                                                                              \
    "_ZN4c10d16ProcessGroupNCCL8WorkNCCL12checkTimeoutE"                                           \
    "St8optionalINSt6chrono8durationIlSt5ratioILl1ELl1000EEEEE"

EXPORT bool check_timeout(void *work, long milliseconds, long is_given) __asm__(CHECK_TIMEOUT);

bool check_timeout(void *work, long milliseconds, long is_given) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (LOAD(table->state) != OPEN ||
        now.tv_sec * 1000000000ULL + now.tv_nsec < LOAD(table->excused_until_ns))
        return false;
    return FOUND(CHECK_TIMEOUT, typeof(&check_timeout))(work, milliseconds, is_given);
}
