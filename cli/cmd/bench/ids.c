/* How the ids get from rank 0 to the others: through shared memory, a file or a rendezvous. */
#include "cmd/bench/bench.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAGIC "braid bench 1\n"
enum { PATIENCE_SECONDS = 120 };

struct id_file {
    char magic[16];
    ncclUniqueId ids[BENCH_LIBRARIES_MAX];
    char agenda[BASE_TEXT_MAX];
};

/* All that decides which calls are made. Ranks that differ in it would wait for ever. */
static const char *describe_agenda(const struct bench_options *options) {
    uint64_t hash = 0;
    LIST_EACH (section, options) {
        const struct model_options *model = &section->model;
        const uint64_t figures[] = {section->least_bytes,    section->most_bytes,
                                    section->step_bytes,     section->step_factor,
                                    (uint64_t)section->type, (uint64_t)section->reduction,
                                    (uint64_t)section->root, section->iterations,
                                    section->warmups,        section->grouped,
                                    section->replays,        section->rounds,
                                    section->checks,         section->batch_bytes,
                                    section->pause_ms,       section->out_of_place_only,
                                    section->size_count,     model->eager,
                                    section->gap_us};
        hash = pattern_hash(hash, figures, sizeof figures);
        hash = pattern_hash(hash, section->names, strlen(section->names));
        hash = pattern_hash(hash, section->sizes, section->size_count * sizeof *section->sizes);
        hash = pattern_hash(hash, model->shape, sizeof model->shape);
        hash = pattern_hash(hash, &model->decode, sizeof model->decode);
        hash = pattern_hash(hash, &model->prefill, sizeof model->prefill);
    }
    return cli_format("%u %u %jx", options->ranks, options->library_count, hash);
}

static struct id_file describe_self(const struct bench_rank *self) {
    struct id_file file = {.magic = MAGIC};
    memcpy(file.ids, self->shared->ids, sizeof file.ids);
    base_format(file.agenda, sizeof file.agenda, "%s", describe_agenda(self->options));
    return file;
}

/* The file holds the job's secret, so only its owner may read it. It appears whole, by a link,
 * which also fails if the name is taken. */
static void write_file(struct bench_rank *self) {
    const char *path = self->options->id_file;
    struct id_file file = describe_self(self);
    char *draft = cli_format("%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        bench_fail(CLI_FAULT, "cannot write %s: %m", path);
    bool written = write(fd, &file, sizeof file) == sizeof file;
    self->shared->id_file_made = close(fd) == 0 && written && link(draft, path) == 0;
    int error = errno;
    unlink(draft);
    if (!self->shared->id_file_made && error == EEXIST)
        bench_fail(CLI_FAULT, "%s exists already; remove it, unless another run is using it", path);
    if (!self->shared->id_file_made)
        bench_fail(CLI_FAULT, "cannot write %s: %s", path, strerror(error));
}

static void read_file(struct bench_rank *self) {
    const char *path = self->options->id_file;
    int64_t deadline = base_now() + PATIENCE_SECONDS * SECOND;
    int fd;
    while ((fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) {
        if (errno != ENOENT)
            bench_fail(CLI_FAULT, "cannot read %s: %m", path);
        if (base_now() > deadline)
            bench_fail(CLI_FAULT, "rank 0 has not written %s in %d s; is the folder shared?", path,
                       PATIENCE_SECONDS);
        base_sleep(5 * MILLISECOND);
    }
    struct id_file file;
    struct id_file own = describe_self(self);
    if (read(fd, &file, sizeof file) != sizeof file ||
        memcmp(file.magic, own.magic, sizeof own.magic) != 0)
        bench_fail(CLI_FAULT, "%s was not written by braid bench", path);
    close(fd);
    if (strncmp(own.agenda, file.agenda, sizeof own.agenda) != 0)
        bench_fail(CLI_USAGE,
                   "the rank 0 that wrote %s was given other flags or another WORLD_SIZE", path);
    memcpy(self->shared->ids, file.ids, sizeof file.ids);
}

/* The library's own rendezvous, with the file's contents as the peer info. */
static void rendezvous(struct bench_rank *self) {
    const struct bench_options *options = self->options;
    const char *variable = setting_name(SETTING_COMM_ID);
    struct id_file own = describe_self(self);
    struct id_file other;
    struct bootstrap_id id;
    struct bootstrap_roster roster;
    const struct writer info = {.bytes = (uint8_t *)&own, .used = sizeof own};
    if (options->place)
        setenv(variable, options->place, 1);
    if ((options->place ? bootstrap_id_create(&id) != OK : !launch_id_take(&id)) ||
        bootstrap_join(&id, options->ranks, self->rank, &info, NULL, &roster) != OK)
        bench_fail(CLI_FAULT, "cannot meet the other ranks");
    if (options->place)
        unsetenv(variable);
    for (uint32_t rank = 0; rank < options->ranks; rank++) {
        struct reader bytes = get_blob(&roster.peer_infos);
        get_bytes(&bytes, &other, sizeof other);
        if (bytes.failed || strncmp(own.agenda, other.agenda, sizeof own.agenda) != 0) {
            base_sleep(self->rank ? 0 : SECOND); /* for its thread to hand the peer infos out */
            bench_fail(CLI_USAGE, "rank %u was given other flags", rank);
        }
        if (rank == 0)
            memcpy(self->shared->ids, other.ids, sizeof other.ids);
    }
    free(roster.storage);
}

void bench_ids_share(struct bench_rank *self) {
    struct bench_shared *shared = self->shared;
    if (self->rank == 0) {
        for (uint32_t i = 0; i < self->options->library_count; i++) {
            library_settings_apply(&self->libraries[i]);
            LIBRARY_CALL(&self->libraries[i], ncclGetUniqueId, &shared->ids[i]);
            library_settings_undo(&self->libraries[i]);
        }
        if (self->options->id_file)
            write_file(self);
        shared->ids_ready = true;
    } else if (self->options->id_file) {
        read_file(self);
    } else if (!self->options->meets) {
        while (!shared->ids_ready)
            base_sleep(MILLISECOND);
    }
    if (self->options->meets)
        rendezvous(self);
}

void bench_ids_remove_file(const struct bench_options *options, struct bench_shared *shared) {
    if (atomic_exchange(&shared->id_file_made, false))
        unlink(options->id_file);
}
