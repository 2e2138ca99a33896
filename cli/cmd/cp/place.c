/* DEST, as a receiver sees it. Each path is walked a part at a time and through no link, so that
 * neither the source's links nor those that were there can lead a write outside. */
#include "cmd/cp/cp.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
enum { PARTIAL_NAME_MAX = 2 * crypto_generichash_BYTES_MIN + 1 };

static struct {
    const char *path;
    int root, partial;
    mode_t mode; /* that DEST had, or 0 if it is new */
} place;

void cp_place_fail(const char *doing, const struct cp_entry *entry) {
    bool full = errno == ENOSPC || errno == EDQUOT;
    cp_fail("%scannot %s %s/%s: %m%s", full ? "the disk is full: " : "", doing, place.path,
            entry ? entry->path : CP_PARTIAL,
            full ? "; make room, and the same command will resume" : "");
}

/* Opens the folder that holds the entry, and gives its name there. */
static int open_parent(const struct cp_entry *entry, const char **name) {
    int folder = fcntl(place.root, F_DUPFD_CLOEXEC, 0);
    const char *rest = *entry->path ? entry->path : ".";
    for (const char *slash; folder >= 0 && (slash = strchr(rest, '/')); rest = slash + 1) {
        char part[NAME_MAX + 2];
        base_format(part, sizeof part, "%.*s", (int)(slash - rest), rest);
        int inner = openat(folder, part, FOLDER);
        if (inner < 0)
            cp_place_fail("reach", entry);
        close(folder);
        folder = inner;
    }
    if (folder < 0)
        cp_place_fail("reach", entry);
    *name = rest;
    return folder;
}

static void name_partial(const struct cp_entry *entry, char name[PARTIAL_NAME_MAX]) {
    uint8_t digest[crypto_generichash_BYTES_MIN];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)entry->path, strlen(entry->path),
                       NULL, 0);
    sodium_bin2hex(name, PARTIAL_NAME_MAX, digest, sizeof digest);
}

static bool lies_in_source(const struct cp_list *list, bool *is_source) {
    char identity[BASE_TEXT_MAX];
    char up[PATH_MAX] = ".";
    struct stat status;
    for (ino_t below = 0; fstatat(place.root, up, &status, 0) == 0 && status.st_ino != below;
         base_append(up, sizeof up, "/..")) {
        cp_identify(&status, identity);
        *is_source = !below;
        if (memcmp(identity, list->identity, sizeof identity) == 0)
            return true;
        below = status.st_ino;
    }
    return false;
}

/* Nodes may share a file system. Then the first to come writes for all. */
static bool take_lock(void) {
    enum { TRIES = 200 };
    uint8_t own[CP_SUM];
    uint8_t found[CP_SUM];
    cp_sum("", 0, own);
    int lock = openat(place.partial, "lock", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (lock < 0)
        cp_place_fail("lock", NULL);
    if (flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
        if (pwrite(lock, own, sizeof own, 0) != sizeof own || fsync(lock) != 0)
            cp_place_fail("write in", NULL);
        return true;
    }
    for (int i = 0; i < TRIES; i++, base_sleep(10 * MILLISECOND))
        if (pread(lock, found, sizeof found, 0) == sizeof found &&
            memcmp(found, own, sizeof own) == 0)
            return false;
    cp_fail("another `braid cp` is writing to %s", place.path);
}

/* A folder stays open to its owner until the end, whatever its mode is to be. */
static void open_up(int folder) {
    struct stat status;
    if (fstat(folder, &status) == 0 && (status.st_mode & S_IRWXU) != S_IRWXU)
        (void)fchmod(folder, (status.st_mode & 07777) | S_IRWXU);
}

const char *cp_place_open(const char *path, const struct cp_list *list) {
    bool is_source = false;
    place.path = cli_starts_with(path, "~/") || strcmp(path, "~") == 0
                     ? cli_format("%s%s", getenv("HOME") ? getenv("HOME") : "~", path + 1)
                     : path;
    struct stat status;
    mode_t first = list->entries.items->mode;
    place.mode = stat(place.path, &status) == 0 ? status.st_mode : 0;
    if (!cli_folder_make(place.path, S_ISDIR(first) ? (first & 0777) | S_IRWXU : 0755) ||
        (place.root = open(place.path, FOLDER & ~O_NOFOLLOW)) < 0)
        cp_fail("cannot make the folder %s: %m", place.path);
    if (lies_in_source(list, &is_source) && (is_source || S_ISDIR(first))) {
        if (is_source)
            return "it holds the source";
        if (!place.mode)
            rmdir(place.path);
        cp_fail("%s lies inside the source", place.path);
    }
    /* Whatever the umask, since a copy that resumes will take this mode for the user's. */
    if (!place.mode && S_ISDIR(first))
        (void)fchmod(place.root, first & 0777);
    open_up(place.root);
    if ((mkdirat(place.root, CP_PARTIAL, 0700) != 0 && errno != EEXIST) ||
        (place.partial = openat(place.root, CP_PARTIAL, FOLDER)) < 0)
        cp_place_fail("make", NULL);
    return take_lock() ? NULL : "it shares the folder with another node";
}

void cp_place_make_folders(const struct cp_list *list) {
    ARRAY_EACH (entry, list->entries) {
        const char *name;
        struct stat status;
        int parent = open_parent(entry, &name);
        bool there = fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0;
        if (there && !S_ISLNK(status.st_mode) && S_ISDIR(status.st_mode) != S_ISDIR(entry->mode))
            cp_fail("%s/%s is %s folder, unlike the source's; move it away", place.path,
                    entry->path, S_ISDIR(status.st_mode) ? "a" : "no");
        if (S_ISDIR(entry->mode)) {
            if (there && S_ISLNK(status.st_mode))
                unlinkat(parent, name, 0);
            int folder =
                mkdirat(parent, name, (entry->mode & 0777) | S_IRWXU) == 0 || errno == EEXIST
                    ? openat(parent, name, FOLDER)
                    : -1;
            if (folder < 0)
                cp_place_fail("make", entry);
            open_up(folder);
            close(folder);
        }
        close(parent);
    }
}

int cp_place_open_whole(const struct cp_entry *entry, struct stat *status) {
    const char *name;
    int parent = open_parent(entry, &name);
    bool alike = fstatat(parent, name, status, AT_SYMLINK_NOFOLLOW) == 0 &&
                 S_ISREG(status->st_mode) && (uint64_t)status->st_size == entry->size;
    int fd = alike ? openat(parent, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC) : -1;
    close(parent);
    return fd;
}

int cp_place_open_partial(const struct cp_entry *entry, bool make) {
    char name[PARTIAL_NAME_MAX];
    name_partial(entry, name);
    if (make && !entry->held)
        unlinkat(place.partial, name, 0);
    int fd =
        openat(place.partial, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC | (make ? O_CREAT : 0), 0600);
    if (fd < 0 && make)
        cp_place_fail("write", entry);
    return fd;
}

void cp_place_check_room(uint64_t bytes) {
    struct statvfs disk;
    if (fstatvfs(place.root, &disk) != 0 || !disk.f_blocks)
        return;
    uint64_t room = (geteuid() ? disk.f_bavail : disk.f_bfree) * disk.f_frsize;
    if (bytes > room)
        cp_fail("no space on the disk: %s needs %s more, and %s is free", place.path,
                cli_size_text(bytes), cli_size_text(room));
}

/* Never set-user-id or set-group-id, since the file gets another owner. */
void cp_place_stamp(const struct cp_entry *entry, int fd) {
    struct stat status;
    mode_t mode = entry->mode & (S_ISDIR(entry->mode) ? 07777 : 0777);
    /* A folder or a file of someone else's, or a disk with no modes, is no reason to stop. */
    if (fstat(fd, &status) == 0 && (status.st_mode & 07777) != mode && fchmod(fd, mode) != 0 &&
        errno != EPERM && errno != EOPNOTSUPP)
        cp_place_fail("set the mode of", entry);
    if (memcmp(&status.st_mtim, &entry->modified, sizeof entry->modified) != 0)
        futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, entry->modified});
}

static void put_in_place(const struct cp_entry *entry, const char *partial) {
    const char *name;
    int parent = open_parent(entry, &name);
    if (renameat(place.partial, partial, parent, name) != 0)
        cp_place_fail("put in place", entry);
    close(parent);
}

void cp_place_commit(const struct cp_file *file) {
    char name[PARTIAL_NAME_MAX];
    name_partial(file->entry, name);
    if (ftruncate(file->fd, (off_t)file->entry->size) != 0)
        cp_place_fail("write", file->entry);
    cp_place_stamp(file->entry, file->fd);
    if (fsync(file->fd) != 0)
        cp_place_fail("write", file->entry);
    posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
    put_in_place(file->entry, name);
}

static void make_link(const struct cp_entry *entry) {
    char found[PATH_MAX] = "";
    const char *name;
    int parent = open_parent(entry, &name);
    bool there = readlinkat(parent, name, found, sizeof found - 1) > 0;
    close(parent);
    if (there && strcmp(found, entry->target) == 0)
        return;
    unlinkat(place.partial, "link", 0);
    if (symlinkat(entry->target, place.partial, "link") != 0)
        cp_place_fail("make the link", entry);
    put_in_place(entry, "link");
}

static void remove_partials(void) {
    DIR *folder = fdopendir(place.partial);
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        unlinkat(place.partial, entry->d_name, 0);
    if (folder)
        closedir(folder);
    unlinkat(place.root, CP_PARTIAL, AT_REMOVEDIR);
}

void cp_place_close(const struct cp_list *list) {
    ARRAY_EACH (entry, list->entries)
        if (S_ISLNK(entry->mode))
            make_link(entry);
    remove_partials();
    for (uint32_t i = list->entries.count; i-- > 0;) {
        const struct cp_entry *entry = &list->entries.items[i];
        const char *name;
        if (!S_ISDIR(entry->mode))
            continue;
        int parent = open_parent(entry, &name);
        int folder = openat(parent, name, FOLDER);
        if (folder < 0)
            cp_place_fail("open", entry);
        /* DEST may be a folder such as /tmp, whose mode is not ours to change. */
        struct cp_entry wanted = *entry;
        wanted.mode = !*entry->path && place.mode ? place.mode : entry->mode;
        cp_place_stamp(&wanted, folder);
        (void)fsync(folder);
        close(folder);
        close(parent);
    }
}
