#include <math.h>
#include <stdlib.h>

int NAME(void) {
    unsigned state = SEED;
    for (int n = 0; n < 99; n++)
        state = state * 1664525 + 1013904223;
    return abs((int)state) % 1000;
}
