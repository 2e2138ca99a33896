/* A receiver sets each entry against what it has under that name. Whatever it cannot be sure of
 * losing nothing by, it leaves. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <unistd.h>

#define FORCE "To replace what is listed, add --force"
#define MOVE "Move what is listed away, or --exclude it"

/* What stands under an entry's name. */
struct standing {
    struct stat own, end; /* `end` is of what a link leads to */
    bool is_link, dangles, is_hidden;
};

/* How far this node's clock is behind the sender's. The time that the list took hides a little. */
static double clock_lag;

static double seconds_between(struct timespec earlier, struct timespec later) {
    return (double)(later.tv_sec - earlier.tv_sec) +
           (double)(later.tv_nsec - earlier.tv_nsec) / 1e9;
}

static const char *path_of(const struct cp_place *place, const struct cp_entry *entry) {
    return cp_path_join(place->path, entry->path);
}

static void explain(struct cp_entry *entry, struct cp_left left) {
    entry->left = cli_copy(&left, sizeof left);
}

void cp_leave_entry(const struct cp_place *place, struct cp_entry *entry, const char *why,
                    const char *cure) {
    entry->action = CP_LEAVE;
    explain(entry, (struct cp_left){path_of(place, entry), why, cure});
}

static void leave_unless_forced(const struct cp_place *place, struct cp_entry *entry,
                                const char *why) {
    entry->action = CP_REPLACE;
    if (!cp_asked.force)
        cp_leave_entry(place, entry, why, FORCE);
}

static void leave_as_denied(const struct cp_place *place, struct cp_entry *entry) {
    entry->action = CP_LEAVE;
    explain(entry, cp_path_denied(path_of(place, entry), place->path));
}

/* The folder's entries are still compared, so that it is no fault if they are all there. */
static void bar(struct cp_entry *folder, struct cp_left left) {
    folder->barrier = folder;
    explain(folder, left);
}

/* A folder of the user's own is opened up for the time of the copy. */
static void bar_unless_writable(const struct cp_place *place, struct cp_entry *folder, int at,
                                const char *name, bool may_open_up) {
    if (faccessat(at, name, W_OK | X_OK, 0) == 0 || (errno == EACCES && may_open_up))
        return;
    if (errno == EACCES)
        bar(folder, cp_path_denied(path_of(place, folder), place->path));
    else
        bar(folder,
            (struct cp_left){path_of(place, folder), cli_format("cannot be written (%m)"), NULL});
}

static bool is_source(const struct cp_place *place, const struct stat *folder) {
    char identity[BASE_TEXT_MAX];
    cp_identify(folder, identity);
    return memcmp(identity, place->list->source.identity, sizeof identity) == 0;
}

static bool lies_in_source(const struct cp_place *place) {
    char up[PATH_MAX] = ".";
    struct stat below = {0};
    for (struct stat status;
         fstatat(place->nearest, up, &status, 0) == 0 && !cp_is_same_file(&status, &below);
         below = status) {
        if (is_source(place, &status))
            return true;
        base_append(up, sizeof up, "/..");
    }
    return false;
}

const char *cp_survey_root(struct cp_place *place) {
    const struct cp_list *list = place->list;
    struct cp_entry *root = list->entries.items;
    struct stat status = {0};
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    clock_lag = MAX(seconds_between(now, list->source.now), 0);

    place->root = open(place->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    int error = place->root < 0 ? errno : 0;
    place->nearest = place->root;
    for (const char *up = place->path; place->nearest < 0 && strcmp(up, "/") != 0;) {
        up = cp_path_folder(up);
        place->nearest = open(up, O_PATH | O_DIRECTORY | O_CLOEXEC);
    }
    if (fstat(place->nearest, &status) != 0)
        cp_fail("cannot reach %s: %m", place->path);
    place->mode = error ? 0 : status.st_mode;
    bool renamed = list->source.one_file && list->entries.count > 1 &&
                   strcmp(root[1].path, cp_path_name(cp_asked.source)) != 0;
    if (!error && !renamed && is_source(place, &status))
        return "it holds the source";
    if (!list->source.one_file && lies_in_source(place))
        cp_fail("%s lies inside the source", place->path);

    root->action = error ? CP_ADD : CP_SAME;
    if (error == EACCES || (!error && faccessat(place->root, ".", R_OK | X_OK, 0) != 0))
        leave_as_denied(place, root);
    else if (error == ENOTDIR)
        cp_leave_entry(place, root, "is no folder, or lies below a file", "Give another DEST");
    else if (error && *cli_link_target(place->path))
        cp_leave_entry(place, root, "is a link that leads nowhere", "Mount its disk, or mend it");
    else if (error && error != ENOENT)
        cp_leave_entry(place, root, cli_format("cannot be reached (%s)", strerror(error)), NULL);
    else
        bar_unless_writable(place, root, place->nearest, ".", !error && status.st_uid == geteuid());
    /* The partial files are kept in the root, so this barrier holds for every folder. */
    root->borrowed = root->barrier != NULL;
    return NULL;
}

static void judge_folder(const struct cp_place *place, struct cp_entry *entry,
                         const struct standing *there, dev_t disk) {
    const char *path = path_of(place, entry);
    const char *by_name = "To fill a folder that is listed, copy to it by its own name";
    /* Where the source has a link too, that is how the user has laid out every node. */
    bool may_unlink = cp_asked.force && !entry->followed;
    if (there->dangles || (there->is_link && may_unlink)) {
        entry->action = CP_REPLACE;
    } else if (!S_ISDIR(there->end.st_mode)) {
        cp_leave_entry(place, entry, "is no folder, unlike the source's", MOVE);
    } else if (is_source(place, &there->end)) {
        cp_leave_entry(place, entry, "is the source itself", "Give another DEST");
    } else if (faccessat(place->root, entry->path, R_OK | X_OK, 0) != 0) {
        leave_as_denied(place, entry);
    } else if (entry->borrowed) {
        return;
    } else if (there->is_link || there->own.st_dev != disk) {
        const char *why = there->is_link ? cli_format("is a link to %s", cli_link_target(path))
                                         : "is another disk";
        bar(entry, (struct cp_left){path, why, by_name});
        entry->borrowed = true;
    } else {
        bar_unless_writable(place, entry, place->root, entry->path, there->own.st_uid == geteuid());
    }
}

int cp_survey_open(const struct cp_place *place, const struct cp_entry *entry) {
    return openat(place->root, entry->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
}

static struct cp_origin origin_of(const struct cp_place *place, const struct cp_entry *entry) {
    int fd = cp_survey_open(place, entry);
    struct cp_origin origin = cp_origin_read(place->list, entry, fd);
    if (fd >= 0)
        close(fd);
    return origin;
}

/* A time that Braid did not set may be by either node's clock, and is newer if it is so by one. */
static const char *why_not_older(const struct cp_entry *entry, const struct stat *status,
                                 bool by_source_clock) {
    double lead = seconds_between(entry->modified, status->st_mtim);
    if (lead > 0)
        return "is newer than the source's";
    if (by_source_clock || (lead == 0 && (uint64_t)status->st_size == entry->size))
        return NULL;
    if (lead == 0)
        return "differs from the source's, and is no older";
    if (lead + clock_lag > 0)
        return cli_format(
            "is newer than the source's, given that this node's clock is %.0f s behind", clock_lag);
    return NULL;
}

static const char *why_keep(const struct cp_entry *entry, const struct standing *there,
                            const struct cp_origin *origin) {
    if (origin->foreign)
        return cli_format("came from %s", origin->label);
    bool as_copied = origin->state == CP_RECORDED && !origin->edited;
    const char *why = why_not_older(entry, &there->end, as_copied);
    if (!why && there->is_link)
        why = why_not_older(entry, &there->own, false);
    if (!why && origin->edited)
        why = "has been changed since it was copied";
    if (!why && origin->state == CP_UNRECORDABLE)
        why = "differs, and its disk has no extended attributes to say where it came from";
    return why;
}

static void judge_file(const struct cp_place *place, struct cp_entry *entry,
                       const struct standing *there) {
    struct cp_origin origin = origin_of(place, entry);
    bool same_size = (uint64_t)there->end.st_size == entry->size;
    bool same_time = seconds_between(entry->modified, there->end.st_mtim) == 0;
    entry->borrowed |= there->is_link;
    /* What a link leads to was recorded under a path of its own. */
    if (there->is_link && origin.same_label)
        origin.foreign = false;
    /* Two models' shards may have one size, and one time too. */
    if (same_size && (!entry->size || (same_time && !cp_asked.checksum && !origin.foreign)))
        return;
    entry->in_doubt = same_size && origin.state != CP_UNREADABLE;
    entry->foreign = origin.foreign && !cp_asked.force;
    entry->action = CP_REPLACE;
    const char *why = why_keep(entry, there, &origin);
    if (origin.state == CP_UNREADABLE && !cp_asked.force)
        leave_as_denied(place, entry);
    else if (why)
        leave_unless_forced(place, entry, why);
}

/* Whether what is there serves as well as the source's link would. */
static bool stands_for_link(const struct cp_place *place, const struct cp_entry *entry,
                            const struct standing *there) {
    struct stat target;
    if (there->is_link && strcmp(cli_link_target(path_of(place, entry)), entry->target) == 0)
        return true;
    if (!there->is_link && S_ISREG(there->own.st_mode) && entry->seen == entry->target_version)
        return true;
    return !there->dangles && cp_survey_target(place, entry, &target) &&
           cp_is_same_file(&target, &there->end);
}

static bool leads_out(const struct cp_place *place, const struct cp_entry *entry) {
    char root[PATH_MAX];
    char end[PATH_MAX];
    return !realpath(place->path, root) || !realpath(path_of(place, entry), end) ||
           !cp_path_below(end, root);
}

static void judge_link(const struct cp_place *place, struct cp_entry *entry,
                       const struct standing *there) {
    entry->action = CP_REPLACE;
    if (there->dangles)
        return;
    if (S_ISDIR(there->own.st_mode)) {
        cp_leave_entry(place, entry, "is a folder, where the source has a link", MOVE);
    } else if (entry->stray) {
        cp_leave_entry(place, entry, "is real, where the source has only a link to nothing in it",
                       "Mend the source's link, or --exclude it");
    } else if (!there->is_link) {
        leave_unless_forced(place, entry, "is a file, where the source has a link");
    } else if (leads_out(place, entry)) {
        leave_unless_forced(place, entry, "is a link out of DEST, unlike the source's");
    } else {
        const char *why = why_not_older(entry, &there->own, false);
        if (why)
            leave_unless_forced(place, entry, why);
    }
}

bool cp_survey_target(const struct cp_place *place, const struct cp_entry *link,
                      struct stat *status) {
    const char *folder = *link->target == '/' ? "" : cp_path_folder(link->path);
    return cp_follow(place, cp_path_join(folder, link->target), status);
}

/* False, with errno, if nothing can be seen under the entry's name. */
static bool look(const struct cp_place *place, const struct cp_entry *entry,
                 struct standing *there) {
    if (fstatat(place->root, entry->path, &there->own, AT_SYMLINK_NOFOLLOW) != 0)
        return false;
    there->end = there->own;
    there->is_link = S_ISLNK(there->own.st_mode);
    there->dangles = there->is_link && !cp_follow(place, entry->path, &there->end);
    there->is_hidden = there->dangles && errno == EACCES;
    return true;
}

/* As for a disk that is not mounted: a folder in the link's place would hide all that the disk
 * holds. But where the source has a link too, an earlier copy may have left this one. */
static bool is_waiting_for_disk(const struct cp_place *place, const struct cp_entry *entry) {
    const char *target = cli_link_target(path_of(place, entry));
    const char *folder = cp_path_folder(entry->path);
    for (; *folder && cli_starts_with(target, "../"); target += strlen("../"))
        folder = cp_path_folder(folder);
    return S_ISDIR(entry->mode) && !entry->followed &&
           (*target == '/' || cli_starts_with(target, "../"));
}

static void judge(const struct cp_place *place, struct cp_entry *entry, dev_t disk) {
    struct standing there;
    if (!look(place, entry, &there)) {
        entry->action = CP_ADD;
        if (errno != ENOENT)
            cp_leave_entry(place, entry, cli_format("cannot be reached (%m)"), NULL);
        return;
    }
    entry->seen = cp_version(&there.own);
    entry->seen_inode = there.end.st_ino;
    if (S_ISLNK(entry->mode) && stands_for_link(place, entry, &there))
        return;
    if (there.is_hidden)
        leave_unless_forced(place, entry, "is a link to what this user may not see");
    else if (there.dangles && is_waiting_for_disk(place, entry))
        leave_unless_forced(place, entry, "is a link out of DEST, to what may not be mounted");
    else if (S_ISDIR(entry->mode))
        judge_folder(place, entry, &there, disk);
    else if (S_ISLNK(entry->mode))
        judge_link(place, entry, &there);
    else if (there.dangles)
        entry->action = CP_REPLACE;
    else if (S_ISREG(there.end.st_mode))
        judge_file(place, entry, &there);
    else if (there.is_link)
        leave_unless_forced(place, entry, "is a link to no file, where the source has one");
    else if (S_ISDIR(there.own.st_mode))
        cp_leave_entry(place, entry, "is a folder, unlike the source's", MOVE);
    else
        cp_leave_entry(place, entry, "is a device, a pipe or a socket", MOVE);
}

void cp_survey(struct cp_place *place) {
    struct cp_entry *entries = place->list->entries.items;
    struct stat root = {0};
    (void)fstat(place->nearest, &root);
    for (uint32_t i = 1; i < place->list->entries.count; i++) {
        struct cp_entry *entry = &entries[i];
        const struct cp_entry *folder = &entries[entry->parent];
        entry->borrowed = folder->borrowed;
        if (folder->borrowed)
            entry->barrier = folder->barrier;
        if (folder->action == CP_SAME)
            judge(place, entry, root.st_dev);
        else
            entry->action = folder->action == CP_LEAVE ? CP_LEAVE : CP_ADD;
    }
}

void cp_survey_conclude(struct cp_place *place) {
    struct cp_entry *entries = place->list->entries.items;
    ARRAY_EACH (entry, place->list->entries) {
        struct cp_entry *barrier = entries[entry->parent].barrier;
        if (!barrier || entry->action == CP_SAME)
            continue;
        /* Behind a link, say, an entry's own cure would not let it in. */
        if (entry->action == CP_LEAVE && !barrier->borrowed)
            continue;
        if (entry != barrier)
            entry->left = NULL;
        entry->action = CP_LEAVE;
        entry->barrier = barrier;
        barrier->missing++;
    }
}

void cp_survey_recheck(struct cp_place *place) {
    ARRAY_EACH (entry, place->list->entries) {
        struct standing there;
        bool is_link = S_ISLNK(entry->mode);
        if (entry->action != CP_SAME || !(is_link || (S_ISREG(entry->mode) && entry->borrowed)))
            continue;
        bool holds =
            look(place, entry, &there) && (is_link ? stands_for_link(place, entry, &there)
                                                   : there.end.st_ino == entry->seen_inode);
        if (!holds)
            cp_leave_entry(place, entry, "matched only through a link to what has been replaced",
                           "Run the same command again");
    }
}
