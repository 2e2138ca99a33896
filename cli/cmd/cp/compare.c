/* The ranks learn how much of each file is on each node already. The sender broadcasts the checksum
 * of each block, and each receiver sets them against its own. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <unistd.h>

enum { SUMS_AT_ONCE = 256 };

size_t cp_block_size(const struct cp_entry *entry, uint64_t offset) {
    return (size_t)MIN(entry->size - offset, CP_BLOCK);
}

bool cp_is_wanted(const struct cp_entry *entry) {
    return S_ISREG(entry->mode) && (entry->action == CP_ADD || entry->action == CP_REPLACE);
}

static void read_and_sum(struct cp_task *task) {
    task->failed = !cp_read(task->file, task->bytes, task->size, task->offset);
    if (task->failed && cp_rank == 0)
        cp_fail("cannot read %s: %s", task->file->entry->path,
                errno ? strerror(errno) : "it has shrunk during the copy");
    cp_sum(task->bytes, task->size, task->bytes + task->size);
}

void cp_task_read(struct cp_task *task, struct cp_file *file, uint64_t offset) {
    task->work = read_and_sum;
    task->file = file;
    task->offset = offset;
    task->size = cp_block_size(file->entry, offset);
    cp_task_give(task);
}

static void check_unchanged(const struct cp_file *file) {
    struct stat now;
    if (fstat(file->fd, &now) != 0 || (uint64_t)now.st_size != file->entry->size ||
        memcmp(&now.st_mtim, &file->entry->modified, sizeof now.st_mtim) != 0)
        cp_fail("%s has changed during the copy; run it again, or --exclude it", file->entry->path);
}

struct cp_file *cp_source_open(const struct cp_list *list, struct cp_entry *entry) {
    int fd = openat(list->root, entry->path,
                    O_RDONLY | O_NONBLOCK | O_CLOEXEC | (entry->followed ? 0 : O_NOFOLLOW));
    if (fd < 0)
        cp_fail("cannot read %s in %s: %m", entry->path, cp_asked.source);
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
            cp_task_read(task, file, offset);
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
static uint64_t compare(struct cp_progress *progress, struct cp_file *file, uint64_t claim,
                        uint64_t most) {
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
            equal += cp_block_size(file->entry, equal);
        /* A large file that differs on every node is read no further. */
        uint64_t goes_on = cp_rank && equal == end && end < claim;
        if (end < most)
            cp_agree(&goes_on, 1, true);
        progress->done += (int64_t)((goes_on ? end : most) - first);
        if (cp_rank == 0)
            CP_TELL(.progress = progress);
        if (!goes_on)
            break;
    }
    return equal;
}

/* `bytes` has how much this rank claims to hold of each entry, and gets how much of that is right.
 */
static void verify(struct cp_list *list, const struct cp_place *place, bool partial,
                   uint64_t *bytes) {
    struct cp_progress progress = {.comparing = true};
    uint64_t *most = cli_copy(bytes, list->entries.count * sizeof *bytes);
    cp_agree(most, list->entries.count, true);
    for (uint32_t i = 0; i < list->entries.count; i++)
        progress.total += (int64_t)most[i];
    for (uint32_t i = 0; i < list->entries.count; i++) {
        struct cp_entry *entry = &list->entries.items[i];
        struct cp_file *file = NULL;
        if (!most[i])
            continue;
        if (cp_rank == 0) {
            file = cp_source_open(list, entry);
        } else if (bytes[i]) {
            int fd = partial ? cp_place_open_partial(entry, false) : cp_survey_open(place, entry);
            file = fd >= 0 ? cp_file_make(entry, fd) : NULL;
        }
        bytes[i] = compare(&progress, file, cp_rank ? bytes[i] : most[i], most[i]);
        if (file)
            cp_file_drop(file);
    }
}

void cp_compare_files(struct cp_list *list, struct cp_place *place) {
    uint64_t *bytes = cli_new(list->entries.count, sizeof *bytes);
    for (uint32_t i = 0; i < list->entries.count; i++)
        bytes[i] = list->entries.items[i].in_doubt ? list->entries.items[i].size : 0;
    verify(list, place, false, bytes);
    for (uint32_t i = 0; i < list->entries.count; i++) {
        struct cp_entry *entry = &list->entries.items[i];
        if (entry->in_doubt && bytes[i] == entry->size) {
            entry->action = CP_SAME;
            entry->foreign = false;
        }
    }
}

uint64_t cp_compare_partials(struct cp_list *list, struct cp_place *place) {
    uint64_t *bytes = cli_new(list->entries.count, sizeof *bytes);
    uint64_t reserved = 0; /* by a copy that was cut short, beyond what it wrote too */
    for (uint32_t i = 0; place && i < list->entries.count; i++) {
        const struct cp_entry *entry = &list->entries.items[i];
        struct stat status;
        int fd = cp_is_wanted(entry) ? cp_place_open_partial(entry, false) : -1;
        if (fd < 0)
            continue;
        if (fstat(fd, &status) == 0) {
            uint64_t size = (uint64_t)status.st_size;
            bytes[i] = size >= entry->size ? entry->size : size / CP_BLOCK * CP_BLOCK;
            reserved += MIN(entry->size, (uint64_t)status.st_blocks * S_BLKSIZE);
        }
        close(fd);
    }
    verify(list, place, true, bytes);
    for (uint32_t i = 0; i < list->entries.count; i++)
        list->entries.items[i].held = bytes[i];
    return reserved;
}
