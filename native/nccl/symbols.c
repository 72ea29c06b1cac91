/* RTLD_NEXT alone would miss an NCCL that was loaded privately, as Python's modules load it. */
#include "gate.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>

/* Or every program would load libdl. One that has NCCL has that too. */
#pragma weak dlopen
#pragma weak dlclose
#pragma weak dlsym
#pragma weak dladdr
#pragma weak dlerror

struct search {
    int skipped;
    char path[PATH_MAX];
};

static int take_path(struct dl_phdr_info *object, size_t size, void *data) {
    struct search *search = data;
    return search->skipped-- ? 0 : 1 + snprintf(search->path, PATH_MAX, "%s", object->dlpi_name);
}

static void *foreign(void *library, const char *name) {
    Dl_info theirs, own;
    void *found = dlsym(library, name);
    bool known = found && dladdr(found, &theirs) && dladdr(find_symbol, &own);
    return known && theirs.dli_fbase != own.dli_fbase ? found : NULL;
}

void *find_symbol(const char *name) {
    static void *last;
    void *found = foreign(RTLD_NEXT, name), *library = LOAD(last);
    if (!found && library)
        found = foreign(library, name);
    struct search search;
    for (int n = 1; !found && (search.skipped = n, dl_iterate_phdr(take_path, &search)); n++) {
        if (!(library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD)))
            continue;
        if ((found = foreign(library, name)))
            STORE(last, library);
        else
            dlclose(library);
    }
    dlerror();
    return found;
}
