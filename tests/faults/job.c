/* The campaign's job, as small as a job with a thread, a child and files can be:
 *
 *     job CONTROL SCRATCH
 *
 * It takes stage N once the file CONTROL is N bytes long, and ends when that file is gone. Each
 * line depends on all of its memory, on its thread and child, and on their signal masks. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))
enum { WORDS = 1 << 15, TOO_LARGE_TO_COPY = 65 << 20 };

typedef struct { int asked[2], answered[2]; } Partner;
static uint64_t memory[WORDS];

static uint64_t mix(uint64_t a, uint64_t b) {
    a = (a ^ b) * 0x9E3779B97F4A7C15 + 1;
    return a ^ a >> 29;
}

static uint64_t blocked(void) {
    union { sigset_t set; uint64_t first; } mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask.set);
    return mask.first;
}

static void *serve(void *partner) {
    Partner *own = partner;
    for (uint64_t state = 0, word; read(own->asked[0], &word, 8) == 8;) {
        state = mix(state + blocked(), word);
        MUST(write(own->answered[1], &state, 8) == 8);
    }
    return NULL;
}

static uint64_t ask(Partner *partner, uint64_t word) {
    MUST(write(partner->asked[1], &word, 8) == 8 && read(partner->answered[0], &word, 8) == 8);
    return word;
}

#ifdef GPU
static uint64_t on_gpu(uint64_t word) {
    static void *cuda, *context, *buffer;
    uint64_t state = 0;
#define CALL(name, ...) MUST(((int (*)())dlsym(cuda, name))(__VA_ARGS__) == 0)
    if (!cuda) {
        MUST(cuda = dlopen("libcuda.so.1", RTLD_NOW));
        CALL("cuInit", 0);
        CALL("cuDevicePrimaryCtxRetain", &context, 0);
        CALL("cuCtxSetCurrent", context);
        CALL("cuMemAlloc_v2", &buffer, (size_t)4096);
    } else {
        CALL("cuMemcpy", &state, buffer, sizeof state);
    }
    state = mix(state, word);
    CALL("cuMemcpy", buffer, &state, sizeof state);
    return state;
}
#else
#define on_gpu(word) (word)
#endif

static int appended(const char *path) {
    int fd = open(path, O_RDWR | O_CREAT | O_APPEND, 0644);
    MUST(fd >= 0);
    return fd;
}

int main(int argc, char **argv) {
    signal(SIGTERM, SIG_IGN); /* It gets that of a stop which fails. */
    MUST(write(appended("starts"), "x", 1) == 1);
    Partner child, thread;
    MUST(!pipe(child.asked) && !pipe(child.answered));
    if (!fork()) {
        close(child.asked[1]);
        return serve(&child) != NULL;
    }
    close(child.answered[1]);
    MUST(!pipe(thread.asked) && !pipe(thread.answered));
    MUST(!pthread_create(&(pthread_t){0}, NULL, serve, &thread));
    int log = appended("log"), large = appended("large"), scratch = appended(argv[2]);
    MUST(!ftruncate(large, TOO_LARGE_TO_COPY));

    uint64_t word = 0;
    struct stat control;
    for (int stage = 1;; stage++) {
        while (!stat(argv[1], &control) && control.st_size < stage)
            usleep(30000);
        if (access(argv[1], F_OK))
            break;
        word = on_gpu(ask(&child, ask(&thread, word + blocked())));
        for (int n = 0; n < WORDS; n++)
            word = memory[n] = mix(word, memory[n]);
        uint64_t noted;
        for (off_t at = 0; pread(scratch, &noted, 8, at) == 8; at += 8)
            word = mix(word, noted);
        MUST(write(scratch, &word, 8) == 8);

        char line[64], name[32];
        int length = sprintf(line, "stage %d %016lx\n", stage, word);
        sprintf(name, "result-%d", stage);
        int result = open(name, O_WRONLY | O_CREAT | O_TRUNC, 0644);
        int files[] = {result, log, large, 1};
        for (int n = 0; n < 4; n++)
            MUST(write(files[n], line, length) == length);
        close(result);
    }
    unlink(argv[2]);
    puts("done");
}
