#include "cmd/bench/bench.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

void library_fail(const struct library *library, const char *what, ncclResult_t error) {
    const char *detail = library->ncclGetLastError ? library->ncclGetLastError(NULL) : NULL;
    bool detailed = detail && *detail;
    bench_fail(CLI_FAULT, "%s failed in %s: %s%s%s", what, library->path,
               library->ncclGetErrorString(error), detailed ? ": " : "", detailed ? detail : "");
}

static const char *name_library(const struct library *library, void *handle) {
    /* An adapter to something else may say what that is. */
    const char *(*own_name)(void) = (const char *(*)(void))dlsym(handle, "bench_library_name");
    int code;
    LIBRARY_CALL(library, ncclGetVersion, &code);
    if (own_name)
        return cli_format("%s", own_name());
    if (library->braidGetVersion)
        return cli_format("Braid %s", library->braidGetVersion());
    return cli_format("NCCL %d.%d.%d", code / 10000, code / 100 % 100, code % 100);
}

/* The descriptor stays open, so that no later copy gets the same name from it. */
static void *open_copy(const char *path, int flags) {
    int from = open(path, O_RDONLY | O_CLOEXEC);
    int to = memfd_create("library", MFD_CLOEXEC);
    ssize_t moved = from < 0 || to < 0 ? -1 : 1;
    while (moved > 0)
        moved = sendfile(to, from, NULL, 1 << 30);
    if (moved < 0)
        bench_fail(CLI_FAULT, "cannot make a second copy of %s: %m", path);
    close(from);
    void *handle = dlopen(cli_format("/proc/self/fd/%d", to), flags);
    if (!handle)
        bench_fail(CLI_FAULT, "cannot load a second copy of %s: %s", path, dlerror());
    return handle;
}

static bool is_new(void *handle) {
    static void *handles[BENCH_LIBRARIES_MAX];
    static size_t count;
    for (size_t i = 0; i < count; i++)
        if (handles[i] == handle)
            return false;
    handles[count++] = handle;
    return true;
}

/* Sets the setting's name to `value`, or unsets it. Gives the old value. */
static const char *displace(const char *setting, const char *value) {
    const char *name = cli_format("%.*s", (int)strcspn(setting, "="), setting);
    const char *old = getenv(name) ? cli_format("%s", getenv(name)) : NULL;
    if ((value ? setenv(name, value, 1) : unsetenv(name)) != 0)
        bench_fail(CLI_FAULT, "cannot set %s: %m", name);
    return old;
}

void library_settings_apply(struct library *library) {
    struct texts settings = library->choice->settings;
    for (uint32_t i = 0; i < settings.count; i++)
        library->displaced[i] = displace(settings.items[i], strchr(settings.items[i], '=') + 1);
}

void library_settings_undo(struct library *library) {
    struct texts settings = library->choice->settings;
    for (uint32_t i = settings.count; i-- > 0;)
        displace(settings.items[i], library->displaced[i]);
}

const char *library_bind(void *handle, struct library *library) {
#define LIBRARY_BIND(name) library->name = (__typeof__(name) *)dlsym(handle, #name);
#define LIBRARY_MISSING(name) !library->name ? #name:
    LIBRARY_NEEDED(LIBRARY_BIND)
    LIBRARY_OPTIONAL(LIBRARY_BIND)
    return LIBRARY_NEEDED(LIBRARY_MISSING) NULL;
}

void library_open(const struct library_choice *choice, struct library *library) {
    const char *path = choice->path;
    /* Two libraries with the same names must each call their own. RTLD_LOCAL sees to that, unless
     * one was preloaded. Only then is RTLD_DEEPBIND used, as it also goes round a preloaded malloc.
     */
    int scope = dlsym(RTLD_DEFAULT, "ncclGetVersion") ? RTLD_DEEPBIND : RTLD_LOCAL;
    void *handle = dlopen(path, RTLD_NOW | scope);
    struct link_map *map;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0)
        bench_fail(CLI_USAGE, "cannot load a library: %s", dlerror());
    *library = (struct library){.choice = choice, .path = map->l_name};
    if (!is_new(handle))
        handle = open_copy(map->l_name, RTLD_NOW | scope);

    const char *missing = library_bind(handle, library);
    if (missing)
        bench_fail(CLI_USAGE, "%s has no %s; it must be NCCL 2.11 or later, or the like", path,
                   missing);
    library->name = name_library(library, handle);
}
