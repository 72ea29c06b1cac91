/* What node.py wrote in /dev/standin: the GPUs, and the faults to play. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool read_node(Node *node) {
    FILE *file = fopen("/dev/standin/gpus", "re");
    if (!file)
        return false;
    *node = (Node){0};
    bool found = fscanf(file, "%31s", node->version) == 1;
    for (Gpu *gpu = node->gpus; node->count < MAX_GPUS; gpu++, node->count++) {
        if (fscanf(file, "%d %d %47s %63[^\n]", &gpu->minor, &gpu->mig, gpu->name, gpu->model) != 4)
            break;
        parse_uuid(gpu->name, &gpu->uuid);
    }
    fclose(file);
    return found;
}

bool parse_uuid(const char *text, Uuid *uuid) {
    if (strncmp(text, "GPU-", 4))
        return false;
    text += 3;
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        if (sscanf(text, "%2hhx", &uuid->bytes[i]) != 1)
            return false;
    }
    return true;
}

int open_gpu(int minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    return open(path, O_RDWR | O_CLOEXEC);
}

void process_name(pid_t pid, char name[16]) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    FILE *file = fopen(path, "re");
    if (!file || fscanf(file, "%15s", name) != 1)
        strcpy(name, "?");
    if (file)
        fclose(file);
}

void note(const char *call, pid_t pid, int result) {
    char name[16];
    process_name(pid, name);
    int log = open("/dev/standin/calls", O_WRONLY | O_APPEND | O_CLOEXEC);
    dprintf(log, "%s %s %d\n", call, name, result);
    close(log);
}

/* A fault is a file named CALL.PROCESS.KIND that holds a number, and whether it plays only once. */
bool fault(const char *call, pid_t pid, const char *kind, int *number) {
    char name[16], path[96];
    process_name(pid, name);
    const char *subjects[] = {name, "any"};
    for (int i = 0; i < 2; i++) {
        snprintf(path, sizeof path, "/dev/standin/faults/%s.%s.%s", call, subjects[i], kind);
        FILE *file = fopen(path, "re");
        if (!file)
            continue;
        int value, once;
        bool whole = fscanf(file, "%d %d", &value, &once) == 2;
        fclose(file);
        if (whole && (!once || unlink(path) == 0)) {
            if (number)
                *number = value;
            return true;
        }
    }
    return false;
}

void wait_while_hung(const char *call, pid_t pid) {
    if (fault(call, pid, "hang", NULL))
        note(call, pid, -1);
    while (fault(call, pid, "hang", NULL))
        usleep(10000);
}
