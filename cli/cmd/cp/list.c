/* The list of what is to be copied: made by the sender, and checked by each receiver. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <fts.h>
#include <limits.h>
#include <unistd.h>

/* Of an encoded entry, besides its two texts. */
enum { ENTRY_BYTES = 26 };

void cp_identify(const struct stat *folder, char identity[BASE_TEXT_MAX]) {
    memset(identity, 0, BASE_TEXT_MAX);
    base_read_line(identity, BASE_TEXT_MAX / 2, "/proc/sys/kernel/random/boot_id");
    base_append(identity, BASE_TEXT_MAX, " %ju %ju", folder->st_dev, folder->st_ino);
}

static size_t encoded_size(const struct cp_entry *entry) {
    return ENTRY_BYTES + strlen(entry->path) + strlen(entry->target);
}

static void add(struct cp_list *list, const char *path, const char *target,
                const struct stat *status, bool followed) {
    static size_t bytes;
    struct cp_entry entry = {.path = cli_format("%s", path),
                             .target = target,
                             .mode = status->st_mode,
                             .size = S_ISREG(status->st_mode) ? (uint64_t)status->st_size : 0,
                             .modified = status->st_mtim,
                             .followed = followed};
    if (list->entries.count == CP_ENTRIES_MAX || (bytes += encoded_size(&entry)) > CP_LIST_MAX)
        cp_fail("there are more than %d files, or %d MiB of names; copy the folder in parts",
                CP_ENTRIES_MAX, CP_LIST_MAX >> 20);
    *ARRAY_ADD(list->entries) = entry;
}

/* A snapshot in a Hugging Face cache is links to ../../blobs, which would dangle without them. */
static bool leads_to_blob_outside(const char *root, const char *path, struct stat *status) {
    char real[PATH_MAX];
    if (!realpath(path, real) || stat(real, status) != 0 || !S_ISREG(status->st_mode) ||
        (cli_starts_with(real, root) && real[strlen(root)] == '/'))
        return false;
    *strrchr(real, '/') = '\0';
    return cli_ends_with(real, "/blobs");
}

static void add_link(struct cp_list *list, const char *root, const FTSENT *found,
                     const char *path) {
    const char *target = cli_link_target(found->fts_path);
    struct stat blob;
    if (leads_to_blob_outside(root, found->fts_path, &blob))
        add(list, path, "", &blob, true);
    else if (*target)
        add(list, path, target, found->fts_statp, false);
    else
        cp_fail("cannot read the link %s: %m", found->fts_path);
}

static int by_name(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static void walk(struct cp_list *list, char *root) {
    FTS *tree = fts_open((char *[]){root, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, by_name);
    for (FTSENT *found; tree && (found = fts_read(tree));) {
        const char *path = found->fts_path + strlen(root);
        path += *path == '/';
        if (strcmp(path, CP_PARTIAL) == 0)
            fts_set(tree, found, FTS_SKIP);
        else if (found->fts_info == FTS_D || found->fts_info == FTS_F)
            add(list, path, "", found->fts_statp, false);
        else if (found->fts_info == FTS_SL || found->fts_info == FTS_SLNONE)
            add_link(list, root, found, path);
        else if (found->fts_info == FTS_DEFAULT)
            cli_say("warning: %s is left out, being no file, folder or link",
                    cli_printable(found->fts_path));
        else if (found->fts_info != FTS_DP)
            cp_fail("cannot read %s: %s", found->fts_path,
                    strerror(found->fts_info == FTS_DC ? ELOOP : found->fts_errno));
    }
    if (!tree || errno)
        cp_fail("cannot read %s: %m", root);
    fts_close(tree);
}

void cp_list_make(struct cp_list *list, const char *source) {
    char root[PATH_MAX];
    struct stat status;
    if (!realpath(source, root) || stat(root, &status) != 0)
        cp_fail("cannot read %s: %m", source);
    if (S_ISDIR(status.st_mode)) {
        walk(list, root);
    } else {
        const char *name = strrchr(source, '/') + 1;
        add(list, name, "", &status, true);
        base_format(root, sizeof root, "%.*s", (int)(name - source), source);
    }
    if ((list->root = open(root, O_PATH | O_CLOEXEC)) < 0 || fstat(list->root, &status) != 0)
        cp_fail("cannot read %s: %m", root);
    cp_identify(&status, list->identity);
}

static void put_string(struct writer *writer, const char *text) {
    put_bytes(writer, text, strlen(text) + 1);
}

static const char *get_string(struct reader *reader) {
    const char *text =
        (const char *)get_view(reader, strnlen((const char *)reader->bytes, reader->left) + 1);
    if (!text)
        cp_fail("the list of files is damaged");
    return text;
}

static bool stays_inside(const char *path) {
    if (strlen(path) >= PATH_MAX)
        return false;
    for (const char *part = path;; part += strcspn(part, "/") + 1) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") >= length)
            return false;
        if (!part[length])
            return true;
    }
}

static void decode(struct cp_list *list, uint64_t count, struct reader reader) {
    while (list->entries.count < count) {
        struct cp_entry *entry = ARRAY_ADD(list->entries);
        entry->mode = get_u32(&reader);
        entry->size = get_u64(&reader);
        entry->modified.tv_sec = (time_t)get_u64(&reader);
        entry->modified.tv_nsec = get_u32(&reader);
        entry->path = get_string(&reader);
        entry->target = get_string(&reader);
        if (*entry->path ? !stays_inside(entry->path) : !S_ISDIR(entry->mode))
            cp_fail("the list of files has a path that leads outside: %s", entry->path);
    }
}

void cp_list_share(struct cp_list *list) {
    uint8_t sum[CP_SUM];
    uint64_t sizes[2] = {list->entries.count, 0};
    ARRAY_EACH (entry, list->entries)
        sizes[1] += encoded_size(entry);
    cp_broadcast(sizes, sizeof sizes);
    cp_broadcast(list->identity, sizeof list->identity);
    if (sizes[0] > CP_ENTRIES_MAX || sizes[1] > CP_LIST_MAX)
        cp_fail("the list of files is too long");
    uint8_t *bytes = cli_new(sizes[1] + CP_SUM, 1);
    struct writer writer = writer_on(bytes, sizes[1]);
    ARRAY_EACH (entry, list->entries) {
        put_u32(&writer, entry->mode);
        put_u64(&writer, entry->size);
        put_u64(&writer, (uint64_t)entry->modified.tv_sec);
        put_u32(&writer, (uint32_t)entry->modified.tv_nsec);
        put_string(&writer, entry->path);
        put_string(&writer, entry->target);
    }
    cp_sum(bytes, sizes[1], bytes + sizes[1]);
    cp_broadcast(bytes, sizes[1] + CP_SUM);
    cp_sum(bytes, sizes[1], sum);
    if (memcmp(sum, bytes + sizes[1], sizeof sum) != 0)
        cp_fail("the list of files was damaged on its way; run `braid doctor`");
    if (cp_rank != 0)
        decode(list, sizes[0], reader_on(bytes, sizes[1]));
}
