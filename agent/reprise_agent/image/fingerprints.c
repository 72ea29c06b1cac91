// A byte for each page, from three of its words. It is 0 for a page of zeros, and for no other.
#include <stddef.h>
#include <stdint.h>

enum { WORDS = 4096 / 8 };

typedef uint64_t __attribute__((aligned(1))) word;

void fingerprint(const word *page, size_t count, const uint8_t tables[8][256], uint8_t *prints) {
    for (size_t i = 0; i < count; i++) {
        uint64_t folded = page[i * WORDS + 37] ^ page[i * WORDS + 210] ^ page[i * WORDS + 419];
        prints[i] = 0;
        for (size_t column = 0; column < 8; column++)
            prints[i] ^= tables[column][(uint8_t)(folded >> 8 * column)];
    }
    for (size_t i = 0; i < count; i++, page += WORDS)
        if (!prints[i]) {
            uint64_t any = 0;
            for (size_t at = 0; at < WORDS; at++)
                any |= page[at];
            prints[i] = any != 0;
        }
}
