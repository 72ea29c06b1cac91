/* A stand-in for NVIDIA's driver. README.md says how it works. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define EXPORT __attribute__((visibility("default")))

#define MAX_GPUS 8
#define GPU_BYTES (256L << 20)
#define BLOCK (2L << 20)
#define CONTEXT_ADDRESS ((char *)0x200400000)
#define CAPTURING_STREAM 0xCA

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    OPERATING_SYSTEM = 304,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
};
enum { RUNNING, LOCKED, CHECKPOINTED, FAILED, CHECKPOINTING, RESTORING };

typedef struct { unsigned char bytes[16]; } Uuid;
typedef struct { Uuid old, new; } Pair;

typedef struct {
    int minor, mig;
    Uuid uuid;
    char name[48], model[64];
} Gpu;

/* node.c */
typedef struct {
    char version[32];
    int count;
    Gpu gpus[MAX_GPUS];
} Node;

bool read_node(Node *node);
bool parse_uuid(const char *text, Uuid *uuid);
int open_gpu(int minor);
void process_name(pid_t pid, char name[16]);
void note(const char *call, pid_t pid, int result);
bool fault(const char *call, pid_t pid, const char *kind, int *number);
void wait_while_hung(const char *call, pid_t pid);

/* control.c */
enum { STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK, EXPORT_MEMORY, IMPORT_MEMORY, COMPLETE };

typedef struct {
    long tag;
    int call;
    unsigned timeout_ms, pair_count, retained; /* A bit for each minor with the caller's context. */
    Pair pairs[MAX_GPUS];
} Request;

typedef struct { int minor; off_t start; size_t size; } Extent;
typedef struct { long tag; int result, state, count; Extent extents[16]; } Answer;

void start_restore_thread(void);
int call(const char *name, int pid, Request request, Answer *answer);

/* storage.c */
int begin_operation(const char *name, int pid, Request request, void **operation);

/* cuda.c. The last three are for nccl.c. */
extern bool initialized;
extern unsigned retained;
int obey(const Request *request, Answer *answer), ordinal_of(int minor);
EXPORT void standin_launch(void), standin_finish(void), standin_share(int more);
