/* Times real all-reduces, plain and packed, to learn whether packing pays on this machine and with
 * how few blocks. Whatever binds is in those times: the path, the executor, or memory.
 *
 * After each round the ranks share their times, and all go by the slowest rank's. So all take the
 * same steps, and come to the same verdict. */
#include "comm/private.h"
#include "exec/host/narrow.h"

/* Once the timed calls have taken this long, larger sizes get the verdict of the last. */
#define BUDGET (60 * MILLISECOND)
/* Where a probe takes this long, the trial would hold init up for a second or more. */
#define SLOW_PROBE (4 * MILLISECOND)
#define PROBING (30 * MILLISECOND)

enum {
    SAMPLE_BYTES = LINK_BULK_PAYLOAD,
    PROBE_BYTES = LINK_SMALL_PAYLOAD,
    ROUNDS = 3,
    GAIN_PERCENT_MIN = 110, /* of the plain speed */
    SLACK_PERCENT = 105,    /* of the best time, within which fewer blocks win */
    SPARE_PERCENT = 125,    /* of the best speed, which blocks can pack if they do not bind */
};

static const uint8_t choices[COMM_PACK_CHOICES] = {0, 2, 4, 8, 16};

struct trial {
    struct comm *comm;
    uint8_t *data, *sums; /* like a user's buffers */
    uint64_t filled;
    int64_t *shared; /* a time for each choice, where the host and the executor both reach */
    int64_t spent;
};

/* A bell curve in bf16, which shrinks as much as a model's activations do. */
static void draw_sample(uint16_t *elements) {
    uint64_t state = 0;
    for (uint32_t i = 0; i < SAMPLE_BYTES / sizeof *elements; i++) {
        int32_t sum = 0;
        state = state * 6364136223846793005U + 1442695040888963407U;
        for (uint32_t shift = 16; shift < 64; shift += 12)
            sum += (int32_t)(state >> shift & 0xfff) - 0x800;
        elements[i] = (uint16_t)bfloat16_encode((float)sum);
    }
}

/* It spins, since comm_await's naps are longer than the differences that matter here. */
static result run(struct comm *comm, const struct comm_call *calls, uint32_t count) {
    struct base_spinner spinner = {0};
    int64_t start = base_now();
    TRY(comm_launch(calls, count));
    for (bool idle = false; !idle;) {
        int64_t now = base_now();
        if (now - start > BUDGET)
            TRY(comm_await(comm));
        TRY(exec_is_idle(comm->exec, &idle));
        TRY(comm->error);
        if (comm->exec->is_overdue)
            return FAIL(ERR_SYSTEM,
                        "rank %u: the trial of packing did not end within BRAID_TIMEOUT; "
                        "BRAID_PACK=off leaves it out",
                        comm->rank);
        if (!idle)
            base_spin(&spinner, now, now - start);
    }
    return OK;
}

static struct comm_call call_on(struct comm *comm, const void *input, void *output, uint64_t bytes,
                                enum exec_type type) {
    return (struct comm_call){.comm = comm,
                              .count = bytes / exec_type_size(type),
                              .input = input,
                              .output = output,
                              .arithmetic = {.type = (uint8_t)type},
                              .stream = comm->exec->own_stream,
                              .is_unlogged = true};
}

/* Appends to the data. */
static result fill_from(struct trial *trial, const uint8_t *from, uint64_t bytes) {
    struct comm_call calls[2];
    for (uint32_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = call_on(trial->comm, from, trial->data + trial->filled, bytes, EXEC_UINT8);
        calls[i].operation = i ? PLAN_RECEIVE : PLAN_SEND;
        calls[i].root = trial->comm->rank;
    }
    trial->filled += bytes;
    return run(trial->comm, calls, COUNT_OF(calls));
}

static result time_call(struct trial *trial, uint64_t bytes, uint32_t choice) {
    struct comm_call call = call_on(trial->comm, trial->data, trial->sums, bytes, EXEC_BFLOAT16);
    call.operation = PLAN_ALL_REDUCE;
    memset(trial->comm->exec->packing.blocks, choices[choice], EXEC_PACK_SIZES);
    int64_t start = base_now();
    TRY(run(trial->comm, &call, 1));
    trial->shared[choice] = base_now() - start;
    return OK;
}

/* The ranks leave this together, so it also starts the next round fairly. */
static result share_times(struct trial *trial) {
    struct comm_call call = call_on(trial->comm, trial->shared, trial->shared,
                                    COUNT_OF(choices) * sizeof *trial->shared, EXEC_INT64);
    call.operation = PLAN_ALL_REDUCE;
    call.reduction = (enum comm_operator)EXEC_MAX;
    call.arithmetic.reduce_op = EXEC_MAX;
    return run(trial->comm, &call, 1);
}

/* Any rank's answer of no is that of all. */
static result agree(struct trial *trial, bool *yes) {
    trial->shared[0] = !*yes;
    TRY(share_times(trial));
    *yes = !trial->shared[0];
    return OK;
}

/* Among many ranks, a sum is cut into pieces that are too small to pack. So `bytes` is doubled
 * until some rank packs. That call also makes the rings and the scratch that the size needs. */
static result grow_until_packed(struct trial *trial, uint64_t *bytes, bool *is_plain) {
    for (;; *bytes *= 2) {
        while (trial->filled < *bytes)
            TRY(fill_from(trial, trial->data, trial->filled));
        TRY(time_call(trial, *bytes, 1));
        *is_plain = !trial->comm->exec->program->packing_blocks;
        TRY(agree(trial, is_plain));
        if (!*is_plain || *bytes == exec_pack_size(EXEC_PACK_SIZES - 1))
            return OK;
    }
}

/* The least time of each choice. */
static result measure(struct trial *trial, uint64_t bytes, int64_t *times) {
    for (uint32_t round = 0; round < ROUNDS && (round < 2 || trial->spent < BUDGET); round++) {
        for (uint32_t i = 0; i < COUNT_OF(choices); i++)
            TRY(time_call(trial, bytes, i));
        TRY(share_times(trial));
        for (uint32_t i = 0; i < COUNT_OF(choices); i++) {
            times[i] = round ? MIN(times[i], trial->shared[i]) : trial->shared[i];
            trial->spent += trial->shared[i];
        }
    }
    return OK;
}

/* In a long call, blocks pack in proportion to their number. So the time of the fewest shows how
 * many would outrun the best time, and what more seem to gain is a busy machine's noise. */
static bool has_speed_to_spare(const int64_t *times, uint32_t choice, int64_t best) {
    return SPARE_PERCENT * choices[1] * times[1] <= 100 * choices[choice] * best;
}

uint8_t comm_pack_choose(const int64_t times[COMM_PACK_CHOICES], bool is_long) {
    int64_t best = INT64_MAX;
    /* Two blocks may keep up with a short sum, and yet slow a send or an all-to-all by a fifth. */
    uint32_t first = is_long ? 1 : 2;
    for (uint32_t i = first; i < COUNT_OF(choices); i++)
        best = MIN(best, times[i]);
    for (uint32_t i = first; i < COUNT_OF(choices); i++) {
        bool keeps_up = 100 * times[i] <= SLACK_PERCENT * best ||
                        (is_long && has_speed_to_spare(times, i, best));
        if (keeps_up && 100 * times[0] >= GAIN_PERCENT_MIN * times[i])
            return choices[i];
    }
    return 0;
}

static void report(const struct comm *comm, uint64_t bytes, const int64_t *times, uint8_t chosen) {
    char text[BASE_TEXT_MAX] = "";
    for (uint32_t i = 1; i < COUNT_OF(choices); i++)
        base_append(text, sizeof text, ", %.0f us with %u blocks", (double)times[i] / MICROSECOND,
                    choices[i]);
    if (chosen)
        base_append(text, sizeof text, "; it packs with %u", chosen);
    base_info("rank %u tried packing %u KiB: %.0f us plain%s%s", comm->rank,
              (uint32_t)(bytes >> 10), (double)times[0] / MICROSECOND, text,
              chosen ? "" : "; it stays plain");
}

/* The first probe may have rings to make, and a busy machine stalls some of the others. */
bool comm_pack_probes_again(const int64_t *times, uint32_t count) {
    int64_t spent = 0;
    for (uint32_t i = 1; i < count; i++)
        spent += times[i];
    return times[count - 1] > SLOW_PROBE && spent < PROBING;
}

static result probe(struct trial *trial, bool *is_slow) {
    int64_t times[PROBING / SLOW_PROBE + 2];
    uint32_t count = 0;
    do {
        TRY(time_call(trial, PROBE_BYTES, 0));
        TRY(share_times(trial));
        times[count++] = trial->shared[0];
    } while (comm_pack_probes_again(times, count));
    *is_slow = times[count - 1] > SLOW_PROBE;
    return OK;
}

static result try_sizes(struct trial *trial, uint8_t blocks[EXEC_PACK_SIZES]) {
    bool is_slow;
    uint64_t bytes = 0;
    draw_sample((uint16_t *)trial->comm->trial_block->bytes);
    TRY(fill_from(trial, trial->comm->trial_block->bytes, SAMPLE_BYTES));
    TRY(probe(trial, &is_slow));
    for (uint32_t i = 0; i < EXEC_PACK_SIZES && !is_slow; i++) {
        int64_t times[COUNT_OF(choices)];
        if (trial->spent >= BUDGET || bytes >= exec_pack_size(i)) {
            blocks[i] = blocks[i - 1];
            continue;
        }
        bytes = exec_pack_size(i);
        bool is_plain;
        TRY(grow_until_packed(trial, &bytes, &is_plain));
        if (is_plain)
            continue;
        TRY(measure(trial, bytes, times));
        blocks[i] = comm_pack_choose(times, i == EXEC_PACK_SIZES - 1);
        report(trial->comm, bytes, times, blocks[i]);
    }
    return OK;
}

result comm_pack_trial(struct comm *comm, uint8_t blocks[EXEC_PACK_SIZES]) {
    uint64_t largest = exec_pack_size(EXEC_PACK_SIZES - 1);
    TRY(link_pool_take(&comm->device->local_pool, SAMPLE_BYTES, &comm->trial_block));
    struct trial trial = {.comm = comm, .shared = (int64_t *)comm->trial_block->bytes};
    bool has_memory =
        link_pool_take(comm->device->buffer_pool, 2 * largest, &comm->trial_buffers) == OK;
    if (!has_memory)
        base_warn("rank %u has no memory for the trial of packing, and goes on without packing",
                  comm->rank);
    TRY(agree(&trial, &has_memory));
    memset(blocks, 0, EXEC_PACK_SIZES);
    if (has_memory) {
        trial.data = comm->trial_buffers->bytes;
        trial.sums = trial.data + largest;
        TRY(try_sizes(&trial, blocks));
    }
    /* After a failure they are kept, since a kernel may still be writing them. */
    link_pool_give(comm->trial_block);
    link_pool_give(comm->trial_buffers);
    comm->trial_block = comm->trial_buffers = NULL;
    return OK;
}
