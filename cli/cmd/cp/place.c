/* A receiver writes in DEST. Each path is walked a part at a time and through no link, so that
 * neither the source's links nor those that were there can lead a write outside. Nothing old is
 * replaced until all has arrived, so a copy that is cut short never mixes two versions. */
#include "cmd/cp/cp.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
enum { PARTIAL_NAME_MAX = 2 * crypto_generichash_BYTES_MIN + 1 };

static struct cp_place *place;

static bool is_disk_full(void) {
    return errno == ENOSPC || errno == EDQUOT;
}

void cp_place_fail(const char *doing, const struct cp_entry *entry) {
    bool full = is_disk_full();
    cp_fail("%scannot %s %s/%s: %m%s", full ? "the disk is full: " : "", doing, place->path,
            entry ? entry->path : CP_PARTIAL,
            full ? "; make room, and the same command will resume" : "");
}

/* Opens the folder that holds the entry, and gives its name there. */
static int open_parent(const struct cp_entry *entry, const char **name) {
    int folder = fcntl(place->root, F_DUPFD_CLOEXEC, 0);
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

/* Nodes may share a file system. Then the first to come writes for all. */
static bool take_lock(void) {
    enum { TRIES = 200 };
    uint8_t own[CP_SUM];
    uint8_t found[CP_SUM];
    cp_sum("", 0, own);
    int lock = openat(place->partial, "lock", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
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
    cp_fail("another `braid cp` is writing to %s", place->path);
}

/* A folder stays open to its owner until the end, whatever its mode is to be. */
static void open_up(int folder) {
    struct stat status;
    if (fstat(folder, &status) == 0 && (status.st_mode & S_IRWXU) != S_IRWXU)
        (void)fchmod(folder, (status.st_mode & 07777) | S_IRWXU);
}

static bool writes(void) {
    const struct cp_entry *root = place->list->entries.items;
    return !cp_asked.dry_run && root->action != CP_LEAVE && !root->barrier;
}

bool cp_place_open(struct cp_place *surveyed) {
    place = surveyed;
    if (!writes()) {
        place->partial = openat(place->root, CP_PARTIAL, FOLDER);
        return true;
    }
    bool one_file = place->list->source.one_file;
    mode_t mode = one_file ? 0755 : place->list->entries.items->mode & 0777;
    if (!cli_folder_make(place->path, mode | S_IRWXU) ||
        (place->root = open(place->path, FOLDER & ~O_NOFOLLOW)) < 0)
        cp_fail("cannot make the folder %s: %m", place->path);
    /* Whatever the umask, since a copy that resumes will take this mode for the user's. */
    if (!place->mode && !one_file)
        (void)fchmod(place->root, mode);
    open_up(place->root);
    if (mkdirat(place->root, CP_PARTIAL, 0700) != 0 && errno != EEXIST)
        cp_place_fail("make", NULL);
    if ((place->partial = openat(place->root, CP_PARTIAL, FOLDER)) < 0)
        cp_place_fail("open", NULL);
    return take_lock();
}

void cp_place_abandon(void) {
    if (!writes())
        return;
    unlinkat(place->partial, "lock", 0);
    unlinkat(place->root, CP_PARTIAL, AT_REMOVEDIR);
    if (place->mode)
        (void)fchmod(place->root, place->mode & 07777);
    else
        rmdir(place->path);
}

void cp_place_check_room(uint64_t bytes) {
    struct statvfs disk;
    if (fstatvfs(place->nearest, &disk) != 0 || !disk.f_blocks)
        return;
    uint64_t room = (geteuid() ? disk.f_bavail : disk.f_bfree) * disk.f_frsize;
    if (bytes > room)
        cp_fail("no space on the disk: %s needs %s more, and %s is free", place->path,
                cli_size_text(bytes), cli_size_text(room));
}

static void tell_replaced(const struct cp_entry *entry) {
    CP_TELL(.replaced = cp_path_join(place->path, entry->path));
}

void cp_place_make_folders(void) {
    ARRAY_EACH (entry, place->list->entries) {
        const char *name;
        if (!writes() || !S_ISDIR(entry->mode) || entry->action == CP_LEAVE || entry->borrowed)
            continue;
        int parent = open_parent(entry, &name);
        /* Only a link gives way to a folder. */
        if (entry->action == CP_REPLACE && readlinkat(parent, name, &(char){0}, 1) > 0 &&
            unlinkat(parent, name, 0) == 0)
            tell_replaced(entry);
        if (entry->action != CP_SAME &&
            mkdirat(parent, name, (entry->mode & 0777) | S_IRWXU) != 0 && errno != EEXIST)
            cp_place_fail("make", entry);
        int folder = openat(parent, name, FOLDER);
        if (folder < 0)
            cp_place_fail("open", entry);
        open_up(folder);
        close(folder);
        close(parent);
    }
}

int cp_place_open_partial(const struct cp_entry *entry, bool make) {
    char name[PARTIAL_NAME_MAX];
    name_partial(entry, name);
    if (make && !entry->held)
        unlinkat(place->partial, name, 0);
    int fd =
        openat(place->partial, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC | (make ? O_CREAT : 0), 0600);
    if (fd < 0 && make)
        cp_place_fail("write", entry);
    return fd;
}

/* A folder or a file of someone else's, or a disk with no modes, is no reason to stop. */
static void set_mode(const struct cp_entry *entry, int fd, mode_t mode) {
    struct stat status;
    if (fstat(fd, &status) == 0 && (status.st_mode & 07777) != mode && fchmod(fd, mode) != 0 &&
        errno != EPERM && errno != EOPNOTSUPP)
        cp_place_fail("set the mode of", entry);
}

static void set_time(const struct cp_entry *entry, int fd) {
    struct stat status;
    if (fstat(fd, &status) != 0 ||
        memcmp(&status.st_mtim, &entry->modified, sizeof entry->modified) != 0)
        futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, entry->modified});
}

/* Gives a file its time, its record and its mode. That is never set-user-id or set-group-id, since
 * the file gets another owner. False, with errno, if it has no record. */
static bool stamp_file(const struct cp_entry *entry, int fd) {
    set_time(entry, fd);
    struct cp_origin origin = cp_origin_read(place->list, entry, fd);
    bool recorded = origin.state == CP_RECORDED && !origin.foreign && !origin.edited;
    if (!recorded) {
        set_mode(entry, fd, (entry->mode & 0777) | S_IWUSR);
        recorded = cp_origin_write(place->list, entry, fd);
    }
    int error = errno;
    set_mode(entry, fd, entry->mode & 0777);
    errno = error;
    return recorded;
}

/* A job on this node may have written under that name since the survey. */
static bool is_as_surveyed(const struct cp_entry *entry, int parent, const char *name) {
    struct stat now;
    if (fstatat(parent, name, &now, AT_SYMLINK_NOFOLLOW) != 0)
        return true;
    return cp_version(&now) == entry->seen;
}

static void put_in_place(struct cp_entry *entry, const char *partial) {
    const char *name;
    int parent = open_parent(entry, &name);
    if (!is_as_surveyed(entry, parent, name)) {
        cp_leave_entry(place, entry, "was written on this node during the copy", NULL);
    } else if (renameat(place->partial, partial, parent, name) == 0) {
        if (entry->action == CP_REPLACE)
            tell_replaced(entry);
    } else if (errno == EPERM || errno == EACCES || errno == EXDEV || errno == EBUSY) {
        cp_leave_entry(place, entry, cli_format("cannot be put in place (%m)"), NULL);
    } else {
        cp_place_fail("put in place", entry);
    }
    close(parent);
}

static void commit(struct cp_entry *entry, int fd) {
    char name[PARTIAL_NAME_MAX];
    name_partial(entry, name);
    if ((!stamp_file(entry, fd) && is_disk_full()) || fsync(fd) != 0)
        cp_place_fail("write", entry);
    put_in_place(entry, name);
}

void cp_place_finish_file(const struct cp_file *file) {
    if (ftruncate(file->fd, (off_t)file->entry->size) != 0)
        cp_place_fail("write", file->entry);
    if (file->entry->action == CP_ADD)
        commit(file->entry, file->fd);
    else if (fsync(file->fd) != 0)
        cp_place_fail("write", file->entry);
    posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
}

static void make_link(struct cp_entry *entry) {
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, entry->modified};
    unlinkat(place->partial, "link", 0);
    if (symlinkat(entry->target, place->partial, "link") != 0)
        cp_place_fail("make the link", entry);
    (void)utimensat(place->partial, "link", times, AT_SYMLINK_NOFOLLOW);
    put_in_place(entry, "link");
}

/* False while the link would lead nowhere. */
static bool try_link(struct cp_entry *entry) {
    struct stat target;
    struct stat old;
    bool leads = cp_survey_target(place, entry, &target);
    if (!leads && !entry->stray)
        return false;
    /* The target may be a link back to this name, and the two would then be a loop. */
    if (leads && cp_follow(place, entry->path, &old) && cp_is_same_file(&old, &target))
        entry->action = CP_SAME;
    else if (cp_asked.dry_run)
        entry->foreseen = true;
    else
        make_link(entry);
    return true;
}

/* One link may lead to another, so it goes round until no more can be made. */
static void make_links(void) {
    struct ARRAY_OF(struct cp_entry *) waiting = {0};
    ARRAY_EACH (entry, place->list->entries)
        if (S_ISLNK(entry->mode) && (entry->action == CP_ADD || entry->action == CP_REPLACE))
            *ARRAY_ADD(waiting) = entry;
    for (uint32_t before = 0; before != waiting.count;) {
        before = waiting.count;
        waiting.count = 0;
        for (uint32_t i = 0; i < before; i++) {
            struct cp_entry *entry = waiting.items[i];
            if (!try_link(entry))
                waiting.items[waiting.count++] = entry;
        }
    }
    /* What a new one lacks has been listed or excluded, so it needs no word of its own. */
    ARRAY_EACH (entry, waiting) {
        if ((*entry)->action == CP_REPLACE)
            cp_leave_entry(place, *entry, "would give way to a link to what is missing here", NULL);
        (*entry)->action = CP_LEAVE;
    }
}

static void replace_file(struct cp_entry *entry) {
    if (cp_asked.dry_run) {
        entry->foreseen = true;
        return;
    }
    int fd = cp_place_open_partial(entry, false);
    if (fd < 0)
        cp_place_fail("put in place", entry);
    commit(entry, fd);
    close(fd);
}

/* In a Hugging Face cache, refs/main names the snapshot to load. */
static bool is_ref(const struct cp_entry *entry) {
    return strcmp(cp_path_name(cp_path_folder(entry->path)), "refs") == 0;
}

/* The old snapshot stays in use until the new one is whole. */
static void replace_ref(struct cp_entry *ref) {
    const char *snapshots = cp_path_join(cp_path_folder(cp_path_folder(ref->path)), "snapshots");
    ARRAY_EACH (entry, place->list->entries) {
        if (entry->action == CP_LEAVE && !entry->seen && cp_path_below(entry->path, snapshots)) {
            cp_leave_entry(place, ref, "would name a snapshot that lacks files here", NULL);
            return;
        }
    }
    replace_file(ref);
}

/* In this order, so that nothing is pointed to before it is there. */
static void replace_entries(void) {
    ARRAY_EACH (entry, place->list->entries)
        if (S_ISREG(entry->mode) && entry->action == CP_REPLACE && !is_ref(entry))
            replace_file(entry);
    make_links();
    ARRAY_EACH (entry, place->list->entries)
        if (S_ISREG(entry->mode) && entry->action == CP_REPLACE && is_ref(entry))
            replace_ref(entry);
}

void cp_place_foresee(void) {
    cp_forecast_begin(place);
    ARRAY_EACH (entry, place->list->entries)
        entry->foreseen = (entry->action == CP_ADD && !S_ISLNK(entry->mode)) ||
                          (entry->action == CP_REPLACE && S_ISDIR(entry->mode));
    replace_entries();
}

/* A file that was there is this source's from now on. */
static void adopt_file(const struct cp_entry *entry) {
    const char *name;
    int parent = open_parent(entry, &name);
    int fd = openat(parent, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && is_as_surveyed(entry, parent, name))
        (void)stamp_file(entry, fd);
    if (fd >= 0)
        close(fd);
    close(parent);
}

static void close_folder(const struct cp_entry *entry) {
    const char *name;
    bool is_root = !*entry->path;
    int parent = open_parent(entry, &name);
    int folder = openat(parent, name, FOLDER);
    if (folder < 0)
        cp_place_fail("open", entry);
    /* DEST may be a folder such as /tmp, whose mode is not ours to change. */
    if (is_root && place->mode)
        set_mode(entry, folder, place->mode & 07777);
    if (!is_root || !place->list->source.one_file) {
        if (!is_root || !place->mode)
            set_mode(entry, folder, entry->mode & 07777);
        set_time(entry, folder);
    }
    (void)fsync(folder);
    close(folder);
    close(parent);
}

static void remove_partials(void) {
    DIR *folder = fdopendir(place->partial);
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        unlinkat(place->partial, entry->d_name, 0);
    if (folder)
        closedir(folder);
    unlinkat(place->root, CP_PARTIAL, AT_REMOVEDIR);
}

void cp_place_close(void) {
    const struct cp_list *list = place->list;
    if (!writes())
        return;
    ARRAY_EACH (entry, list->entries)
        if (S_ISREG(entry->mode) && entry->action == CP_SAME && !entry->borrowed)
            adopt_file(entry);
    replace_entries();
    remove_partials();
    for (uint32_t i = list->entries.count; i-- > 0;) {
        const struct cp_entry *entry = &list->entries.items[i];
        if (S_ISDIR(entry->mode) && entry->action != CP_LEAVE && !entry->borrowed)
            close_folder(entry);
    }
}
