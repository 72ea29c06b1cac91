/* Overwrites the file `data` twice. The first call lasts until a child has filled a pipe. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <unistd.h>

int main(void) {
    int ends[2], file = open("data", O_WRONLY);
    if (pipe(ends) < 0)
        return 1;
    if (fork() == 0)
        return usleep(1000000), write(ends[1], "the first", 9) != 9;
    return splice(ends[0], NULL, file, NULL, 9, 0) != 9 || write(file, " and the last", 13) != 13;
}
