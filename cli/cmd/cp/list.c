/* The list of what is to be copied, on its way from the sender to each receiver. */
#include "cmd/cp/cp.h"

enum {
    ENTRY_BYTES = 40, /* of an encoded entry, besides its two texts */
    NAMES_MAX = 48 << 20,
    LIST_MAX = NAMES_MAX + CP_ENTRIES_MAX * ENTRY_BYTES,
};

void cp_identify(const struct stat *folder, char identity[BASE_TEXT_MAX]) {
    memset(identity, 0, BASE_TEXT_MAX);
    base_read_line(identity, BASE_TEXT_MAX / 2, "/proc/sys/kernel/random/boot_id");
    base_append(identity, BASE_TEXT_MAX, " %ju %ju", folder->st_dev, folder->st_ino);
}

uint64_t cp_version(const struct stat *status) {
    static const uint8_t key[crypto_shorthash_KEYBYTES];
    const int64_t facts[] = {status->st_size, status->st_mtim.tv_sec, status->st_mtim.tv_nsec};
    uint64_t version;
    crypto_shorthash((uint8_t *)&version, (const uint8_t *)facts, sizeof facts, key);
    return version | 1;
}

bool cp_is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static size_t encoded_size(const struct cp_entry *entry) {
    return ENTRY_BYTES + strlen(entry->path) + strlen(entry->target);
}

void cp_list_add(struct cp_list *list, struct cp_entry entry) {
    static size_t bytes;
    bytes += encoded_size(&entry) - ENTRY_BYTES;
    if (list->entries.count == CP_ENTRIES_MAX || bytes > NAMES_MAX)
        cp_fail("there are more than %d files, or %d MiB of names; copy the folder in parts",
                CP_ENTRIES_MAX, NAMES_MAX >> 20);
    *ARRAY_ADD(list->entries) = entry;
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

static void encode(const struct cp_list *list, struct writer writer) {
    put_bytes(&writer, &list->source, sizeof list->source);
    ARRAY_EACH (entry, list->entries) {
        put_u32(&writer, entry->parent);
        put_u32(&writer, entry->mode);
        put_u64(&writer, entry->size);
        put_u64(&writer, (uint64_t)entry->modified.tv_sec);
        put_u32(&writer, (uint32_t)entry->modified.tv_nsec);
        put_u64(&writer, entry->target_version);
        put_u8(&writer, entry->followed);
        put_u8(&writer, entry->stray);
        put_string(&writer, entry->path);
        put_string(&writer, entry->target);
    }
}

static void decode(struct cp_list *list, uint64_t count, struct reader reader) {
    get_bytes(&reader, &list->source, sizeof list->source);
    for (uint32_t i = 0; i < count; i++) {
        struct cp_entry *entry = ARRAY_ADD(list->entries);
        entry->parent = get_u32(&reader);
        entry->mode = get_u32(&reader);
        entry->size = get_u64(&reader);
        entry->modified.tv_sec = (time_t)get_u64(&reader);
        entry->modified.tv_nsec = get_u32(&reader);
        entry->target_version = get_u64(&reader);
        entry->followed = get_u8(&reader);
        entry->stray = get_u8(&reader);
        entry->path = get_string(&reader);
        entry->target = get_string(&reader);
        if (i ? !stays_inside(entry->path) || entry->parent >= i : *entry->path)
            cp_fail("the list of files has a path that leads outside: %s", entry->path);
    }
}

void cp_list_share(struct cp_list *list) {
    uint8_t sum[CP_SUM];
    uint64_t sizes[2] = {list->entries.count, sizeof list->source};
    ARRAY_EACH (entry, list->entries)
        sizes[1] += encoded_size(entry);
    cp_broadcast(sizes, sizeof sizes);
    if (!sizes[0] || sizes[0] > CP_ENTRIES_MAX || sizes[1] > LIST_MAX + sizeof list->source)
        cp_fail("the list of files is damaged");
    uint8_t *bytes = cli_new(sizes[1] + CP_SUM, 1);
    clock_gettime(CLOCK_REALTIME, &list->source.now);
    encode(list, writer_on(bytes, sizes[1]));
    cp_sum(bytes, sizes[1], bytes + sizes[1]);
    cp_broadcast(bytes, sizes[1] + CP_SUM);
    cp_sum(bytes, sizes[1], sum);
    if (memcmp(sum, bytes + sizes[1], sizeof sum) != 0)
        cp_fail("the list of files was damaged on its way; run `braid doctor`");
    if (cp_rank != 0)
        decode(list, sizes[0], reader_on(bytes, sizes[1]));
}
