/* Copying a folder. Each receiver surveys what it has, and the ranks agree on what is to be sent
 * before any of them writes. That is broadcast a block at a time, each with its checksum, while
 * threads work the disks. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <unistd.h>

enum { DISK_THREADS = 6 };

struct copy {
    struct cp_list list;
    struct cp_place *place; /* NULL in a rank that writes nothing */
    uint64_t *from;         /* for each entry, the offset from which it is sent; or SKIP */
    uint64_t done, total;
};

#define SKIP UINT64_MAX

/* Returns whether there was a block to send. */
static bool send_oldest(struct copy *copy) {
    struct cp_task *task = cp_task_collect();
    if (!task)
        return false;
    /* Before the last block goes, for no receiver puts the file in place without that. */
    if (task->offset + task->size == task->file->entry->size)
        task->file->finish(task->file);
    cp_file_drop(task->file);
    cp_broadcast(task->bytes, task->size + CP_SUM);
    cp_tell_progress(copy->done += task->size, copy->total);
    return true;
}

static void send_file(struct copy *copy, struct cp_entry *entry, uint64_t from) {
    struct cp_file *file = cp_source_open(&copy->list, entry);
    for (uint64_t offset = from; offset < entry->size; offset += CP_BLOCK) {
        struct cp_task *task;
        while (!(task = cp_task_take()))
            send_oldest(copy);
        cp_task_read(task, file, offset);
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

static void receive_file(struct copy *copy, struct cp_entry *entry, uint64_t from) {
    struct cp_file *file = NULL;
    if (copy->place && cp_is_wanted(entry)) {
        file = cp_file_make(entry, cp_place_open_partial(entry, true));
        file->finish = cp_place_finish_file;
        /* In one piece, and so that the threads need not take turns to extend it. */
        (void)fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)entry->size);
    }
    for (uint64_t offset = from; offset < entry->size; offset += CP_BLOCK) {
        struct cp_task *task;
        while (!(task = cp_task_take()))
            cp_task_collect();
        task->size = cp_block_size(entry, offset);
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

/* As for cp, a file goes into DEST if that is a folder, and otherwise takes its name. All nodes do
 * alike, so that one that lacks the folder does not get a file in its place. */
static bool agree_that_destination_is_folder(void) {
    struct stat status;
    const char *name = cp_path_name(cp_asked.destination);
    uint64_t is_folder = !*name || strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
    if (!cp_is_relay && stat(cp_asked.destination, &status) == 0 && S_ISDIR(status.st_mode))
        is_folder = true;
    cp_agree(&is_folder, 1, true);
    return is_folder;
}

/* Gives a receiver its `place`, or returns why it has nothing to write. */
static const char *begin(struct copy *copy) {
    static struct cp_place place;
    struct cp_list *list = &copy->list;
    const char *path = cp_asked.destination;
    if (cp_rank == 0)
        cp_source_list(list);
    bool is_folder = agree_that_destination_is_folder();
    if (cp_rank == 0) {
        bool goes_into = list->source.one_file && is_folder;
        cp_origin_describe(list,
                           cp_path_join(path, goes_into ? cp_path_name(cp_asked.source) : ""));
    }
    cp_list_share(list);
    if (cp_rank == 0 || cp_is_relay)
        return NULL;
    if (list->source.one_file && !is_folder) {
        if (list->entries.count > 1)
            list->entries.items[1].path = cp_path_name(path);
        path = cp_path_folder(path);
    }
    place = (struct cp_place){.list = list, .path = path, .partial = -1};
    const char *idle = cp_survey_root(&place);
    if (idle)
        return idle;
    if (!cp_place_open(&place))
        return "it shares the folder with another node";
    cp_survey(&place);
    copy->place = &place;
    return NULL;
}

/* One model's files among another's may spoil both, so then nothing is written on any node. */
static bool agree_to_refuse(const struct copy *copy) {
    const char *name = cp_path_name(copy->list.source.name);
    const char *beside = cli_quote(cp_path_join(cp_asked.destination, name));
    const char *cure = copy->list.source.one_file
                           ? "To replace it, add --force"
                           : cli_format("To keep both, give another DEST, such as %s. To replace "
                                        "what is listed, add --force",
                                        beside);
    uint64_t refused = false;
    ARRAY_EACH (entry, copy->list.entries) {
        if (!entry->foreign)
            continue;
        refused = true;
        CP_TELL(.left = &(struct cp_left){entry->left->path, entry->left->why, cure});
    }
    cp_agree(&refused, 1, true);
    return refused;
}

/* Settles `from` and `total`, and returns what this rank is to write. */
static uint64_t choose_offsets(struct copy *copy) {
    struct cp_list *list = &copy->list;
    uint64_t reserved = cp_compare_partials(list, copy->place);
    uint64_t needed = 0;
    uint64_t held = 0;
    copy->from = cli_new(list->entries.count, sizeof *copy->from);
    for (uint32_t i = 0; i < list->entries.count; i++) {
        const struct cp_entry *entry = &list->entries.items[i];
        bool wanted = copy->place && cp_is_wanted(entry);
        copy->from[i] = wanted ? entry->held : SKIP;
        needed += wanted ? entry->size : 0;
        held += wanted ? entry->held : 0;
    }
    if (copy->place)
        cp_place_check_room(needed - MIN(needed, reserved));
    cp_agree(copy->from, list->entries.count, false);
    for (uint32_t i = 0; i < list->entries.count; i++)
        copy->total += copy->from[i] == SKIP ? 0 : list->entries.items[i].size - copy->from[i];
    return needed - held;
}

static void transfer(struct copy *copy) {
    struct cp_list *list = &copy->list;
    if (copy->place)
        cp_place_make_folders();
    cp_tell_progress(0, copy->total);
    for (uint32_t i = 0; i < list->entries.count; i++)
        if (copy->from[i] != SKIP)
            (cp_rank ? receive_file : send_file)(copy, &list->entries.items[i], copy->from[i]);
    while (cp_rank ? cp_task_collect() != NULL : send_oldest(copy)) {
    }
    if (copy->place)
        cp_place_close();
}

static void tell_of_entry(const struct cp_place *place, const struct cp_entry *entry) {
    if (entry->missing) {
        struct cp_left left = *entry->left;
        left.why = cli_format("%s, so %u of the source's entries cannot go there", left.why,
                              entry->missing);
        CP_TELL(.left = &left);
    } else if (entry->action == CP_LEAVE && entry->left) {
        CP_TELL(.left = entry->left);
    } else if (cp_asked.dry_run && entry->action == CP_REPLACE) {
        CP_TELL(.replaced = cp_path_join(place->path, entry->path));
    } else if (cp_asked.dry_run && entry->action == CP_ADD && !S_ISDIR(entry->mode)) {
        CP_TELL(.added = cp_path_join(place->path, entry->path));
    }
}

void cp_files(void) {
    static struct copy copy;
    struct cp_outcome outcome = {.idle = begin(&copy)};
    cp_tasks_start(DISK_THREADS);
    cp_compare_files(&copy.list, copy.place);
    outcome.refused = agree_to_refuse(&copy);
    if (outcome.refused && copy.place)
        cp_place_abandon();
    if (!outcome.refused) {
        if (copy.place)
            cp_survey_conclude(copy.place);
        uint64_t to_write = choose_offsets(&copy);
        if (cp_asked.dry_run)
            copy.done = cp_rank ? to_write : copy.total;
        else
            transfer(&copy);
        if (copy.place && cp_asked.dry_run)
            cp_place_foresee();
        if (copy.place)
            cp_survey_recheck(copy.place);
    }
    outcome.moved = (int64_t)copy.done;
    ARRAY_EACH (entry, copy.list.entries) {
        outcome.files += S_ISREG(entry->mode);
        outcome.bytes += (int64_t)entry->size;
        if (!copy.place || outcome.refused)
            continue;
        outcome.skipped_files += S_ISREG(entry->mode) && entry->action == CP_SAME;
        outcome.changed |= entry->action == CP_ADD || entry->action == CP_REPLACE;
        tell_of_entry(copy.place, entry);
    }
    CP_TELL(.outcome = &outcome);
}
