/* One rank of a soak. It goes round a list of legs until the time is up. A leg is a burst of calls,
 * back to back and each with data of its own, that laps one kind of ring; all of its output is then
 * checked. No data is ever sent twice, so bytes left from an earlier lap are always wrong. */
#include "cmd/doctor/ranks.h"

#include <string.h>
#include <unistd.h>

#include "agent/sample.h"
#include "link/slot.h"
#include "telemetry/telemetry.h"

enum { POISON = 0xa5, CELL_ALIGNMENT = 256, ROUNDS_LEAST = 2, SIZES = 6 };

/* Sizes are multiples of 8 bytes. Some fill their slots, and some end within a cache line. */
static const struct burst {
    enum link_channel channel; /* one with the same kind of ring */
    uint32_t calls;
    size_t sizes[SIZES];
} bursts[] = {
    {LINK_MESSAGE_SMALL, 16 * SIZES, {8, 1000, 4096, 16384, 20008, 65536}},
    {LINK_MESSAGE_BULK, SIZES, {1 << 20, 300008, 2 << 20, 1 << 20, 700040, 2 << 20}},
};

struct leg {
    const struct burst *burst;
    bool reduces; /* all-reduces; or else a message to and from every peer */
    bool replays;
    struct device_graph graph;
};

struct soak {
    struct bench_rank *self;
    FILE *file;
    struct pattern pattern; /* for the all-reduces */
    uint64_t reductions;
    /* Of the messages to one peer. Every peer gets as much, and sends as much. */
    uint64_t words;
    uint64_t slots[COUNT_OF(bursts)];
    bool saw_wrong;
};

/* One call's part for one peer. It has the same place in the buffers for sending and receiving. */
struct cell {
    uint32_t call, peer;
    size_t offset, size;
    uint64_t first_word; /* of a message, in its stream */
};

/* Each word of a message names its sender, its receiver and its place in their stream, so a wrong
 * one tells where it came from. The multiplication makes all its bits change from word to word. */
#define SCRAMBLE 0x9e3779b97f4a7c15U
#define UNSCRAMBLE 0xf1de83e19937733dU
_Static_assert((uint64_t)(SCRAMBLE *UNSCRAMBLE) == 1, "the one undoes the other");

static uint64_t stream_start(uint32_t sender, uint32_t receiver) {
    return (uint64_t)sender << 56 | (uint64_t)receiver << 48;
}

static uint32_t peer_count(const struct soak *soak, const struct leg *leg) {
    return leg->reduces ? 1 : soak->self->options->ranks - 1;
}

/* Steps through a leg's cells, from one that is all zeros. At the end, `offset` is their size. */
static bool next_cell(const struct soak *soak, const struct leg *leg, struct cell *cell) {
    const struct bench_rank *self = soak->self;
    uint32_t ranks = self->options->ranks;
    uint32_t last_peer = (self->rank + peer_count(soak, leg)) % ranks;
    if (!cell->size) {
        *cell = (struct cell){.peer = self->rank, .first_word = soak->words};
    } else if (cell->peer == last_peer) {
        cell->call++;
        cell->peer = self->rank;
        cell->first_word += cell->size / sizeof(uint64_t);
    }
    cell->peer = (cell->peer + 1) % ranks;
    cell->offset += ROUND_UP(cell->size, CELL_ALIGNMENT);
    cell->size = leg->burst->sizes[cell->call % SIZES];
    return cell->call < leg->burst->calls;
}

#define EACH_CELL(one, soak, leg) for (struct cell one = {0}; next_cell(soak, leg, &one);)

static size_t leg_size(const struct soak *soak, const struct leg *leg) {
    struct cell cell = {0};
    while (next_cell(soak, leg, &cell)) {
    }
    return cell.offset;
}

static struct pattern_share share_of(const struct soak *soak, const struct cell *cell,
                                     uint32_t table) {
    return (struct pattern_share){table, 0, soak->reductions + cell->call,
                                  cell->size / soak->pattern.type->size};
}

static void fill(const struct soak *soak, const struct leg *leg) {
    struct bench_rank *self = soak->self;
    device_set(&self->device, self->receive, POISON, leg_size(soak, leg));
    uint8_t *bytes = device_edit(&self->device, self->send);
    EACH_CELL (cell, soak, leg) {
        uint64_t *words = (uint64_t *)(bytes + cell.offset);
        uint64_t first = stream_start(self->rank, cell.peer) + cell.first_word;
        if (leg->reduces)
            pattern_write(&soak->pattern, share_of(soak, &cell, self->rank), bytes + cell.offset);
        for (size_t i = 0; !leg->reduces && i < cell.size / sizeof *words; i++)
            words[i] = (first + i) * SCRAMBLE;
    }
    device_commit(&self->device, self->send, leg_size(soak, leg));
}

static void issue(const struct soak *soak, const struct leg *leg) {
    const struct bench_rank *self = soak->self;
    const struct library *library = self->libraries;
    uint32_t grouped = 0;
    EACH_CELL (cell, soak, leg) {
        const uint8_t *input = self->send + cell.offset;
        uint8_t *output = self->receive + cell.offset;
        if (leg->reduces) {
            LIBRARY_CALL(library, ncclAllReduce, input, output, share_of(soak, &cell, 0).count,
                         ncclBfloat16, ncclSum, library->comm, self->device.stream);
            continue;
        }
        if (grouped % peer_count(soak, leg) == 0)
            LIBRARY_CALL(library, ncclGroupStart, );
        LIBRARY_CALL(library, ncclSend, input, cell.size, ncclUint8, (int)cell.peer, library->comm,
                     self->device.stream);
        LIBRARY_CALL(library, ncclRecv, output, cell.size, ncclUint8, (int)cell.peer, library->comm,
                     self->device.stream);
        grouped++;
        if (grouped % peer_count(soak, leg) == 0)
            LIBRARY_CALL(library, ncclGroupEnd, );
    }
}

/* At once, since the job may not survive whatever did this. */
static void tell_wrong(struct soak *soak, const struct leg *leg, const struct cell *cell,
                       const char *what) {
    const char *text =
        cli_format("in %s of %zu bytes%s, %s", leg->reduces ? "an all-reduce" : "a message",
                   cell->size, leg->graph.instance ? " in a graph" : "", what);
    int64_t sender = cell->peer;
    doctor_rank_print(soak->file, &soak_line_schema,
                      &(struct soak_line){.wrong = text, .from = leg->reduces ? NULL : &sender});
    soak->saw_wrong = true;
}

static void verify_sum(struct soak *soak, const struct leg *leg, const struct cell *cell,
                       const uint8_t *bytes) {
    struct pattern_mismatch first;
    struct pattern_share sum = share_of(soak, cell, soak->self->options->ranks);
    uint64_t wrong = pattern_compare(&soak->pattern, sum, bytes, &first);
    if (wrong)
        tell_wrong(soak, leg, cell,
                   cli_format("%ju sums are wrong, from element %zu on", wrong, first.index));
}

static void verify_message(struct soak *soak, const struct leg *leg, const struct cell *cell,
                           const uint64_t *words) {
    uint64_t start = stream_start(cell->peer, soak->self->rank);
    uint64_t first = start + cell->first_word;
    size_t count = cell->size / sizeof *words;
    size_t wrong = 0;
    size_t at = 0;
    for (size_t i = 0; i < count; i++)
        wrong += words[i] != (first + i) * SCRAMBLE;
    if (!wrong)
        return;
    while (words[at] == (first + at) * SCRAMBLE)
        at++;
    uint64_t origin = words[at] * UNSCRAMBLE;
    const char *how = origin >= start && origin < first + at
                          ? cli_format("stale: they were sent %ju bytes earlier",
                                       (first + at - origin) * sizeof *words)
                          : cli_format("wrong: the first word is %#jx, and should be %#jx",
                                       words[at], (first + at) * SCRAMBLE);
    tell_wrong(soak, leg, cell,
               cli_format("%zu bytes from offset %zu on are %s", wrong * sizeof *words,
                          at * sizeof *words, how));
}

static void verify(struct soak *soak, const struct leg *leg) {
    struct bench_rank *self = soak->self;
    const uint8_t *bytes = device_read(&self->device, self->receive, leg_size(soak, leg));
    EACH_CELL (cell, soak, leg) {
        if (soak->saw_wrong)
            return;
        if (leg->reduces)
            verify_sum(soak, leg, &cell, bytes + cell.offset);
        else
            verify_message(soak, leg, &cell, (const uint64_t *)(bytes + cell.offset));
    }
}

static void count_leg(struct soak *soak, const struct leg *leg) {
    const struct burst *burst = leg->burst;
    soak->reductions += leg->reduces ? burst->calls : 0;
    for (uint32_t call = 0; !leg->reduces && call < burst->calls; call++) {
        size_t size = burst->sizes[call % SIZES];
        soak->words += size / sizeof(uint64_t);
        soak->slots[burst - bursts] += DIVIDE_UP(size, link_payload_max(burst->channel));
    }
}

/* A rank with no GPU makes the calls of a graph one by one, so it can soak beside one that has. */
static void run_leg(struct soak *soak, struct leg *leg) {
    struct bench_rank *self = soak->self;
    fill(soak, leg);
    if (leg->replays && self->device.is_gpu && !leg->graph.instance) {
        device_begin_capture(&self->device);
        issue(soak, leg);
        leg->graph = device_end_capture(&self->device);
    }
    if (leg->graph.instance)
        device_replay(&self->device, leg->graph);
    else
        issue(soak, leg);
    bench_wait(self, self->libraries);
    verify(soak, leg);
    count_leg(soak, leg);
}

static bool any_rank_says(struct bench_rank *self, bool own) {
    bool all[BENCH_RANKS_MAX];
    bench_exchange(self, self->libraries, &own, sizeof own, all);
    return memchr(all, true, self->options->ranks) != NULL;
}

/* The library goes round a path that breaks, so right data does not show that none did. */
static struct texts list_failed_devices(void) {
    struct texts names = {0};
    struct sample sample = {0};
    base_sleep(8 * TELEMETRY_PERIOD); /* The page shows a loss only once it has lasted six. */
    sample_processes(&sample);
    ARRAY_EACH (process, sample.processes)
        ARRAY_EACH (use, process->devices)
            if (process->pid == getpid() && use->for_data && use->failovers)
                *ARRAY_ADD(names) = use->device;
    return names;
}

static void print_totals(const struct soak *soak) {
    struct soak_line line = {.memory = soak->self->device.is_gpu ? "gpu" : "host",
                             .bytes = (int64_t)(soak->words * sizeof(uint64_t)),
                             .small_laps =
                                 (int64_t)(soak->slots[0] / link_slots(bursts[0].channel)),
                             .bulk_laps = (int64_t)(soak->slots[1] / link_slots(bursts[1].channel)),
                             .failed_devices = list_failed_devices()};
    doctor_rank_print(soak->file, &soak_line_schema, &line);
}

int doctor_soak_rank(struct bench_rank *self) {
    struct soak soak = {.self = self, .file = bench_rank_join(self)};
    /* Messages come first, since they show who sent what was wrong. */
    struct leg legs[8];
    for (size_t i = 0; i < COUNT_OF(legs); i++) {
        legs[i] = (struct leg){.burst = &bursts[i % 2], .replays = i / 2 % 2, .reduces = i / 4};
        if (self->options->ranks < 2 || leg_size(&soak, &legs[i]) > self->options->most_bytes)
            bench_fail(CLI_USAGE, "a soak needs a peer, and for each peer %d bytes of -e",
                       SOAK_BYTES_FOR_A_PEER);
    }
    pattern_make(ncclBfloat16, REDUCTION_SUM, self->options->ranks, &soak.pattern);

    int64_t end = base_now() + doctor_rank_duration;
    bool is_over = false;
    for (size_t done = 1; !is_over; done++) {
        run_leg(&soak, &legs[(done - 1) % COUNT_OF(legs)]);
        bool has_enough = done >= ROUNDS_LEAST * COUNT_OF(legs) && base_now() > end;
        is_over = any_rank_says(self, soak.saw_wrong || has_enough);
    }
    if (!soak.saw_wrong)
        print_totals(&soak);

    for (size_t i = 0; i < COUNT_OF(legs); i++)
        device_forget(legs[i].graph);
    pattern_free(&soak.pattern);
    bench_rank_leave(self);
    return soak.saw_wrong ? CLI_FAULT : CLI_OK;
}
