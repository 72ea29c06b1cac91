#include "native.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

_Noreturn void die(const char *format, ...) {
    const char *reason = strerror(errno);
    char action[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    dprintf(2, "reprise: %s: %s\n", action, reason);
    _exit(EXIT_REFUSED);
}

int main(int argc, char **argv) {
    (void)argc;
    return launcher_main(argv);
}
