/* One rank's life: open the libraries, meet the others, go through the rows, and leave. */
#include "cmd/bench/report.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What a rank's libraries are assumed to need for themselves. */
#define LIBRARY_ALLOWANCE ((uint64_t)64 << 20)

_Static_assert(sizeof(struct bench_member) <= BENCH_RECORD_MAX, "a member fits in a record");

/* The most that any section needs, in bytes. */
struct needs {
    uint64_t largest_call, buffer, tables, stage;
    bool graphs;
};

static struct needs find_needs(const struct bench_options *options) {
    struct needs needs = {0};
    LIST_EACH (section, options) {
        struct steps steps = step_list(section);
        ARRAY_EACH (step, steps) {
            needs.buffer = MAX(needs.buffer, step->buffer_size);
            ARRAY_EACH (call, step->calls)
                needs.largest_call = MAX(needs.largest_call, call->row.bytes);
        }
        if (section->operation_count) {
            needs.buffer = MAX(needs.buffer, bench_buffer_size(section));
            needs.largest_call = MAX(needs.largest_call, section->most_bytes);
        }
        uint64_t patterns = steps.count ? 2 : 1;
        if (!bench_data_is_pattern(section))
            needs.tables = MAX(needs.tables, patterns * 2 * BENCH_DATA_MAX);
        needs.graphs |= section->replays > 0;
    }
    needs.stage = needs.largest_call + (options->ranks + 1) * sizeof(struct bench_sealed);
    return needs;
}

static uint64_t available_memory(void) {
    const char *kibibytes = cli_file_field("/proc/meminfo", "MemAvailable:");
    if (!*kibibytes)
        bench_fail(CLI_FAULT, "cannot read MemAvailable from /proc/meminfo");
    return strtoull(kibibytes, NULL, 10) * 1024;
}

/* A GB10 that runs out of memory freezes. This comes before the ranks meet, and so before any of
 * them has allocated. */
static void refuse_excess(const struct bench_rank *self, struct needs needs) {
    const struct bench_options *options = self->options;
    uint64_t each = LIBRARY_ALLOWANCE + needs.tables + (self->device.is_gpu ? needs.stage : 0) +
                    (self->device.uses_host_memory ? 2 * needs.buffer : 0);
    uint64_t needed = each * options->memory_sharers;
    uint64_t available = available_memory();
    if (needed > available / 10 * 9)
        bench_fail(CLI_USAGE,
                   "sizes up to %s need %s of this host's memory for %u ranks, and at most 90%% of "
                   "the %s available may be used; lower %s or the number of ranks",
                   cli_size_text(needs.largest_call), cli_size_text(needed),
                   options->memory_sharers, cli_size_text(available),
                   options->model.mode_count ? "--decode, --prefill" : "-e, -m");
}

static bool nccl_shares_a_gpu(const struct bench_rank *self) {
    const struct bench_options *options = self->options;
    bool has_nccl = false;
    for (uint32_t i = 0; i < options->library_count; i++)
        has_nccl |= !self->libraries[i].braidGetVersion;
    return has_nccl && self->device.is_gpu && options->locals > self->device.gpu_count;
}

/* NCCL refuses two ranks of one host on one GPU. All libraries are then given separate hosts, so
 * that they are compared on the same transport. It must also size CUDA's stacks at init: a launch
 * that grows them while another rank's kernel waits can stop the whole GPU. */
static void set_environment(struct bench_rank *self) {
    bool crowded = nccl_shares_a_gpu(self);
    self->hosts_separated = self->options->separate_hosts || crowded;
    const char *name = cli_format("bench-rank-%u", self->rank);
    if ((self->hosts_separated && setenv("NCCL_HOSTID", name, 1) != 0) ||
        (crowded && setenv("NCCL_SET_STACK_SIZE", "1", 0) != 0))
        bench_fail(CLI_FAULT, "out of host memory");
}

static void check_device(const struct bench_rank *self, const struct library *library) {
    int gpu = self->device.is_gpu;
    if (library->braidUsesGpu)
        LIBRARY_CALL(library, braidUsesGpu, &gpu);
    if (gpu != self->device.is_gpu)
        bench_fail(CLI_FAULT, "the buffers would be in %s memory, which %s does not take here",
                   self->device.is_gpu ? "GPU" : "host", library->path);
}

/* NCCL reads some settings only when its first call connects the ranks. */
static void join_through(struct bench_rank *self, struct library *library, ncclUniqueId id) {
    ncclComm_t comm;
    bench_turn_to(self, library);
    library_settings_apply(library);
    LIBRARY_CALL(library, ncclCommInitRank, &comm, (int)self->options->ranks, id, (int)self->rank);
    library->comm = comm;
    /* A process that dies with a kernel running can take down all who share its MPS server. */
    if (self->device.is_gpu)
        bench_defer_signals();
    if (self->options->library_count > 1 || library->choice->settings.count)
        bench_exchange(self, library, NULL, 0, NULL);
    library_settings_undo(library);
}

static void join(struct bench_rank *self) {
    const struct bench_options *options = self->options;
    struct needs needs = find_needs(options);
    /* The last first: a bare name such as libnccl.so.2 would otherwise find the one loaded before.
     */
    for (uint32_t i = options->library_count; i-- > 0;)
        library_open(&options->libraries[i], &self->libraries[i]);
    device_open(options->first_local + self->rank - options->first_rank, &self->device);
    if (needs.graphs && !self->device.is_gpu)
        bench_fail(CLI_USAGE, "-G captures CUDA graphs, and this run has no GPU");
    refuse_excess(self, needs);
    set_environment(self);
    for (uint32_t i = 0; i < options->library_count; i++)
        check_device(self, &self->libraries[i]);

    bench_ids_share(self);
    device_make_stage(&self->device, needs.stage);
    self->exchange_buffer =
        device_allocate(&self->device, (options->ranks + 1) * sizeof(struct bench_sealed));
    for (uint32_t i = 0; i < options->library_count; i++)
        join_through(self, &self->libraries[i], self->shared->ids[i]);
    if (self->rank == 0)
        bench_ids_remove_file(options, self->shared);

    self->send = device_allocate(&self->device, needs.buffer);
    self->receive = device_allocate(&self->device, needs.buffer);
}

static void introduce(struct bench_rank *self, struct bench_report *report) {
    struct bench_member own = {.pid = getpid() & 0x3fffffff,
                               .describes_paths = self->libraries[0].braidCommDescribePaths,
                               .device = self->device.identity};
    (void)gethostname(own.host, sizeof own.host - 1);
    bench_exchange(self, &self->libraries[0], &own, sizeof own, report->members);
    report->paths = bench_paths_gather(self, report->members);
    if (self->rank == 0)
        bench_report_begin(report);
}

/* `bytes` holds the size before this one. Returns false after the last. */
static bool next_size(const struct bench_options *options, uint64_t index, uint64_t *bytes) {
    if (options->size_count && index == options->size_count)
        return false;
    if (options->size_count)
        *bytes = options->sizes[index];
    else if (index == 0)
        *bytes = options->least_bytes;
    else if (options->step_bytes)
        *bytes += options->step_bytes;
    else
        *bytes = MAX(*bytes * options->step_factor, 1);
    return *bytes <= options->most_bytes;
}

static void run_sizes(struct bench_rank *self, const struct pattern *pattern, struct bench_row row,
                      struct bench_report *report) {
    enum { SHARE_ALIGNMENT = 16 };
    const struct bench_options *options = self->options;
    uint32_t shares = operation_has_shares(row.operation) ? options->ranks : 1;
    for (uint64_t index = 0, bytes = 0; next_size(options, index, &bytes); index++) {
        /* Shares start on 16 bytes, as in nccl-tests, so that the figures can be compared. */
        uint64_t share = bytes / shares;
        if (shares > 1 && share > SHARE_ALIGNMENT)
            share -= share % SHARE_ALIGNMENT;
        row.call.count = share / pattern->type->size;
        row.bytes = row.call.count * pattern->type->size * shares;
        bench_measure(self, pattern, &row);
        if (self->rank == 0)
            bench_report_row(report, &row);
    }
}

static bool is_chosen(int choice, int value) {
    return choice == BENCH_ALL || choice == value;
}

static void run_roots(struct bench_rank *self, struct bench_row row, struct bench_report *report) {
    struct pattern pattern;
    bench_data_make(self->options, row.call.type, row.reduction, &pattern);
    if (!operation_has_root(row.operation))
        run_sizes(self, &pattern, row, report);
    else
        for (row.call.root = 0; row.call.root < row.call.ranks; row.call.root++)
            if (is_chosen(self->options->root, row.call.root))
                run_sizes(self, &pattern, row, report);
    pattern_free(&pattern);
}

static void run_operation(struct bench_rank *self, const struct operation *operation,
                          struct bench_report *report) {
    const struct bench_options *options = self->options;
    struct bench_row row = {.operation = operation,
                            .has_in_place = operation->has_in_place && !options->out_of_place_only,
                            .call = {.root = -1, .ranks = (int)options->ranks}};
    bool reduces = operation->source == SOURCE_ALL;
    self->doing = operation->name;
    if (self->rank == 0)
        bench_report_heading(report, operation);
    for (row.call.type = 0; row.call.type < ncclNumTypes; row.call.type++) {
        if (!is_chosen(options->type, (int)row.call.type))
            continue;
        row.reduction = REDUCTION_NONE;
        if (!reduces)
            run_roots(self, row, report);
        for (row.reduction = 0; reduces && row.reduction < REDUCTION_COUNT; row.reduction++)
            if (is_chosen(options->reduction, (int)row.reduction))
                run_roots(self, row, report);
    }
}

/* Libraries log to stdout, where they would spoil the JSON. */
static FILE *take_stdout(void) {
    FILE *file = fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3), "w");
    if (!file || dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
        bench_fail(CLI_FAULT, "cannot write the report: %m");
    return file;
}

static int run_section(struct bench_rank *self, FILE *file) {
    struct bench_report report = {.self = self, .options = self->options, .file = file};
    introduce(self, &report);
    for (uint32_t i = 0; i < self->options->operation_count; i++)
        run_operation(self, self->options->operations[i], &report);
    if (self->options->model.mode_count)
        step_run_all(self, &report);
    struct bench_paths paths = bench_paths_gather(self, report.members);
    if (!schema_equal(&bench_paths_schema, &paths, &report.paths))
        report.later_paths = paths;
    return self->rank == 0 ? bench_report_end(&report) : CLI_OK;
}

FILE *bench_rank_join(struct bench_rank *self) {
    FILE *file = self->options->json ? take_stdout() : stdout;
    self->doing = "all_gather"; /* by which the ranks first meet */
    join(self);
    return file;
}

int bench_rank_run(struct bench_rank *self) {
    FILE *file = bench_rank_join(self);
    int status = CLI_OK;
    LIST_EACH (section, self->options) {
        self->options = section;
        status |= run_section(self, file);
    }
    bench_rank_leave(self);
    return self->saw_wrong ? CLI_FAULT : status;
}

void bench_rank_leave(struct bench_rank *self) {
    /* A launcher ends every rank once one fails, so none may leave before the report is out. */
    bench_exchange(self, &self->libraries[0], NULL, 0, NULL);

    for (uint32_t i = 0; i < self->options->library_count; i++) {
        ncclComm_t comm = self->libraries[i].comm;
        self->libraries[i].comm = NULL;
        LIBRARY_CALL(&self->libraries[i], ncclCommDestroy, comm);
    }
    device_free(&self->device, self->send);
    device_free(&self->device, self->receive);
    device_free(&self->device, self->exchange_buffer);
}
