/* Copying a folder. The ranks first agree on how much of each file every one of them has, and the
 * rest is broadcast a block at a time, each with its checksum, while threads work the disks. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <unistd.h>

enum { DISK_THREADS = 6, SUMS_AT_ONCE = 256 };

struct copy {
    struct cp_list list;
    const char *path;
    bool writes;
    uint64_t *from; /* for each entry, the offset from which it is sent; or SKIP */
    uint64_t done, total;
};

#define SKIP UINT64_MAX

static size_t block_size(const struct cp_entry *entry, uint64_t offset) {
    return (size_t)MIN(entry->size - offset, CP_BLOCK);
}

static void read_and_sum(struct cp_task *task) {
    task->failed = !cp_read(task->file, task->bytes, task->size, task->offset);
    if (task->failed && cp_rank == 0)
        cp_fail("cannot read %s: %s", task->file->entry->path,
                errno ? strerror(errno) : "it has shrunk during the copy");
    cp_sum(task->bytes, task->size, task->bytes + task->size);
}

/* Takes a task that is known to be free. */
static void ask_to_read(struct cp_task *task, struct cp_file *file, uint64_t offset) {
    task->work = read_and_sum;
    task->file = file;
    task->offset = offset;
    task->size = block_size(file->entry, offset);
    cp_task_give(task);
}

static void check_unchanged(const struct cp_file *file) {
    struct stat now;
    if (fstat(file->fd, &now) != 0 || (uint64_t)now.st_size != file->entry->size ||
        memcmp(&now.st_mtim, &file->entry->modified, sizeof now.st_mtim) != 0)
        cp_fail("%s has changed during the copy; run it again", file->entry->path);
}

static struct cp_file *open_source(const struct copy *copy, const struct cp_entry *entry) {
    int fd = openat(copy->list.root, entry->path,
                    O_RDONLY | O_NONBLOCK | O_CLOEXEC | (entry->followed ? 0 : O_NOFOLLOW));
    if (fd < 0)
        cp_fail("cannot read %s in %s: %m", entry->path, copy->path);
    struct cp_file *file = cp_file_make(entry, fd);
    file->finish = check_unchanged;
    return file;
}

/* Sums the blocks from `first`, up to `end` bytes. Returns how many could be read. */
static uint32_t sum_blocks(struct cp_file *file, uint64_t first, uint64_t end,
                           uint8_t (*sums)[CP_SUM]) {
    uint32_t good = 0;
    for (uint64_t offset = first;;) {
        struct cp_task *task = offset < end ? cp_task_take() : NULL;
        if (task) {
            ask_to_read(task, file, offset);
            offset += CP_BLOCK;
            continue;
        }
        if (!(task = cp_task_collect()))
            return good;
        if (!task->failed && task->offset == first + (uint64_t)good * CP_BLOCK)
            memcpy(sums[good++], task->bytes + task->size, CP_SUM);
        cp_file_drop(file);
    }
}

/* All ranks call this together, with the most that any of them claims to hold. Returns how much of
 * the start of `file`, which may be NULL, equals the source. */
static uint64_t compare(struct copy *copy, struct cp_file *file, uint64_t claim, uint64_t most) {
    uint64_t equal = 0;
    for (uint64_t first = 0; first < most; first += (uint64_t)SUMS_AT_ONCE * CP_BLOCK) {
        uint8_t own[SUMS_AT_ONCE][CP_SUM];
        uint8_t true_sums[SUMS_AT_ONCE][CP_SUM] = {0};
        uint64_t end = MIN(most, first + (uint64_t)SUMS_AT_ONCE * CP_BLOCK);
        uint32_t count = file && (cp_rank == 0 || equal == first)
                             ? sum_blocks(file, first, MIN(end, claim), cp_rank ? own : true_sums)
                             : 0;
        cp_broadcast(true_sums, sizeof true_sums);
        for (uint32_t i = 0; cp_rank && i < count && memcmp(own[i], true_sums[i], CP_SUM) == 0; i++)
            equal += block_size(file->entry, equal);
        copy->done += end - first;
        struct cp_progress progress = {
            .comparing = true, .done = (int64_t)copy->done, .total = (int64_t)copy->total};
        if (cp_rank == 0)
            cp_tell((struct cp_message){.progress = &progress});
    }
    return equal;
}

/* Marks a file that needs no comparing as `whole`. Otherwise opens what may hold some of it, the
 * partial file first, and says how much. */
static int find_candidate(struct cp_entry *entry, bool compare_all, uint64_t *claim,
                          bool *partial) {
    struct stat status;
    int whole = cp_place_open_whole(entry, &status);
    entry->whole =
        whole >= 0 && (!entry->size || (!compare_all && memcmp(&status.st_mtim, &entry->modified,
                                                               sizeof entry->modified) == 0));
    if (entry->whole)
        cp_place_stamp(entry, whole);
    int fd = entry->whole ? -1 : cp_place_open_partial(entry, false);
    *partial = fd >= 0 && fstat(fd, &status) == 0;
    *claim = whole >= 0 && !entry->whole ? entry->size : 0;
    if (*partial)
        *claim = (uint64_t)status.st_size >= entry->size
                     ? entry->size
                     : (uint64_t)status.st_size / CP_BLOCK * CP_BLOCK;
    if (whole >= 0 && (entry->whole || *partial))
        close(whole);
    return entry->whole || *partial ? fd : whole;
}

static void compare_entry(struct copy *copy, struct cp_entry *entry, uint64_t most, bool all) {
    uint64_t claim = most;
    bool partial = false;
    int fd = copy->writes ? find_candidate(entry, all, &claim, &partial) : -1;
    struct cp_file *file = cp_rank == 0 ? open_source(copy, entry)
                           : fd >= 0    ? cp_file_make(entry, fd)
                                        : NULL;
    uint64_t equal = compare(copy, file, claim, most);
    if (partial)
        entry->held = equal;
    else if (fd >= 0 && (entry->whole = equal == entry->size))
        cp_place_stamp(entry, fd);
    if (file)
        cp_file_drop(file);
}

/* Settles `from`. Rank 0 and those that write nothing have no say. */
static void choose_offsets(struct copy *copy, bool compare_all) {
    struct cp_list *list = &copy->list;
    uint64_t needed = 0;
    uint64_t reserved = 0; /* by a copy that was cut short, beyond what it wrote too */
    for (uint32_t i = 0; copy->writes && i < list->entries.count; i++) {
        struct cp_entry *entry = &list->entries.items[i];
        bool partial = false;
        struct stat status;
        int fd = S_ISREG(entry->mode) ? find_candidate(entry, compare_all, &copy->from[i], &partial)
                                      : -1;
        if (partial && fstat(fd, &status) == 0)
            reserved += MIN(entry->size, (uint64_t)status.st_blocks * S_BLKSIZE);
        if (fd >= 0)
            close(fd);
    }
    cp_agree(copy->from, list->entries.count, true);
    for (uint32_t i = 0; i < list->entries.count; i++)
        copy->total += copy->from[i];
    for (uint32_t i = 0; i < list->entries.count; i++) {
        struct cp_entry *entry = &list->entries.items[i];
        if (copy->from[i])
            compare_entry(copy, entry, copy->from[i], compare_all);
        bool wanted = copy->writes && S_ISREG(entry->mode) && !entry->whole;
        copy->from[i] = wanted ? entry->held : SKIP;
        needed += wanted ? entry->size : 0;
    }
    if (copy->writes)
        cp_place_check_room(needed - MIN(needed, reserved));
    cp_agree(copy->from, list->entries.count, false);
    copy->done = copy->total = 0;
    for (uint32_t i = 0; i < list->entries.count; i++)
        copy->total += copy->from[i] == SKIP ? 0 : list->entries.items[i].size - copy->from[i];
}

/* Returns whether there was a block to send. */
static bool send_oldest(struct copy *copy) {
    struct cp_task *task = cp_task_collect();
    if (!task)
        return false;
    /* Before the last block goes, for no receiver puts the file in place without that. */
    if (task->offset + task->size == task->file->entry->size)
        check_unchanged(task->file);
    cp_file_drop(task->file);
    cp_broadcast(task->bytes, task->size + CP_SUM);
    cp_tell_progress(copy->done += task->size, copy->total);
    return true;
}

static void send_file(struct copy *copy, const struct cp_entry *entry, uint64_t from) {
    struct cp_file *file = open_source(copy, entry);
    for (uint64_t offset = from; offset < entry->size; offset += CP_BLOCK) {
        struct cp_task *task;
        while (!(task = cp_task_take()))
            send_oldest(copy);
        ask_to_read(task, file, offset);
    }
    cp_file_drop(file);
}

static void check_and_write(struct cp_task *task) {
    uint8_t sum[CP_SUM];
    cp_sum(task->bytes, task->size, sum);
    if (memcmp(sum, task->bytes + task->size, sizeof sum) != 0)
        cp_fail("a block of %s arrived with the wrong checksum; run `braid doctor`, and then the "
                "same command",
                task->file->entry->path);
    if (!cp_write(task->file, task->bytes, task->size, task->offset))
        cp_place_fail("write", task->file->entry);
    cp_file_drop(task->file);
}

static void receive_file(struct copy *copy, const struct cp_entry *entry, uint64_t from) {
    struct cp_file *file = NULL;
    if (copy->writes && !entry->whole) {
        file = cp_file_make(entry, cp_place_open_partial(entry, true));
        file->finish = cp_place_commit;
        /* In one piece, and so that the threads need not take turns to extend it. */
        (void)fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)entry->size);
    }
    for (uint64_t offset = from; offset < entry->size; offset += CP_BLOCK) {
        struct cp_task *task;
        while (!(task = cp_task_take()))
            cp_task_collect();
        task->size = block_size(entry, offset);
        cp_broadcast(task->bytes, task->size + CP_SUM);
        if (!file || offset < entry->held)
            continue;
        task->work = check_and_write;
        task->file = file;
        task->offset = offset;
        cp_task_give(task);
        copy->done += task->size;
    }
    if (file)
        cp_file_drop(file);
}

static void sum_up(const struct copy *copy, const char *idle) {
    struct cp_outcome outcome = {.moved = (int64_t)copy->done, .idle = idle};
    ARRAY_EACH (entry, copy->list.entries) {
        outcome.files += S_ISREG(entry->mode);
        outcome.bytes += (int64_t)entry->size;
        outcome.skipped_files += entry->whole;
    }
    cp_tell((struct cp_message){.outcome = &outcome});
}

void cp_files(const char *path, bool compare_all) {
    static struct copy copy;
    struct cp_list *list = &copy.list;
    copy.path = path;
    if (cp_rank == 0)
        cp_list_make(list, path);
    cp_list_share(list);
    bool receives = cp_rank && !cp_is_relay;
    const char *idle = receives ? cp_place_open(path, list) : NULL;
    copy.writes = receives && !idle;
    if (copy.writes)
        cp_place_make_folders(list);
    copy.from = cli_allocate(list->entries.count, sizeof *copy.from);
    cp_tasks_start(DISK_THREADS);
    choose_offsets(&copy, compare_all);
    cp_tell_progress(0, copy.total);
    for (uint32_t i = 0; i < list->entries.count; i++)
        if (copy.from[i] != SKIP)
            (cp_rank ? receive_file : send_file)(&copy, &list->entries.items[i], copy.from[i]);
    while (cp_rank ? cp_task_collect() != NULL : send_oldest(&copy)) {
    }
    if (copy.writes)
        cp_place_close(list);
    sum_up(&copy, idle);
}
