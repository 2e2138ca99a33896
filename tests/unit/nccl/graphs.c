/* Calls captured in CUDA graphs. */
#include "support/call.h"

static struct device_graph capture(struct call *calls, size_t count, const struct rank *self,
                                   bool grouped) {
    for (size_t i = 0; i < count; i++)
        call_open(&calls[i], self);
    device_capture(self->stream);
    if (grouped)
        NCCL(ncclGroupStart());
    for (size_t i = 0; i < count; i++)
        call_issue(&calls[i], self->stream);
    if (grouped)
        NCCL(ncclGroupEnd());
    return device_end_capture(self->stream);
}

static void replay_and_check(struct device_graph graph, struct call *calls, size_t count) {
    for (size_t i = 0; i < count; i++)
        call_fill(&calls[i]);
    device_replay(graph, calls->self->stream);
    for (size_t i = 0; i < count; i++)
        call_check(&calls[i]);
}

static void replay_everything(struct rank *self, bool grouped) {
    struct call calls[4 * CALL_OPERATIONS];
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        calls[i] = (struct call){(enum call_operation)(i / 4), ncclBfloat16, ncclSum,
                                 (size_t)11 << 5 * (i % 4), .root = 1};
    struct device_graph graph = capture(calls, COUNT_OF(calls), self, grouped);
    for (int replay = 0; replay < 20; replay++)
        replay_and_check(graph, calls, COUNT_OF(calls));
    device_forget(graph);
}

/* The bulk rings are first used, and so made, during the capture. */
GPU_RANKS_TEST(every_operation_replays_on_changing_data, 3, OVER_BOTH) {
    replay_everything(self, false);
}

GPU_RANKS_TEST(a_large_group_replays_on_changing_data, 3, OVER_BOTH) {
    replay_everything(self, true);
}

GPU_RANKS_TEST(graphs_and_eager_calls_mix_on_any_streams, 2, OVER_TCP) {
    enum { GRAPHS = 3 };
    struct call calls[GRAPHS + 1];
    struct device_graph graphs[GRAPHS];
    cudaStream_t streams[GRAPHS];
    for (size_t i = 0; i <= GRAPHS; i++)
        calls[i] = (struct call){ALL_REDUCE, ncclInt32, .count = (size_t)100 << 4 * (GRAPHS - i)};
    for (size_t i = 0; i < GRAPHS; i++) {
        graphs[i] = capture(&calls[i], 1, self, false);
        streams[i] = device_stream();
    }
    call_open(&calls[GRAPHS], self);
    for (size_t round = 0; round < 30; round++) {
        for (size_t i = 0; i <= GRAPHS; i++)
            call_fill(&calls[i]);
        device_wait(self->stream);
        for (size_t i = 0; i < GRAPHS; i++)
            device_replay(graphs[(i + round) % GRAPHS], streams[i]);
        call_issue(&calls[GRAPHS], self->stream);
        for (size_t i = 0; i <= GRAPHS; i++)
            call_check(&calls[i]);
    }
}

GPU_RANKS_TEST(a_graph_that_is_never_replayed_changes_nothing, 2, OVER_SHM) {
    struct call call = {ALL_REDUCE, ncclInt32, .count = 100};
    device_forget(capture(&call, 1, self, false));
    call_try(self, call);
}

/* The kernel traps, which under MPS could disturb other processes: so there is only the one. */
GPU_RANKS_TEST(destroy_returns_while_a_graph_lives_and_a_replay_then_fails, 1, OVER_SHM) {
    struct call call = {ALL_REDUCE, ncclInt32, .count = 100};
    struct device_graph graph = capture(&call, 1, self, false);
    replay_and_check(graph, &call, 1);
    NCCL(ncclCommDestroy(self->comm));
    self->comm = NULL;
    device_replay(graph, self->stream);
    while (device_query(self->stream) == DEVICE_BUSY)
        base_sleep(MILLISECOND);
    CHECK(device_query(self->stream) != 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_replays_on_changing_data),
        cmocka_unit_test(a_large_group_replays_on_changing_data),
        cmocka_unit_test(graphs_and_eager_calls_mix_on_any_streams),
        cmocka_unit_test(a_graph_that_is_never_replayed_changes_nothing),
        cmocka_unit_test(destroy_returns_while_a_graph_lives_and_a_replay_then_fails),
    };
    return RUN_TESTS(tests, argc, argv);
}
