// Sorts the bytes of 32-bit words into four planes, and back.
//
// Each 16-bit half is first rotated left by one bit. That moves the sign away, and leaves the
// exponent of a float32 or bfloat16, which is all that compresses, in a plane of its own.
#include <stddef.h>
#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

typedef uint32_t __attribute__((aligned(1))) word;

void split(const word *restrict words, uint8_t *restrict planes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t turned = (words[i] << 1 & 0xfffefffe) | (words[i] >> 15 & 0x00010001);
        for (size_t plane = 0; plane < 4; plane++)
            planes[plane * count + i] = turned >> 8 * plane;
    }
}

void join(const uint8_t *restrict planes, word *restrict words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t turned = 0;
        for (size_t plane = 0; plane < 4; plane++)
            turned |= (uint32_t)planes[plane * count + i] << 8 * plane;
        words[i] = (turned >> 1 & 0x7fff7fff) | (turned << 15 & 0x80008000);
    }
}
