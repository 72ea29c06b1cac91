/* NCCL's types, as far as the gate needs them. A test puts the real header in front. */
#pragma once

#include <stddef.h>

#ifndef NCCL_H_
typedef struct ncclComm *ncclComm_t;
typedef struct ncclConfig ncclConfig_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct { char internal[128]; } ncclUniqueId;
typedef enum { ncclSuccess, ncclInvalidUsage = 5, ncclInProgress = 7 } ncclResult_t;
typedef int ncclDataType_t, ncclRedOp_t;
#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_SUSPEND_MEM 1
#endif

ncclResult_t ncclGetVersion(int *), ncclGroupStart(void), ncclGroupEnd(void);
ncclResult_t ncclCommCount(ncclComm_t, int *), ncclCommUserRank(ncclComm_t, int *);
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *);
