/* Strings and paths, without libc. */
#include "undo.h"

/* Sixteen bytes at a time, which are aligned and so never reach into another page. */
size_t length_of(const char *text) {
    typedef char __attribute__((vector_size(16), may_alias)) bytes;
    const char *at = (const char *)((uintptr_t)text & -16);
    unsigned ends = ~0u << (text - at);
    while (!(ends &= __builtin_ia32_pmovmskb128((bytes)(*(const bytes *)at == 0))))
        at += 16, ends = ~0u;
    return at + __builtin_ctz(ends) - text;
}

/* As much as fits before `end`, with its zero. Returns the place of that. */
char *append_text(char *at, const char *end, const char *text) {
    while (*text && at + 1 < end)
        *at++ = *text++;
    *at = '\0';
    return at;
}

char *append_number(char *at, unsigned long number) {
    if (number > 9)
        at = append_number(at, number / 10);
    *at++ = '0' + number % 10;
    *at = '\0';
    return at;
}

bool begins_with(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix)
        text++, prefix++;
    return !*prefix;
}

bool is_inside(const char *path, const char *folder) {
    size_t length = length_of(folder);
    return begins_with(path, folder) && (length == 1 || !path[length] || path[length] == '/');
}

/* The first in the list, other than the root, or NULL. */
const char *folder_holding(const char *path, const char *list, size_t size) {
    for (const char *folder = list; folder < list + size && *folder;
         folder += length_of(folder) + 1)
        if (folder[1] && is_inside(path, folder))
            return folder;
    return NULL;
}

uint64_t hash_of(const char *text, size_t size, uint64_t seed) {
    uint64_t hash = 0xcbf29ce484222325 ^ seed * 0x9e3779b97f4a7c15;
    for (uint64_t word; size >= sizeof word; size -= sizeof word, text += sizeof word) {
        __builtin_memcpy(&word, text, sizeof word);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15, hash ^= hash >> 32;
        hash *= 0xd6e8feb86659fd93, hash ^= hash >> 29;
    }
    while (size--)
        hash = (hash ^ (unsigned char)*text++) * 0x100000001b3, hash ^= hash >> 29;
    return hash;
}

/* Of an absolute path. The root's is 1. */
size_t parent_length(const char *path) {
    size_t length = length_of(path);
    while (length && path[--length] != '/')
        ;
    return length ? length : 1;
}
