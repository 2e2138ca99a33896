/* The operations, and the table of algorithms. */
#include "plan/algorithms/algorithms.h"

/* The most ranks on which an algorithm may use bulk rings, of which each peer takes 8 MiB. */
enum {
    FEW = 4,              /* where others can do its job with fewer peers */
    SOME = 8,             /* where none can. Beyond that, the small rings hold enough together */
    ANY = PLAN_RANKS_MAX, /* where the peers are few however many the ranks are */
};

#define ROW(name, operation, path, emit, variant, bulk)                                            \
    { name, operation, plan_##path##_path, plan_##emit, variant, bulk }
#define LINE_ROWS(operation)                                                                       \
    ROW("line", operation, line, line, LINE_BOTH_WAYS, ANY),                                       \
        ROW("two-rings", operation, line, line, LINE_TWO_RINGS, ANY)
#define TREE_ROWS(operation, emit)                                                                 \
    ROW("slim-tree", operation, tree, emit, TREE_SLIM, ANY),                                       \
        ROW("binary-tree", operation, tree, emit, TREE_BINARY, ANY),                               \
        ROW("wide-tree", operation, tree, emit, TREE_WIDE, FEW)
#define BLOCK_ROWS(operation)                                                                      \
    ROW("whole-blocks", operation, blocks, blocks, BLOCKS_WHOLE, FEW),                             \
        ROW("blocks", operation, blocks, blocks, BLOCKS_SPREAD, FEW)

/* Of two that cost the same, the earlier is chosen. */
const struct plan_algorithm plan_algorithms[] = {
    ROW("exchange", PLAN_ALL_REDUCE, butterfly, butterfly, BUTTERFLY_ONE_SHOT, FEW),
    ROW("direct", PLAN_ALL_REDUCE, butterfly, butterfly, BUTTERFLY_TWO_SHOT, FEW),
    ROW("arcs", PLAN_ALL_REDUCE, arcs, arcs, 0, ANY),
    ROW("doubling", PLAN_ALL_REDUCE, butterfly, butterfly, BUTTERFLY_DOUBLING, FEW),
    ROW("butterfly", PLAN_ALL_REDUCE, butterfly, butterfly, BUTTERFLY_WIDE, FEW),
    ROW("halving", PLAN_ALL_REDUCE, butterfly, butterfly, BUTTERFLY_HALVING, FEW),
    ROW("nested", PLAN_ALL_REDUCE, nested, nested, 0, ANY),
    ROW("leaves", PLAN_ALL_REDUCE, leaves, leaves, 0, ANY),
    LINE_ROWS(PLAN_ALL_REDUCE),
    TREE_ROWS(PLAN_ALL_REDUCE, tree_all_reduce),
    BLOCK_ROWS(PLAN_ALL_REDUCE),

    ROW("direct", PLAN_ALL_GATHER, direct, direct_all_gather, 0, FEW),
    ROW("stride", PLAN_ALL_GATHER, stride, stride_all_gather, 0, FEW),
    ROW("nested", PLAN_ALL_GATHER, nested, nested, 0, ANY),
    LINE_ROWS(PLAN_ALL_GATHER),
    TREE_ROWS(PLAN_ALL_GATHER, tree_all_gather),

    ROW("direct", PLAN_REDUCE_SCATTER, direct, direct_reduce_scatter, 0, FEW),
    ROW("stride", PLAN_REDUCE_SCATTER, stride, stride_reduce_scatter, 0, FEW),
    ROW("nested", PLAN_REDUCE_SCATTER, nested, nested, 0, ANY),
    LINE_ROWS(PLAN_REDUCE_SCATTER),
    TREE_ROWS(PLAN_REDUCE_SCATTER, tree_reduce_scatter),
    ROW("blocks", PLAN_REDUCE_SCATTER, blocks, blocks, BLOCKS_SPREAD, FEW),

    ROW("direct", PLAN_BROADCAST, direct, direct_broadcast, 0, FEW),
    LINE_ROWS(PLAN_BROADCAST),
    TREE_ROWS(PLAN_BROADCAST, tree_broadcast),

    ROW("direct", PLAN_REDUCE, direct, direct_reduce, 0, FEW),
    LINE_ROWS(PLAN_REDUCE),
    TREE_ROWS(PLAN_REDUCE, tree_reduce),
    BLOCK_ROWS(PLAN_REDUCE),

    ROW("direct", PLAN_ALL_TO_ALL, transfer, all_to_all, 0, SOME),
    ROW("direct", PLAN_GATHER, transfer, gather, 0, SOME),
    ROW("direct", PLAN_SCATTER, transfer, scatter, 0, SOME),
    ROW("direct", PLAN_SEND, message, send, 0, ANY),
    ROW("direct", PLAN_RECEIVE, message, receive, 0, ANY),
};

const uint32_t plan_algorithm_count = COUNT_OF(plan_algorithms);

enum extent { NOTHING, ONE_SHARE, ALL_SHARES };

static const struct {
    const char *name;
    bool reduces;
    enum extent input[2], output[2]; /* off the root, then on it */
} operations[PLAN_OPERATIONS] = {
    [PLAN_ALL_REDUCE] = {"AllReduce", true, {ONE_SHARE, ONE_SHARE}, {ONE_SHARE, ONE_SHARE}},
    [PLAN_ALL_GATHER] = {"AllGather", false, {ONE_SHARE, ONE_SHARE}, {ALL_SHARES, ALL_SHARES}},
    [PLAN_REDUCE_SCATTER] = {"ReduceScatter",
                             true,
                             {ALL_SHARES, ALL_SHARES},
                             {ONE_SHARE, ONE_SHARE}},
    [PLAN_BROADCAST] = {"Broadcast", false, {NOTHING, ONE_SHARE}, {ONE_SHARE, ONE_SHARE}},
    [PLAN_REDUCE] = {"Reduce", true, {ONE_SHARE, ONE_SHARE}, {NOTHING, ONE_SHARE}},
    [PLAN_ALL_TO_ALL] = {"AlltoAll", false, {ALL_SHARES, ALL_SHARES}, {ALL_SHARES, ALL_SHARES}},
    [PLAN_GATHER] = {"Gather", false, {ONE_SHARE, ONE_SHARE}, {NOTHING, ALL_SHARES}},
    [PLAN_SCATTER] = {"Scatter", false, {NOTHING, ALL_SHARES}, {ONE_SHARE, ONE_SHARE}},
    [PLAN_SEND] = {"Send", false, {ONE_SHARE, ONE_SHARE}, {NOTHING, NOTHING}},
    [PLAN_RECEIVE] = {"Recv", false, {NOTHING, NOTHING}, {ONE_SHARE, ONE_SHARE}},
};

const char *plan_operation_name(enum plan_operation operation) {
    return operation < PLAN_OPERATIONS ? operations[operation].name : "?";
}

bool plan_operation_reduces(enum plan_operation operation) {
    return operations[operation].reduces;
}

bool plan_operation_has_root(enum plan_operation operation) {
    return operation >= PLAN_SEND ||
           operations[operation].input[0] != operations[operation].input[1] ||
           operations[operation].output[0] != operations[operation].output[1];
}

struct plan_buffers plan_call_buffers(const struct plan_call *call, uint32_t size, uint32_t rank) {
    enum extent input = operations[call->operation].input[rank == call->root];
    enum extent output = operations[call->operation].output[rank == call->root];
    const uint64_t bytes[] = {0, call->bytes, call->bytes * size};
    return (struct plan_buffers){
        .input = bytes[input],
        .output = bytes[output],
        .input_at = input == ONE_SHARE && output == ALL_SHARES ? rank * call->bytes : 0,
        .output_at = input == ALL_SHARES && output == ONE_SHARE ? rank * call->bytes : 0};
}
