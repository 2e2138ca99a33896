/* Braid's kernels beside others on a GPU: with few multiprocessors, and before an early starter. */
#include <stdlib.h>

#include "support/call.h"

/* Each rank has multiprocessors of its own. One of them holds a single block of most kernels. */
static void use_few(struct rank *self, unsigned count, cudaStream_t *streams, size_t stream_count) {
    device_green_streams(count, (unsigned)self->rank, streams, stream_count);
    self->stream = streams[0];
}

static void try_every_operation(struct rank *self) {
    static const size_t counts[] = {1000, 30000, 100000, 3 << 20};
    cudaStream_t stream;
    use_few(self, 2, &stream, 1);
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        for (enum call_operation operation = 0; operation < CALL_OPERATIONS; operation++)
            call_try(self, (struct call){operation, ncclFloat32, ncclSum, counts[i], .root = 1});
}

GPU_RANKS_TEST(every_operation_ends_on_two_multiprocessors, 3, OVER_BOTH) {
    try_every_operation(self);
}

GPU_RANKS_TEST(so_it_does_between_rings_in_device_memory, 2, OVER_SHM) {
    try_every_operation(self);
}

GPU_RANKS_TEST(a_large_group_replays_on_two_multiprocessors, 2, OVER_TCP) {
    struct call calls[4 * CALL_OPERATIONS];
    cudaStream_t stream;
    use_few(self, 2, &stream, 1);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = (struct call){(enum call_operation)(i / 4), ncclBfloat16, ncclSum,
                                 (size_t)88 << 5 * (i % 4), .root = 1};
        call_open(&calls[i], self);
    }
    device_capture(stream);
    NCCL(ncclGroupStart());
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        call_issue(&calls[i], stream);
    NCCL(ncclGroupEnd());
    struct device_graph graph = device_end_capture(stream);
    for (int replay = 0; replay < 3; replay++) {
        for (size_t i = 0; i < COUNT_OF(calls); i++)
            call_fill(&calls[i]);
        device_replay(graph, stream);
        for (size_t i = 0; i < COUNT_OF(calls); i++)
            call_check(&calls[i]);
    }
    device_forget(graph);
}

/* The sends come only after a call that finds every multiprocessor taken by the receives. */
GPU_RANKS_TEST(posted_receives_make_room_for_a_later_call, 2, OVER_TCP) {
    static const size_t counts[] = {32 << 10, 1 << 20, 3 << 20};
    enum { POSTED = COUNT_OF(counts) };
    cudaStream_t streams[POSTED + 1];
    struct rank others[POSTED];
    struct call messages[POSTED];
    struct call sum = {ALL_REDUCE, ncclFloat32, ncclSum, .count = 1 << 20};
    use_few(self, 8, streams, COUNT_OF(streams));
    call_try(self, sum);
    call_open(&sum, self);
    for (size_t i = 0; i < POSTED; i++) {
        others[i] = *self;
        others[i].stream = streams[i + 1];
        NCCL(ncclCommSplit(self->comm, 0, 0, &others[i].comm, NULL));
        messages[i] = (struct call){self->rank ? SEND : RECEIVE, ncclFloat32, ncclSum, counts[i],
                                    .root = !self->rank};
        call_try(&others[i], messages[i]);
        call_open(&messages[i], &others[i]);
        call_fill(&messages[i]);
        device_wait(others[i].stream);
    }
    call_fill(&sum);
    for (size_t i = 0; i < POSTED && self->rank == 0; i++)
        call_issue(&messages[i], others[i].stream);
    base_sleep(50 * MILLISECOND);
    call_issue(&sum, self->stream);
    call_check(&sum);
    for (size_t i = 0; i < POSTED && self->rank == 1; i++)
        call_issue(&messages[i], others[i].stream);
    for (size_t i = 0; i < POSTED; i++)
        call_check(&messages[i]);
    for (size_t i = 0; i < POSTED; i++)
        NCCL(ncclCommDestroy(others[i].comm));
}

GPU_RANKS_TEST(a_kernel_that_may_start_early_finds_the_output_written, 2, OVER_TCP) {
    enum { COUNT = 4096 };
    static float values[COUNT];
    float *buffer = device_allocate(sizeof values);
    float *seen = device_allocate(sizeof *seen);
    void *reader = device_early_reader();
    device_capture(self->stream);
    NCCL(ncclAllReduce(buffer, buffer, COUNT, ncclFloat32, ncclSum, self->comm, self->stream));
    device_read_early(reader, seen, &buffer[COUNT - 1], self->stream);
    struct device_graph graph = device_end_capture(self->stream);
    for (int replay = 1; replay <= 100; replay++) {
        float got;
        values[COUNT - 1] = (float)replay;
        device_put(buffer, values, sizeof values, self->stream);
        device_replay(graph, self->stream);
        device_get(&got, seen, sizeof got, self->stream);
        CHECK(got == (float)(2 * replay));
    }
    device_forget(graph);
}

static struct device_grid replay_sum(struct rank *self, size_t bytes) {
    struct call sum = {ALL_REDUCE, ncclBfloat16, ncclSum, .count = bytes / 2};
    call_try(self, sum);
    call_open(&sum, self);
    device_capture(self->stream);
    call_issue(&sum, self->stream);
    struct device_graph graph = device_end_capture(self->stream);
    struct device_grid grid = device_grid_of(graph);
    call_fill(&sum);
    device_replay(graph, self->stream);
    call_check(&sum);
    device_forget(graph);
    return grid;
}

GPU_RANKS_TEST(a_decode_steps_kernel_leaves_room_for_the_models, 2, OVER_TCP) {
    for (size_t bytes = 1 << 10; bytes <= 128 << 10; bytes *= 2) {
        struct device_grid grid = replay_sum(self, bytes);
        CHECK(grid.threads <= 256 && grid.registers <= 40);
    }
}

GPU_RANKS_TEST(max_ctas_limits_every_kernel_and_passes_to_a_split, 2, OVER_BOTH) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    struct rank limited = *self;
    struct rank child = *self;
    config.maxCTAs = 3;
    NCCL(ncclCommSplit(self->comm, 0, 0, &limited.comm, &config));
    NCCL(ncclCommSplit(limited.comm, 0, 0, &child.comm, NULL));
    for (size_t bytes = 64 << 10; bytes <= 16 << 20; bytes *= 16) {
        CHECK(replay_sum(self, bytes).blocks > 3);
        CHECK(replay_sum(&limited, bytes).blocks == 3);
        CHECK(replay_sum(&child, bytes).blocks == 3);
    }
    NCCL(ncclCommDestroy(child.comm));
    NCCL(ncclCommDestroy(limited.comm));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_ends_on_two_multiprocessors),
        cmocka_unit_test(so_it_does_between_rings_in_device_memory),
        cmocka_unit_test(a_large_group_replays_on_two_multiprocessors),
        cmocka_unit_test(posted_receives_make_room_for_a_later_call),
        cmocka_unit_test(a_kernel_that_may_start_early_finds_the_output_written),
        cmocka_unit_test(a_decode_steps_kernel_leaves_room_for_the_models),
        cmocka_unit_test(max_ctas_limits_every_kernel_and_passes_to_a_split),
    };
    /* Streams that share a hardware queue would wait for each other. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);
    return RUN_TESTS(tests, argc, argv);
}
