/* Getting the library into each program that the job starts, unseen by it. */
#include "../apptainer.h"
#include "library.h"

#include <elf.h>
#include <unistd.h>

static const char PRELOAD[] = "LD_PRELOAD=";

enum program { USES_GLIBC, BYPASSES, FOREIGN, NO_PROGRAM };

/* Go makes its system calls itself. */
bool is_go(const char *notes, size_t size) {
    for (size_t at = 0; at + sizeof(Elf64_Nhdr) + 4 <= size;) {
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)(notes + at);
        if (note->n_namesz == 4 && begins_with((const char *)(note + 1), "Go") &&
            !((const char *)(note + 1))[2])
            return true;
        at += sizeof *note + ((note->n_namesz + 3UL) & ~3UL) + ((note->n_descsz + 3UL) & ~3UL);
    }
    return false;
}

static enum program kind_of_elf(int fd, const Elf64_Ehdr *header) {
    if (header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_machine != EM_X86_64)
        return FOREIGN;
    Elf64_Phdr segment;
    char loader[256] = "";
    for (int n = 0; n < header->e_phnum && !*loader; n++)
        if (CALL(SYS_pread64, fd, &segment, sizeof segment, header->e_phoff + n * sizeof segment) >
                0 &&
            segment.p_type == PT_INTERP)
            CALL(SYS_pread64, fd, loader, sizeof loader - 1, segment.p_offset);
    return *loader && begins_with(loader + parent_length(loader), "/ld-linux") ? USES_GLIBC
                                                                               : BYPASSES;
}

static enum program kind_of(int folder, const char *path, int depth) {
    union {
        Elf64_Ehdr header;
        char line[256];
    } start = {0};
    struct status status;
    if (look(folder, *path ? path : NULL, 0, &status) || !S_ISREG(status.mode) ||
        !(status.mode & 0111))
        return NO_PROGRAM;
    int fd = *path ? CALL(SYS_openat, folder, path, O_RDONLY | O_CLOEXEC) : folder;
    enum program kind = NO_PROGRAM;
    if (fd < 0 || CALL(SYS_pread64, fd, &start, sizeof start - 1, 0) < 0)
        kind = BYPASSES;
    else if (begins_with(start.line, ELFMAG))
        kind = status.mode & (S_ISUID | S_ISGID) ? BYPASSES : kind_of_elf(fd, &start.header);
    if (fd >= 0 && *path)
        CALL(SYS_close, fd);
    if (!begins_with(start.line, "#!") || depth == 4)
        return kind;
    char *name = start.line + 2, *end;
    while (*name == ' ' || *name == '\t')
        name++;
    for (end = name; *end && *end != ' ' && *end != '\t' && *end != '\n';)
        end++;
    *end = '\0';
    return *name ? kind_of(AT_FDCWD, name, depth + 1) : NO_PROGRAM;
}

/* By way of init's own program. See ../apptainer.c. */
static void try_stand_in(const char *path, char **argv, char **variables) {
    char init[sizeof table->init], program[sizeof init + 4];
    append_text(init, init + sizeof init, table->init)[-(long)length_of("/fd/")] = '\0';
    append_text(append_text(program, program + sizeof program, init), program + sizeof program, "/exe");
    size_t count = 0;
    while (argv && argv[count])
        count++;
    char *words[count + 4];
    words[0] = "reprise-apptainer", words[1] = init, words[2] = (char *)path;
    for (size_t n = 0; count && n <= count; n++)
        words[n + 3] = argv[n];
    if (count)
        CALL(SYS_execve, program, words, variables);
}

/* Even a static program is given it, for the sake of those that it starts. */
long execute(int folder, const char *path, char **argv, char **variables, int flags) {
    char own[sizeof table->init + 1], gate[sizeof own];
    append_number(append_text(gate, gate + sizeof gate, table->init), GATE_FD);
    append_number(append_text(own, own + sizeof table->init, table->init), LIBRARY_FD);
    bool reachable = !CALL(SYS_access, own, R_OK);
    enum program kind = path ? kind_of(folder, path, 0) : NO_PROGRAM;
    if (kind != NO_PROGRAM && (kind != USES_GLIBC || !reachable) && !table->filtered)
        tell_gap(path, "this program bypasses the C library, and only a site agent can follow it");

    size_t count = 0, kept = 0;
    const char *theirs = "";
    for (; variables && variables[count]; count++)
        if (begins_with(variables[count], PRELOAD))
            theirs = variables[count] + sizeof PRELOAD - 1;
    char *list[count + 2], entry[sizeof PRELOAD + length_of(theirs) + 2 * (sizeof own + 1)];
    char *end = entry + sizeof entry,
         *at = append_text(append_text(entry, end, PRELOAD), end, theirs);
    at = *theirs ? append_text(at, end, ":") : at;
    if (!CALL(SYS_access, gate, R_OK))
        at = append_text(append_text(at, end, gate), end, ":");
    append_text(at, end, own);
    for (size_t n = 0; n < count; n++)
        if (!begins_with(variables[n], PRELOAD))
            list[kept++] = variables[n];
    list[kept++] = entry, list[kept] = NULL;
    variables = reachable && kind != FOREIGN ? list : variables;
    if (folder == AT_FDCWD && !flags && reachable && kind != NO_PROGRAM && is_apptainer(path))
        try_stand_in(path, argv, variables);
    if (folder == AT_FDCWD && !flags)
        return CALL(SYS_execve, path, argv, variables);
    return CALL(SYS_execveat, folder, path, argv, variables, flags);
}

/* Or the job would hand it to `sbatch` or `ssh`, and so to where that path means something else. */
void hide_from(char **variables, const char *own) {
    for (; variables && *variables; variables++) {
        char *text = *variables;
        size_t length = length_of(text), at = length - length_of(own);
        if (!begins_with(text, PRELOAD) || at > length || !begins_with(text + at, own))
            continue;
        /* Erased, since /proc shows the bytes themselves. */
        at = at >= sizeof PRELOAD ? at - 1 : 0;
        __builtin_memset(text + at, 0, length - at);
        for (; !at && *variables; variables++)
            variables[0] = variables[1];
        return;
    }
}
