#include "stream.h"
#include "standin.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define APPEND(list, ...)                                                                          \
    ({                                                                                             \
        typeof(&list) end = &list;                                                                 \
        while (*end)                                                                               \
            end = &(*end)->next;                                                                   \
        *end = __VA_ARGS__;                                                                        \
    })

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t launched = PTHREAD_COND_INITIALIZER;
static Kernel *queue;

void add_transfer(Kernel *kernel, int fd, bool sends, const void *bytes, size_t size) {
    Transfer *transfer = malloc(sizeof *transfer);
    *transfer = (Transfer){NULL, fd, sends, (char *)bytes, size};
    APPEND(kernel->transfers, transfer);
}

void add_ending(Kernel *kernel, void (*function)(void *), void *argument) {
    Ending *ending = malloc(sizeof *ending);
    *ending = (Ending){NULL, function, argument};
    APPEND(kernel->endings, ending);
}

static void move(Transfer *transfer) {
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    ssize_t moved = transfer->sends ? send(transfer->fd, transfer->bytes, transfer->left, flags)
                                    : recv(transfer->fd, transfer->bytes, transfer->left, flags);
    if (moved > 0)
        transfer->bytes += moved, transfer->left -= moved;
    else if (moved == 0 || errno != EAGAIN)
        perror("NCCL has lost a peer"), _exit(6);
}

void run(Kernel *kernel) {
    for (int count = 1; count;) {
        struct pollfd waits[256];
        count = 0;
        for (Transfer *each = kernel->transfers; each; each = each->next) {
            struct pollfd wait = {each->fd, each->sends ? POLLOUT : POLLIN};
            bool is_first = each->left;
            for (int n = 0; n < count; n++)
                is_first &= waits[n].fd != wait.fd || waits[n].events != wait.events;
            if (is_first && (move(each), each->left))
                waits[count++] = wait;
        }
        if (count)
            poll(waits, count, -1);
    }
    for (Transfer *each; (each = kernel->transfers); free(each))
        kernel->transfers = each->next;
    for (Ending *each; (each = kernel->endings); free(each))
        kernel->endings = each->next, each->function(each->argument);
    free(kernel);
}

static void *work(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (Kernel *kernel;; standin_finish()) {
        pthread_mutex_lock(&mutex);
        while (!(kernel = queue))
            pthread_cond_wait(&launched, &mutex);
        queue = kernel->next;
        pthread_mutex_unlock(&mutex);
        run(kernel);
    }
    return NULL;
}

void launch(Kernel *kernel) {
    static pthread_t thread;
    standin_launch();
    pthread_mutex_lock(&mutex);
    if (!thread)
        pthread_create(&thread, NULL, work, NULL);
    APPEND(queue, kernel);
    pthread_cond_signal(&launched);
    pthread_mutex_unlock(&mutex);
}
