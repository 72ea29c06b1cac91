/* Starts a program without the preloaded library, so that the filter has to see to all of it. */
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    unsetenv("LD_PRELOAD");
    return execvp(argv[1], argv + 1);
}
