/* A file's record of where it came from. It is written before the file has its real name, and goes
 * wherever the file is moved, so it cannot be out of step as a list beside the files could. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ATTRIBUTE "user.braid.source"

/* As it is stored. At 60 bytes it fits in an inode of ext4, and takes no block of its own. */
struct __attribute__((packed)) record {
    uint64_t source;          /* a hash of the host and path of the file that was read; or MIRROR */
    uint64_t version;         /* of this file, as it was written */
    char label[CP_LABEL_MAX]; /* the end of the source's name, for people */
};

/* A folder that is copied to its own path is one source, whichever node sends it. */
enum { MIRROR = 0 };

static bool load(int fd, struct record *record) {
    errno = ENODATA;
    bool found = fgetxattr(fd, ATTRIBUTE, record, sizeof *record) == sizeof *record;
    record->label[CP_LABEL_MAX - 1] = '\0';
    return found;
}

static uint64_t hash_source(const struct cp_source *source, const struct cp_entry *entry) {
    static const uint8_t key[crypto_shorthash_KEYBYTES];
    char name[sizeof source->name + PATH_MAX];
    uint64_t hash;
    if (source->mirrored)
        return MIRROR;
    base_format(name, sizeof name, "%s", source->name);
    if (!source->one_file)
        base_append(name, sizeof name, "/%s", entry->path);
    crypto_shorthash((uint8_t *)&hash, (const uint8_t *)name, strlen(name), key);
    return hash;
}

static void make_label(const struct cp_source *source, char label[CP_LABEL_MAX]) {
    size_t length = strlen(source->name);
    if (length < CP_LABEL_MAX)
        base_format(label, CP_LABEL_MAX, "%s", source->name);
    else
        base_format(label, CP_LABEL_MAX, "...%s",
                    source->name + length - (CP_LABEL_MAX - sizeof "..."));
}

/* The place of a label among the kin, or else the first free one; CP_KIN_MAX if there is neither.
 */
static uint32_t find_kin(const struct cp_source *source, const char *label) {
    uint32_t at = 0;
    while (at < CP_KIN_MAX && *source->kin[at] && strcmp(source->kin[at], label) != 0)
        at++;
    return at;
}

/* What was sent to every node, and then edited on this one, may be sent on from here. */
void cp_origin_describe(struct cp_list *list, const char *own_copy) {
    struct stat source;
    struct stat copy;
    list->source.mirrored = stat(cp_asked.source, &source) == 0 && stat(own_copy, &copy) == 0 &&
                            cp_is_same_file(&source, &copy);
    ARRAY_EACH (entry, list->entries) {
        struct record record;
        int fd = list->source.mirrored && S_ISREG(entry->mode)
                     ? openat(list->root, entry->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
                     : -1;
        if (fd < 0)
            continue;
        uint32_t at = load(fd, &record) ? find_kin(&list->source, record.label) : CP_KIN_MAX;
        if (at < CP_KIN_MAX)
            memcpy(list->source.kin[at], record.label, CP_LABEL_MAX);
        close(fd);
    }
}

struct cp_origin cp_origin_read(const struct cp_list *list, const struct cp_entry *entry, int fd) {
    struct cp_origin origin = {.state = CP_RECORDED};
    struct record record;
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0)
        return (struct cp_origin){.state = CP_UNREADABLE};
    if (!load(fd, &record))
        return (struct cp_origin){.state = errno == ENODATA ? CP_UNRECORDED : CP_UNRECORDABLE};
    uint32_t at = find_kin(&list->source, record.label);
    bool is_kin = at < CP_KIN_MAX && *list->source.kin[at];
    origin.foreign = record.source != hash_source(&list->source, entry) && !is_kin;
    origin.edited = record.version != cp_version(&status);
    make_label(&list->source, origin.label);
    origin.same_label = strcmp(origin.label, record.label) == 0;
    memcpy(origin.label, record.label, CP_LABEL_MAX);
    return origin;
}

bool cp_origin_write(const struct cp_list *list, const struct cp_entry *entry, int fd) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return false;
    struct record record = {hash_source(&list->source, entry), cp_version(&status), ""};
    make_label(&list->source, record.label);
    return fsetxattr(fd, ATTRIBUTE, &record, sizeof record, 0) == 0;
}
