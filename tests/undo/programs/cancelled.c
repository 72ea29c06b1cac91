/* Cancels a thread that waits in a write. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static int ends[2];
static char block[4096];

static void *fill(void *unused) {
    while (write(ends[1], block, sizeof block) > 0)
        ;
    return unused;
}

int main(void) {
    pthread_t thread;
    void *result;
    if (pipe(ends) || pthread_create(&thread, NULL, fill, NULL) || read(ends[0], block, 1) != 1)
        return 1;
    pthread_cancel(thread), pthread_join(thread, &result);
    return puts(result == PTHREAD_CANCELED ? "cancelled" : "ended") < 0;
}
