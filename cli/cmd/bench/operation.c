#include "cmd/bench/bench.h"

static void all_reduce(const struct library *library, const struct operation_call *call) {
    LIBRARY_CALL(library, ncclAllReduce, call->send, call->receive, call->count, call->type,
                 call->op, library->comm, call->stream);
}

static void all_gather(const struct library *library, const struct operation_call *call) {
    LIBRARY_CALL(library, ncclAllGather, call->send, call->receive, call->count, call->type,
                 library->comm, call->stream);
}

static void reduce_scatter(const struct library *library, const struct operation_call *call) {
    LIBRARY_CALL(library, ncclReduceScatter, call->send, call->receive, call->count, call->type,
                 call->op, library->comm, call->stream);
}

static void broadcast(const struct library *library, const struct operation_call *call) {
    LIBRARY_CALL(library, ncclBroadcast, call->send, call->receive, call->count, call->type,
                 call->root, library->comm, call->stream);
}

static void reduce(const struct library *library, const struct operation_call *call) {
    LIBRARY_CALL(library, ncclReduce, call->send, call->receive, call->count, call->type, call->op,
                 call->root, library->comm, call->stream);
}

static size_t share_offset(const struct operation_call *call, int share) {
    return (size_t)share * call->count * element_types[call->type].size;
}

static void send_share(const struct library *library, const struct operation_call *call, int share,
                       int peer) {
    LIBRARY_CALL(library, ncclSend, call->send + share_offset(call, share), call->count, call->type,
                 peer, library->comm, call->stream);
}

static void receive_share(const struct library *library, const struct operation_call *call,
                          int share, int peer) {
    LIBRARY_CALL(library, ncclRecv, call->receive + share_offset(call, share), call->count,
                 call->type, peer, library->comm, call->stream);
}

/* NCCL has had functions for the next three since 2.28. Before that, programs used such a group.
 * Every rank sends, or else only the root; and likewise for receiving. */
static void exchange_shares(const struct library *library, const struct operation_call *call,
                            bool all_send, bool all_receive) {
    bool is_root = call->rank == call->root;
    LIBRARY_CALL(library, ncclGroupStart, );
    for (int peer = 0; peer < call->ranks; peer++) {
        if ((all_send || is_root) && (all_receive || peer == call->root))
            send_share(library, call, all_receive ? peer : 0, peer);
        if ((all_receive || is_root) && (all_send || peer == call->root))
            receive_share(library, call, all_send ? peer : 0, peer);
    }
    LIBRARY_CALL(library, ncclGroupEnd, );
}

static void alltoall(const struct library *library, const struct operation_call *call) {
    if (library->ncclAlltoAll)
        LIBRARY_CALL(library, ncclAlltoAll, call->send, call->receive, call->count, call->type,
                     library->comm, call->stream);
    else
        exchange_shares(library, call, true, true);
}

static void gather(const struct library *library, const struct operation_call *call) {
    if (library->ncclGather)
        LIBRARY_CALL(library, ncclGather, call->send, call->receive, call->count, call->type,
                     call->root, library->comm, call->stream);
    else
        exchange_shares(library, call, true, false);
}

static void scatter(const struct library *library, const struct operation_call *call) {
    if (library->ncclScatter)
        LIBRARY_CALL(library, ncclScatter, call->send, call->receive, call->count, call->type,
                     call->root, library->comm, call->stream);
    else
        exchange_shares(library, call, false, true);
}

static void sendrecv(const struct library *library, const struct operation_call *call) {
    LIBRARY_CALL(library, ncclGroupStart, );
    send_share(library, call, 0, (call->rank + 1) % call->ranks);
    receive_share(library, call, 0, (call->rank + call->ranks - 1) % call->ranks);
    LIBRARY_CALL(library, ncclGroupEnd, );
}

const struct operation operations[OPERATION_COUNT] = {
    [OPERATION_ALL_REDUCE] = {"all_reduce", all_reduce, SOURCE_ALL, .has_in_place = true,
                              .passes = 2},
    [OPERATION_ALL_GATHER] = {"all_gather", all_gather, SOURCE_EACH, .has_in_place = true,
                              .passes = 1},
    [OPERATION_REDUCE_SCATTER] = {"reduce_scatter", reduce_scatter, SOURCE_ALL,
                                  .sends_shares = true, .has_in_place = true, .passes = 1},
    [OPERATION_BROADCAST] = {"broadcast", broadcast, SOURCE_ROOT, .has_in_place = true},
    [OPERATION_REDUCE] = {"reduce", reduce, SOURCE_ALL, .only_to_root = true, .has_in_place = true},
    {"alltoall", alltoall, SOURCE_EACH, .sends_shares = true, .passes = 1},
    {"gather", gather, SOURCE_EACH, .only_to_root = true, .has_in_place = true, .passes = 1},
    {"scatter", scatter, SOURCE_ROOT, .sends_shares = true, .has_in_place = true, .passes = 1},
    {"sendrecv", sendrecv, SOURCE_PREVIOUS, .has_in_place = false},
};
