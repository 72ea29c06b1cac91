/* Puts a jump at the head of each of glibc's thin wrappers around a call that changes files.
 *
 * Replacing their symbols would not do: stdio, mkstemp, system and posix_spawn call them from
 * inside glibc, and so does whoever looks one up with dlsym. The library links to nothing, so that
 * any loader can load it. What it does not know, it leaves to the seccomp filter. */
#include "calls.h"
#include "library.h"

#include <link.h>
#include <sys/mman.h>

enum { PAGE = 4096, JUMP_BYTES = 13 };

extern struct r_debug _r_debug __attribute__((weak));
extern char **environ __attribute__((weak));

int (*set_cancel_type)(int type, int *before);
static int *(*errno_location)(void);

__attribute__((used)) static long as_libc(long result) {
    if (result >= 0 || result < -4095)
        return result;
    *errno_location() = -result;
    return -1;
}

#define WRAPPER(name, number, cancels, ...)                              \
    static long name(long a, long b, long c, long d, long e, long f) {   \
        return as_libc(intercept(number, (long[6]){__VA_ARGS__}, cancels)); \
    }
#define PLAIN(name, cancels) WRAPPER(on_##name, SYS_##name, cancels, a, b, c, d, e, f)
#define PLAIN_CALLS(X) \
    X(open, true) X(openat, true) X(creat, true) X(write, true) X(pwrite64, true) X(writev, true) \
    X(pwritev, true) X(splice, true) X(copy_file_range, true) X(fallocate, true) X(sendfile, false) \
    X(truncate, false) X(ftruncate, false) X(ioctl, false) X(mmap, false) X(chmod, false) \
    X(fchmod, false) X(mkdir, false) X(mkdirat, false) X(mknodat, false) X(symlink, false) \
    X(symlinkat, false) X(link, false) X(linkat, false) X(bind, false) X(unlink, false) \
    X(unlinkat, false) X(rmdir, false) X(rename, false) X(renameat, false) X(renameat2, false)
PLAIN_CALLS(PLAIN)
WRAPPER(on_open_nocancel, SYS_open, false, a, b, c)
WRAPPER(on_write_nocancel, SYS_write, false, a, b, c)
WRAPPER(on_pwritev2, SYS_pwritev2, true, a, b, c, d, 0, e)
WRAPPER(on_futimens, SYS_utimensat, false, a, 0, b, 0)
WRAPPER(on_utimes, SYS_utimes, false, a, b)
WRAPPER(on_utime, SYS_utime, false, a, b)

static long on_utimensat(long a, long b, long c, long d) {
    return as_libc(b ? intercept(SYS_utimensat, (long[6]){a, b, c, d}, false) : -EINVAL);
}

/* These two do more than wrap a call, and what they do besides is done again here. */
static long on_posix_fallocate(long fd, long offset, long length) {
    long error = intercept(SYS_fallocate, (long[6]){fd, 0, offset, length}, false);
    struct status status;
    if (error != -EOPNOTSUPP || (error = look(fd, NULL, 0, &status)))
        return -error;
    /* Older NFS: a byte in each block makes the server find room, or say that it has none. */
    for (long at = offset + (length - 1) % PAGE; at < offset + length && error >= 0; at += PAGE) {
        char byte = 0;
        error = at < status.size ? CALL(SYS_pread64, fd, &byte, 1, at) : 0;
        if (error >= 0 && !byte)
            error = intercept(SYS_pwrite64, (long[6]){fd, (long)&byte, 1, at}, false);
    }
    return error < 0 ? -error : 0;
}

static long on_fchmodat(long folder, long path, long mode, int flags) {
    struct status status;
    long error = flags & ~AT_SYMLINK_NOFOLLOW ? -EINVAL
                 : flags                      ? look(folder, (char *)path, flags, &status)
                                              : 0;
    if (!error && flags && S_ISLNK(status.mode))
        error = -EOPNOTSUPP;
    return as_libc(error ? error : intercept(SYS_fchmodat, (long[6]){folder, path, mode}, false));
}

static long on_clock_gettime(int clock, struct timespec *time) {
    return as_libc(clock_time(clock, time));
}

static long on_getrusage(int who, struct rusage *usage) {
    return as_libc(usage_of(who, usage));
}

static long on_execve(const char *path, char **argv, char **variables) {
    return as_libc(execute(AT_FDCWD, path, argv, variables, 0));
}

static long on_execveat(int folder, const char *path, char **argv, char **variables, int flags) {
    return as_libc(execute(folder, path, argv, variables, flags));
}

static long on_fexecve(int fd, char **argv, char **variables) {
    return as_libc(execute(fd, "", argv, variables, AT_EMPTY_PATH));
}

__attribute__((used)) static long on_listed(long number, long a, long b, long c, long d, long e,
                                            long f) {
    if (number == SYS_execve)
        return on_execve((const char *)a, (char **)b, (char **)c);
    if (number == SYS_io_uring_setup && !table->filtered)
        tell_gap("io_uring", "its writes cannot be seen");
    return as_libc(intercept(number, (long[6]){a, b, c, d, e, f}, false));
}

/* Any other call is made with no frame of ours on the stack, since it may return on another. */
#define TEXT(number) #number
#define IF_CALL(number) "cmp $" TEXT(number) ", %edi; je on_listed;"
__attribute__((naked)) static void on_syscall(void) {
    __asm__(ALL_CALLS(IF_CALL) SOME_CALLS(IF_CALL) IF_CALL(SYS_execve) IF_CALL(SYS_io_uring_setup)
            "mov %rdi, %rax; mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rdx; mov %r8, %r10;"
            "mov %r9, %r8; mov 8(%rsp), %r9; syscall; mov %rax, %rdi; cmp $-4095, %rax; jae as_libc; ret");
}

#define ROW(name, cancels) {#name, on_##name},
static const struct { const char *name; void *replacement; } WRAPPERS[] = {
    PLAIN_CALLS(ROW) ROW(pwritev2, ) ROW(futimens, ) ROW(utimensat, ) ROW(utimes, ) ROW(utime, )
    ROW(execve, ) ROW(execveat, ) ROW(fexecve, ) ROW(syscall, ) ROW(fchmodat, )
    ROW(clock_gettime, ) ROW(getrusage, ) {"times", ticks_of},
    ROW(posix_fallocate, ) {"posix_fallocate64", on_posix_fallocate},
    {"__open_nocancel", on_open_nocancel}, {"__write_nocancel", on_write_nocancel},
};

static const void *dynamic(const struct link_map *library, int tag) {
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag; entry++)
        if (entry->d_tag == tag) /* The loader may have relocated it already. */
            return (void *)(entry->d_un.d_ptr +
                            (entry->d_un.d_ptr < library->l_addr ? library->l_addr : 0));
    return NULL;
}

/* A function that has room for a jump, or NULL. */
static void *function(const struct link_map *library, const char *name, size_t room) {
    const uint32_t *hashes = dynamic(library, DT_GNU_HASH);
    const Elf64_Sym *symbols = dynamic(library, DT_SYMTAB);
    const char *names = dynamic(library, DT_STRTAB);
    if (!hashes || !symbols || !names)
        return NULL;
    uint32_t hash = 5381;
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + *letter;
    const uint32_t *buckets = hashes + 4 + 2 * hashes[2], *chain = buckets + hashes[0] - hashes[1];
    for (uint32_t n = buckets[hash % hashes[0]]; n; n = chain[n] & 1 ? 0 : n + 1) {
        const char *found = names + symbols[n].st_name;
        if ((chain[n] | 1) == (hash | 1) && begins_with(found, name) && begins_with(name, found))
            return ELF64_ST_TYPE(symbols[n].st_info) == STT_FUNC && symbols[n].st_size >= room
                       ? (void *)(library->l_addr + symbols[n].st_value) : NULL;
    }
    return NULL;
}

static bool patch(const struct link_map *library) {
    enum { COUNT = sizeof WRAPPERS / sizeof *WRAPPERS };
    char *heads[COUNT];
    uintptr_t low = UINTPTR_MAX, high = 0;
    for (int n = 0; n < COUNT; n++) {
        uintptr_t head = (uintptr_t)(heads[n] = function(library, WRAPPERS[n].name, JUMP_BYTES));
        low = head && head < low ? head & -PAGE : low;
        high = head + JUMP_BYTES > high ? head + JUMP_BYTES : high;
    }
    if (low > high)
        return true;
    if (CALL(SYS_mprotect, low, high - low, PROT_READ | PROT_WRITE | PROT_EXEC))
        return false;
    for (int n = 0; n < COUNT; n++) {
        char jump[] = "\x49\xbb........\x41\xff\xe3"; /* movabs $replacement, %r11; jmp *%r11 */
        __builtin_memcpy(jump + 2, &WRAPPERS[n].replacement, sizeof(void *));
        if (heads[n] && (read_clock || WRAPPERS[n].replacement != on_clock_gettime))
            __builtin_memcpy(heads[n], jump, JUMP_BYTES);
    }
    CALL(SYS_mprotect, low, high - low, PROT_READ | PROT_EXEC);
    return true;
}

static const struct link_map *loaded(const char *name) {
    for (const struct link_map *each = &_r_debug ? _r_debug.r_map : NULL; each; each = each->l_next)
        if (*each->l_name && begins_with(each->l_name + parent_length(each->l_name), name))
            return each;
    return NULL;
}

/* It would refuse to start behind a preloaded library. */
EXPORTED const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

static bool runs_go(char **variables) {
    while (*variables)
        variables++;
    const Elf64_Phdr *segments = NULL;
    size_t count = 0;
    for (const Elf64_auxv_t *told = (void *)(variables + 1); told->a_type; told++) {
        segments = told->a_type == AT_PHDR ? (void *)told->a_un.a_val : segments;
        count = told->a_type == AT_PHNUM ? told->a_un.a_val : count;
    }
    for (size_t n = 0; segments && n < count; n++)
        if (segments[n].p_type == PT_NOTE &&
            is_go((char *)_r_debug.r_map->l_addr + segments[n].p_vaddr, segments[n].p_memsz))
            return true;
    return false;
}

/* A batch script may choose a scratch folder of its own. */
static void watch_scratch(char **variables) {
    for (; *variables; variables++) {
        const char *folder = *variables + length_of("TMPDIR=");
        if (begins_with(*variables, "TMPDIR=/") &&
            !folder_holding(folder, table->watched, sizeof table->watched) &&
            take_lock(own_thread()))
            watch(folder), unlock();
    }
}

__attribute__((constructor)) static void begin(int argc, char **argv, char **variables) {
    const struct link_map *libc = loaded("/libc.so.6"), *own = NULL;
    for (const struct link_map *each = libc ? _r_debug.r_map : NULL; each; each = each->l_next)
        own = each->l_ld == _DYNAMIC ? each : own;
    char path[64];
    if (!own || !begins_with(own->l_name, "/proc/") || length_of(own->l_name) >= sizeof path)
        return;
    append_text(path, path + sizeof path, own->l_name)[-1] = '0' + TABLE_FD;
    errno_location = function(libc, "__errno_location", 0);
    if (!errno_location || !map_table(path))
        return;
    /* Go finds the kernel's words behind its variables, and passes those on itself. */
    bool go = runs_go(argv + argc + 1);
    if (!go) {
        hide_from(environ, own->l_name);
        path[length_of(path) - 1] = '0' + GATE_FD;
        hide_from(environ, path);
    }
    watch_scratch(variables);
    /* Before 2.34 it has wrappers of its own. */
    const struct link_map *threads = loaded("/libpthread.so.0");
    set_cancel_type = function(libc, "pthread_setcanceltype", 0);
    for (const struct link_map *each = _r_debug.r_map; each; each = each->l_next)
        if (begins_with(each->l_name, "linux-vdso.so"))
            read_clock = function(each, "__vdso_clock_gettime", 0);
    if (go && !table->filtered)
        tell_gap(argv[0],
                 "this program bypasses the C library, and only a site agent can follow it");
    else if (patch(libc))
        return (void)(threads && patch(threads));
    else if (!table->filtered)
        tell_gap(argv[0], "this node does not let its C library be patched");
    CALL(SYS_munmap, table, sizeof *table); /* The agent looks for processes without it. */
}
