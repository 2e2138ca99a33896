/* Small programs, of one call and of groups, under every algorithm and over TCP. The link forwards
 * many of their slots. On a GPU the kernels run them. Elsewhere this file takes their steps, and
 * the links and their threads are still real. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/private.h"
#include "exec/cuda/small_kernel.h"
#include "exec/host/combine.h"
#include "exec/host/float_mode.h"
#include "exec/task.h"
#include "support/job.h"
#include "support/test.h"

enum { RANKS = 4, ROOT = 1, CALLS_MAX = 3, COUNT_MAX = RANKS * SMALL_FORWARDED_MAX / 2 };

static struct comm *comm;
static struct link_block *memory;
static uint16_t (*buffers)[2][COUNT_MAX]; /* for each call */
static struct small_program small;
static struct small_needs needs;
static uint32_t counters[RANKS * LINK_CHANNELS * 2]; /* as the program begins */

static void join(int rank) {
    char host[] = {(char)('a' + rank), '\0'};
    struct bootstrap_id id = {0};
    setenv("NCCL_HOSTID", host, true);
    setenv("BRAID_DEVICE", "cpu", false);
    setenv("BRAID_PACK", "off", true);
    CHECK(rank || bootstrap_id_create(&id) == OK);
    job_share(&id, sizeof id, 0);
    struct comm_target target = {&comm, {.blocking = true}};
    CHECK(comm_create(&target, &id, RANKS, (uint32_t)rank, EXEC_CURRENT_DEVICE) == OK);
    CHECK(link_pool_take(&comm->device->local_pool, CALLS_MAX * sizeof *buffers, &memory) == OK);
    buffers = (void *)memory->bytes;
}

static uint32_t *word_at(const struct small_end *end, uint32_t offset) {
    return (uint32_t *)(end->at + offset);
}

/* The words that an executor writes add up to the slots that it has used. */
static uint32_t slots_used(const struct small_end *end) {
    uint32_t used = 0;
    for (uint32_t place = 0; place < link_slots(LINK_COLLECTIVE_SMALL); place++)
        used += *word_at(end, end->counter % 2 ? link_ready_at(place) : link_freed_at(place));
    return used;
}

static void read_counters(void) {
    for (uint32_t i = 0; i < small.ring_count; i++)
        counters[small.ends[small.rings[i].end].counter] =
            slots_used(&small.ends[small.rings[i].end]);
}

static struct exec_end end_in(const struct small_share *share, uint32_t index) {
    const struct small_end *end = &small.ends[share->first_end + index];
    if (end->role == SMALL_BUFFER)
        return (struct exec_end){.data = end->at + (size_t)share->chunk * share->chunk_bytes};
    struct exec_end slot = exec_slot_of(end->at, LINK_COLLECTIVE_SMALL, end->role < SMALL_RECEIVES,
                                        end->counter / (2 * LINK_CHANNELS),
                                        counters[end->counter] + end->first + share->chunk);
    if (end->role == SMALL_AWAITS_LINK) {
        slot.awaited = word_at(end, link_forwarded_at(link_place(0, slot.sequence)));
        slot.released = NULL;
    }
    return slot;
}

static uint32_t in_chunk(const struct small_share *share, uint32_t bytes) {
    return MIN(bytes - MIN(bytes, (uint32_t)share->chunk * share->chunk_bytes), share->chunk_bytes);
}

static void hand_on(const struct small_share *share, uint32_t index) {
    const struct small_end *end = &small.ends[share->first_end + index];
    struct exec_end slot = end_in(share, index);
    if (!slot.released)
        return;
    struct link_header due =
        exec_header_for(&small.signatures[share->call], in_chunk(share, 16U * end->vecs), &slot);
    if (end->role == SMALL_RECEIVES) {
        CHECK(exec_header_check(&due, LINK_PLAIN, exec_header_at(&slot)) == EXEC_NO_FAULT);
        memset(slot.data, 0xff, due.length); /* The link must be done with it. */
    } else {
        due.encoding = end->role;
        due.source_rank = (uint16_t)end_in(share, end->source).peer;
        due.source_sequence = end_in(share, end->source).sequence;
        *exec_header_at(&slot) = due;
    }
    word_publish(slot.released, slot.released_value);
}

static bool is_ready(const struct small_share *share, const struct small_step *step) {
    for (uint32_t left = step->ends; left; left &= left - 1) {
        struct exec_end end = end_in(share, (uint32_t)__builtin_ctz(left));
        if (end.awaited && word_observe(end.awaited) != end.awaited_value)
            return false;
    }
    return true;
}

static void take_step(const struct small_share *share, const struct small_step *step) {
    static const struct exec_arithmetic sum = {.type = EXEC_BFLOAT16};
    struct host_work work = {.arithmetic = &sum,
                             .bytes = in_chunk(share, step->bytes),
                             .source_count = step->sources,
                             .destination_count = step->destinations};
    for (uint32_t i = 0; i < step->sources + step->destinations; i++)
        work.data[i] = end_in(share, step->first_end + i).data;
    uint64_t mode = float_mode_enter();
    host_combine(host_instructions(0), &work);
    float_mode_leave(mode);
    for (uint32_t left = step->ends; left; left &= left - 1)
        hand_on(share, (uint32_t)__builtin_ctz(left));
}

/* The last block goes first, so that later slots of a ring are often published before earlier. */
static void play_the_kernel(void) {
    read_counters();
    for (uint32_t working = (1U << needs.blocks) - 1; working; base_sleep(20 * MICROSECOND)) {
        link_wake();
        for (uint32_t block = needs.blocks; block-- > 0;) {
            struct small_share *share = &small.shares[block];
            while (working >> block & 1 && is_ready(share, &small.steps[share->first_step])) {
                take_step(share, &small.steps[share->first_step]);
                working ^= (uint32_t)small.steps[share->first_step++].is_last << block;
            }
        }
    }
    for (uint32_t i = 0; i < small.ring_count; i++) {
        const struct small_end *end = &small.ends[small.rings[i].end];
        CHECK(slots_used(end) == counters[end->counter] + small.rings[i].slots);
    }
}

/* Each call of a group is half as long as the one before. */
static struct plan_call nth(struct plan_call call, uint32_t index) {
    call.bytes >>= index;
    return call;
}

static uint16_t *input_of(struct plan_call call, uint32_t index) {
    uint64_t at = plan_call_buffers(&call, RANKS, comm->rank).input_at;
    return buffers[index][0] + (call.in_place ? at / 2 : 0);
}

static uint16_t *output_of(struct plan_call call, uint32_t index) {
    uint64_t at = plan_call_buffers(&call, RANKS, comm->rank).output_at;
    return call.in_place ? buffers[index][0] + at / 2 : buffers[index][1];
}

/* Makes `small`. Returns how many of its slots the link is to forward. */
static uint32_t bind_calls(const struct plan_algorithm *algorithm, struct plan_call first,
                           uint32_t count) {
    const uint64_t kind = EXEC_BFLOAT16 << EXEC_SIGNATURE_TYPE_AT | EXEC_SIGNATURE_MESSAGE;
    struct exec_request requests[CALLS_MAX];
    plan_schedule_clear(&comm->schedule);
    for (uint32_t i = 0; i < count; i++) {
        struct plan_call call = nth(first, i);
        uint32_t lanes = comm->schedule.lane_count;
        CHECK(plan_emit(algorithm, comm->topology, &call, comm->rank, &comm->schedule) == OK);
        requests[i] = (struct exec_request){.call = {.signature = {{call.bytes, kind}},
                                                     .input = (uint8_t *)input_of(call, i),
                                                     .output = (uint8_t *)output_of(call, i),
                                                     .arithmetic = {.type = EXEC_BFLOAT16}},
                                            .lane_count = comm->schedule.lane_count - lanes,
                                            .is_message = true,
                                            .stream = comm->exec->own_stream};
    }
    CHECK(exec_bind(comm->exec, requests, count, &comm->schedule) == OK);
    link_group_wake(comm->links);
    memset(&small, 0, sizeof small);
    if (!small_program_make(comm->exec->program, KERNEL_BLOCKS_MAX, &small, &needs))
        return needs.blocks = 0;
    uint32_t forwarded = 0;
    for (uint32_t block = 0; block < needs.blocks; block++)
        for (uint32_t i = 0; i < small.shares[block].end_count; i++)
            forwarded += small.ends[small.shares[block].first_end + i].role == SMALL_AWAITS_LINK;
    return forwarded;
}

/* These bits are denormals, which add as integers do unless something flushes them. A few are
 * a NaN with a payload, which any sum drops. */
static uint16_t value_of(uint32_t rank, uint64_t index, uint32_t seed) {
    if (index % 97 == rank)
        return 0xffc1;
    return (uint16_t)((index * (2 * rank + 3) + seed + index / 32) % 32);
}

static uint16_t result_of(const struct plan_call *call, uint64_t index, uint32_t seed) {
    uint64_t count = call->bytes / 2;
    if (call->operation == PLAN_BROADCAST)
        return value_of(ROOT, index, seed);
    if (call->operation == PLAN_ALL_GATHER)
        return value_of((uint32_t)(index / count), index % count, seed);
    uint16_t sum = 0;
    index += call->operation == PLAN_REDUCE_SCATTER ? comm->rank * count : 0;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        sum += value_of(rank, index, seed);
    return index % 97 < RANKS ? INT16_MAX : sum;
}

static bool is_small_on_all_ranks(void) {
    bool all = true;
    for (int rank = 0; rank < RANKS; rank++) {
        uint32_t blocks = needs.blocks;
        job_share(&blocks, sizeof blocks, rank);
        all &= blocks > 0;
    }
    return all;
}

static void check_result(const struct plan_algorithm *algorithm, struct plan_call call,
                         uint32_t index, uint32_t seed) {
    const uint16_t *output = output_of(call, index);
    for (uint64_t i = 0; i < plan_call_buffers(&call, RANKS, comm->rank).output / 2; i++)
        if (output[i] != result_of(&call, i, seed))
            JOB_FAIL("%s by %s, of %u bytes: element %u is wrong",
                     plan_operation_name(call.operation), algorithm->name, (uint32_t)call.bytes,
                     (uint32_t)i);
}

/* Of the small programs that have run. */
static struct { uint32_t forwarding, groups; } tally;

static void try_calls(const struct plan_algorithm *algorithm, struct plan_call first,
                      uint32_t count) {
    static uint32_t seed;
    seed += CALLS_MAX;
    for (uint32_t index = 0; index < count; index++) {
        struct plan_call call = nth(first, index);
        for (uint64_t i = 0; i < plan_call_buffers(&call, RANKS, comm->rank).input / 2; i++)
            input_of(call, index)[i] = value_of(comm->rank, i, seed + index);
    }
    uint32_t forwarded = bind_calls(algorithm, first, count);
    if (comm->device->is_asynchronous)
        CHECK(exec_run(comm->exec) == OK && comm_await(comm) == OK);
    else if (is_small_on_all_ranks())
        play_the_kernel();
    else
        return;
    for (uint32_t index = 0; index < count; index++)
        check_result(algorithm, nth(first, index), index, seed + index);
    tally.forwarding += forwarded > 0;
    tally.groups += needs.blocks && count > 1;
}

static void try_every_algorithm(int rank, void *context) {
    static const uint64_t sizes[] = {512, 2560, SMALL_FORWARDED_MAX};
    (void)context;
#if defined(__x86_64__)
    float_mode_set(FLOAT_MODE_DEFAULT | 0x8040); /* The library's threads inherit flush-to-zero. */
#else
    float_mode_set(1 << 24);
#endif
    join(rank);
    for (uint32_t i = 0; i < 18 * plan_algorithm_count; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i / 18];
        struct plan_call call = {algorithm->operation, 0, sizes[i % 3], i % 2};
        call.root = plan_operation_has_root(call.operation) ? ROOT : 0;
        if (call.operation <= PLAN_REDUCE && !isinf(plan_predict(algorithm, comm->topology, &call)))
            try_calls(algorithm, call, 1 + i / 6 % CALLS_MAX);
    }
    CHECK(tally.forwarding > 20 && tally.groups > 50);
    link_pool_give(memory);
    CHECK(comm_destroy(comm) == OK);
}

static void every_algorithm_gives_exact_results_with_slots_forwarded(void **state) {
    (void)state;
    job_run(RANKS, try_every_algorithm, NULL);
}

/* Under `arcs`, a rank adds its neighbour's first slot to its input. Rank 0's is twice as long. */
static void disagree(int rank, void *context) {
    const struct plan_algorithm *arcs = &plan_algorithms[2];
    (void)context;
    setenv("BRAID_DEVICE", "cpu", true);
    join(rank);
    CHECK(strcmp(arcs->name, "arcs") == 0);
    struct plan_call call = {PLAN_ALL_REDUCE, 0, rank ? 128 : 256, false};
    CHECK(bind_calls(arcs, call, 1) == 1);
    read_counters();
    for (uint32_t s = 0; s < 2; s++) {
        for (; !is_ready(small.shares, &small.steps[s]); base_sleep(MILLISECOND))
            link_wake();
        if (s == 0)
            take_step(small.shares, &small.steps[s]);
    }
    struct exec_end outgoing = end_in(small.shares, small.steps[1].first_end - 1U);
    bool matches = rank && end_in(small.shares, small.steps[1].first_end).peer;
    CHECK(exec_header_at(&outgoing)->encoding == (matches ? LINK_PLAIN : LINK_TO_ADD));
    job_barrier();
    link_pool_give(memory);
    comm_abort(comm);
}

static void a_slot_of_another_call_is_left_for_the_kernel_to_fail_on(void **state) {
    (void)state;
    job_run(RANKS, disagree, NULL);
}

/* Rank 0 ends without its slot, which rank 1's link is waiting to add. */
static void lose_the_source(int rank, void *context) {
    (void)context;
    setenv("BRAID_DEVICE", "cpu", true);
    join(rank);
    CHECK(bind_calls(&plan_algorithms[2], (struct plan_call){PLAN_ALL_REDUCE, 0, 128, false}, 1));
    read_counters();
    if (rank)
        take_step(small.shares, small.steps);
    link_wake();
    /* The last steps of ranks 1 and 2 each await what the other's link forwards. */
    for (; rank == 1 && !is_ready(small.shares, &small.steps[2]); base_sleep(MILLISECOND))
        link_wake();
    job_barrier();
    if (!rank)
        _exit(0);
    while (comm_async_error(comm) == OK)
        base_sleep(MILLISECOND);
    CHECK(rank != 2 || !is_ready(small.shares, &small.steps[2]));
    link_pool_give(memory);
    comm_abort(comm);
}

static void a_slot_whose_source_has_died_is_never_sent(void **state) {
    (void)state;
    job_run(RANKS, lose_the_source, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_algorithm_gives_exact_results_with_slots_forwarded),
        cmocka_unit_test(a_slot_of_another_call_is_left_for_the_kernel_to_fail_on),
        cmocka_unit_test(a_slot_whose_source_has_died_is_never_sent),
    };
    return RUN_TESTS(tests, argc, argv);
}
