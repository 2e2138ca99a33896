/* Making the stand-in the libibverbs that a node's programs find. A program may set its own
 * LD_LIBRARY_PATH, so the stand-in also covers any that is installed, and is added to the lab's
 * copy of the loader's cache. */
#include "cmd/lab/rdma.h"

#include <glob.h>
#include <sys/mount.h>

#define LIBRARY LAB_RDMA_LIBRARIES "/libibverbs.so.1"
#define CACHE "/etc/ld.so.cache"
#define CACHE_MAGIC "glibc-ld.so.cache1.1"

/* The build compiles connectx/ into this file. */
__asm__(".pushsection .rodata\n"
        "lab_verbs_start: .incbin \"" LAB_VERBS_LIBRARY "\"\n"
        "lab_verbs_end:\n"
        ".popsection");
extern const uint8_t lab_verbs_start[] __attribute__((visibility("hidden")));
extern const uint8_t lab_verbs_end[] __attribute__((visibility("hidden")));

/* An ELF library for glibc, and for this processor. */
#ifdef __aarch64__
enum { CACHE_FLAGS = 0x0a03 };
#else
enum { CACHE_FLAGS = 0x0303 };
#endif

/* Names and paths are offsets from the start of the file. */
struct cache_entry {
    uint32_t flags, name, path, unused;
    uint64_t hardware;
};

struct cache {
    char magic[sizeof CACHE_MAGIC - 1];
    uint32_t count, text_size, flags, extensions, unused[3];
    struct cache_entry entries[];
};

static void cover_installed(void) {
    ARRAY_EACH (
        path, texts_glob_with("{/usr,/usr/local,}/lib{,64,/*-linux-gnu}/lib{ibverbs,mlx5}.so{,.1}",
                              GLOB_BRACE))
        LAB_MUST(access(*path, F_OK) != 0 || mount(LIBRARY, *path, NULL, MS_BIND, NULL) == 0,
                 "cannot cover %s in the lab: %m", *path);
}

/* Returns the larger cache. Entries are in falling order of name, and the first match wins. */
static struct cache *add_to_cache(const struct cache *old, size_t *size, const char *path) {
    const char *name = strrchr(path, '/') + 1;
    uint32_t shift = sizeof(struct cache_entry);
    uint32_t at = 0;
    while (at < old->count && old->entries[at].name < *size &&
           strverscmp((const char *)old + old->entries[at].name, name) > 0)
        at++;
    size_t before = sizeof *old + at * sizeof(struct cache_entry);
    uint32_t end = (uint32_t)*size + shift;
    *size = end + strlen(path) + 1;

    char *bytes = cli_new(1, *size);
    struct cache *made = memcpy(bytes, old, before);
    memcpy(bytes + before + shift, (const char *)old + before, end - shift - before);
    memcpy(bytes + end, path, strlen(path) + 1);
    made->count++;
    made->extensions = 0; /* They only name variants of libraries for newer processors. */
    for (uint32_t i = 0; i < made->count; i++) {
        made->entries[i].name += shift;
        made->entries[i].path += shift;
    }
    made->entries[at] = (struct cache_entry){CACHE_FLAGS, end + (uint32_t)(name - path), end, 0, 0};
    return made;
}

/* A cache of another format is left as it is. */
static void extend_cache(const char *const *paths, size_t count) {
    size_t size;
    const struct cache *cache = (const struct cache *)cli_file_read(CACHE, 64 << 20, &size);
    if (!cache || size < sizeof *cache ||
        memcmp(cache->magic, CACHE_MAGIC, sizeof cache->magic) != 0 ||
        cache->count > (size - sizeof *cache) / sizeof(struct cache_entry))
        return;
    for (size_t i = 0; i < count; i++)
        cache = add_to_cache(cache, &size, paths[i]);
    LAB_MUST(cli_file_write(CX_FOLDER "/ld.so.cache", cache, size, 0644) &&
                 mount(CX_FOLDER "/ld.so.cache", CACHE, NULL, MS_BIND, NULL) == 0,
             "cannot give the lab its own " CACHE ": %m");
}

void lab_rdma_library_install(void) {
    static const char *const paths[] = {LIBRARY, LAB_RDMA_LIBRARIES "/libibverbs.so",
                                        LAB_RDMA_LIBRARIES "/libmlx5.so.1",
                                        LAB_RDMA_LIBRARIES "/libmlx5.so"};
    size_t size = (uintptr_t)lab_verbs_end - (uintptr_t)lab_verbs_start;
    LAB_MUST(cli_file_write(LIBRARY, lab_verbs_start, size, 0755), "cannot write " LIBRARY ": %m");
    for (size_t i = 1; i < COUNT_OF(paths); i++)
        LAB_MUST(symlink(LIBRARY, paths[i]) == 0, "cannot make %s: %m", paths[i]);
    cover_installed();
    extend_cache(paths, COUNT_OF(paths));
}
