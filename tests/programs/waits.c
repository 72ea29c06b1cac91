/* Usage: waits SECONDS. Each thread waits that long in its own way, and says how it ended. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const char *const names[] = {"nanosleep", "raw nanosleep", "usleep", "poll", "epoll_wait",
                                    "sigtimedwait", "recv", "read", "sem_timedwait"};
static int seconds;

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int timed_out(long way) {
    struct timespec length = {seconds}, end = {now(CLOCK_REALTIME) + seconds + 1};
    struct epoll_event event;
    sigset_t none;
    sem_t semaphore;
    int pair[2];
    sigemptyset(&none), sem_init(&semaphore, 0, 0), socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(*pair, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){seconds}, sizeof(struct timeval));
    switch (way) {
    case 0: return nanosleep(&length, NULL) == 0 && length.tv_sec == seconds;
    case 1: return syscall(SYS_nanosleep, &length, NULL) == 0;
    case 2: return usleep(seconds * 1000000) == 0;
    case 3: return poll(&(struct pollfd){*pair, POLLIN}, 1, seconds * 1000) == 0;
    case 4: return epoll_wait(epoll_create(1), &event, 1, seconds * 1000) == 0;
    case 5: return sigtimedwait(&none, NULL, &length) < 0 && errno == EAGAIN;
    case 6: return recv(*pair, &event, 1, 0) < 0 && errno == EAGAIN;
    case 7: return read(*pair, &event, 1) < 0 && errno == EAGAIN;
    default: return sem_timedwait(&semaphore, &end) < 0 && errno == ETIMEDOUT;
    }
}

static void *wait_so(void *way) {
    clockid_t clock = (long)way == 8 ? CLOCK_REALTIME : CLOCK_MONOTONIC;
    double began = now(clock);
    if (!timed_out((long)way) || now(clock) - began < seconds)
        printf("%s ended after %.1f s: %m\n", names[(long)way], now(clock) - began);
    return NULL;
}

static void *wait_for_ever(void *unused) {
    epoll_wait(epoll_create(1), &(struct epoll_event){0}, 1, -1);
    printf("a wait without a time-out ended: %m\n");
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[sizeof names / sizeof *names], endless;
    seconds = atoi(argv[1]);
    setlinebuf(stdout);
    pthread_create(&endless, NULL, wait_for_ever, NULL);
    for (long way = 0; way < sizeof threads / sizeof *threads; way++)
        pthread_create(threads + way, NULL, wait_so, (void *)way);
    puts("waiting");
    for (long way = 0; way < sizeof threads / sizeof *threads; way++)
        pthread_join(threads[way], NULL);
    puts("done");
}
