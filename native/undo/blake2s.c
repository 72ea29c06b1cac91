/* Keyed BLAKE2s, as RFC 7693 defines it. */
#include "recorder.h"

#include <string.h>

static const uint32_t IV[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                               0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
/* Each round's order of the words, one hexadecimal digit for each. */
static const uint64_t ORDERS[10] = {
    0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8,
    0x905724afe1bc683d, 0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a,
    0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0,
};

static void compress(uint32_t *state, const void *block, uint64_t count, bool last) {
    uint32_t v[16], words[16];
    memcpy(words, block, sizeof words);
    memcpy(v, state, sizeof IV), memcpy(v + 8, IV, sizeof IV);
    v[12] ^= count, v[13] ^= count >> 32, v[14] ^= last ? ~0u : 0;
#pragma unroll
    for (int round = 0; round < 10; round++)
#pragma unroll
        for (int step = 0; step < 16; step++) {
            int column = step / 2 % 4, slant = step / 8;
            uint32_t *a = v + column, *b = v + 4 + (column + slant) % 4;
            uint32_t *c = v + 8 + (column + 2 * slant) % 4, *d = v + 12 + (column + 3 * slant) % 4;
            *a += *b + words[ORDERS[round] >> 4 * (15 - step) & 15];
            *d = __builtin_rotateright32(*d ^ *a, step % 2 ? 8 : 16);
            *c += *d;
            *b = __builtin_rotateright32(*b ^ *c, step % 2 ? 7 : 12);
        }
    for (int n = 0; n < 8; n++)
        state[n] ^= v[n] ^ v[n + 8];
}

/* Of at least one byte. */
void authenticate(const uint8_t key[32], const char *data, size_t size, uint8_t tag[TAG_BYTES]) {
    uint32_t state[8];
    char block[64] = {0};
    uint64_t count = sizeof block;
    memcpy(state, IV, sizeof IV);
    state[0] ^= 0x01010000 ^ 32 << 8 ^ TAG_BYTES;
    compress(state, memcpy(block, key, 32), count, false);
    for (; size > sizeof block; data += sizeof block, size -= sizeof block)
        compress(state, data, count += sizeof block, false);
    memset(block, 0, sizeof block);
    compress(state, memcpy(block, data, size), count + size, true);
    memcpy(tag, state, TAG_BYTES);
}
