/* A checked exchange from executor to executor, over every path to a peer that is new to this
 * process. A GPU and a NIC that do not see each other's writes are found here, and not in a model's
 * output.
 *
 * A NIC writes behind the back of every cache, and a stale line shows only when a slot is used
 * again. So over RDMA the exchange is deep: one program goes several times round both rings that
 * collectives use, with other bytes on each lap. */
#include "comm/private.h"

#include <stdlib.h>

enum {
    /* The planner cuts each of these into eight slots, which take the paths in turn. */
    SLOTS_EACH = 8,
    SMALL_BYTES = SLOTS_EACH * LINK_SMALL_PAYLOAD,
    BULK_BYTES = 2 * SMALL_BYTES,

    LAPS = 3,
    SMALL_MESSAGES = LAPS * (1 << LINK_SMALL_SLOTS_LOG2) / SLOTS_EACH,
    BULK_MESSAGES = LAPS * (1 << LINK_BULK_SLOTS_LOG2) / SLOTS_EACH,
    DEEP_BYTES = SMALL_MESSAGES * SMALL_BYTES + BULK_MESSAGES * BULK_BYTES,

    /* Among more ranks, bulk rings to every peer would be mostly wasted. */
    ALL_DEEP_RANKS_MAX = 8,
};

_Static_assert(DEEP_BYTES <= LINK_SLOTS_MAX * LINK_BULK_PAYLOAD, "they fit in a bulk ring's block");

static uint32_t pattern(uint32_t rank, uint32_t word) {
    return (rank * (uint32_t)(DEEP_BYTES / sizeof word) + word + 1) * 2654435761U;
}

struct selftest {
    struct comm_call *calls;    /* a send and a receive for each message */
    struct link_block **blocks; /* by rank */
    uint32_t count, capacity;
};

/* What goes each way between this rank and the peer. Both get the same answer. */
static uint32_t bytes_with(const struct comm *comm, uint32_t peer) {
    if (!link_group_is_untried(comm->links, peer))
        return 0;
    struct link_reach reach = link_group_reach(comm->links, comm->rank, peer);
    uint32_t distance = (peer + comm->size - comm->rank) % comm->size;
    bool is_neighbour =
        comm->size <= ALL_DEEP_RANKS_MAX || distance == 1 || distance == comm->size - 1;
    return reach.tier == LINK_RDMA && reach.hops == 1 && is_neighbour ? DEEP_BYTES : SMALL_BYTES;
}

/* A pool never gives memory back. So a large block is one that can serve as a ring afterwards. */
static result take_block(const struct comm *comm, uint32_t bytes, struct link_block **block) {
    if (bytes == SMALL_BYTES)
        return link_pool_take(&comm->device->local_pool, bytes, block);
    return link_pool_take(&comm->device->memory.rings, link_ring_bytes(LINK_COLLECTIVE_BULK),
                          block);
}

static result add_peer(struct comm *comm, struct selftest *selftest, uint32_t peer,
                       uint32_t bytes) {
    TRY(take_block(comm, bytes, &selftest->blocks[peer]));
    uint8_t *received = memset(selftest->blocks[peer]->bytes, 0, bytes);
    for (uint32_t at = 0, length; at < bytes; at += length) {
        length = at < SMALL_MESSAGES * SMALL_BYTES ? SMALL_BYTES : BULK_BYTES;
        struct comm_call call = {.comm = comm,
                                 .operation = PLAN_SEND,
                                 .root = peer,
                                 .count = length / sizeof(uint32_t),
                                 .input = selftest->blocks[comm->rank]->bytes + at,
                                 .output = received + at,
                                 .arithmetic = {.type = EXEC_UINT32},
                                 .stream = comm->exec->own_stream,
                                 .on_collective_rings = true};
        if (!RESERVE(selftest->calls, selftest->capacity, selftest->count + 2))
            return FAIL_MEMORY();
        selftest->calls[selftest->count++] = call;
        call.operation = PLAN_RECEIVE;
        selftest->calls[selftest->count++] = call;
    }
    return OK;
}

static result prepare(struct comm *comm, struct selftest *selftest) {
    uint32_t most = 0;
    for (uint32_t peer = 0; peer < comm->size; peer++)
        most = MAX(most, bytes_with(comm, peer));
    if (!most)
        return OK;
    TRY(take_block(comm, most, &selftest->blocks[comm->rank]));
    uint32_t *sent = (uint32_t *)selftest->blocks[comm->rank]->bytes;
    for (uint32_t word = 0; word < most / sizeof word; word++)
        sent[word] = pattern(comm->rank, word);
    for (uint32_t peer = 0; peer < comm->size; peer++)
        if (bytes_with(comm, peer))
            TRY(add_peer(comm, selftest, peer, bytes_with(comm, peer)));
    return OK;
}

/* How many bytes of the peer's, from the start, have arrived as they were sent. */
static uint32_t bytes_right(const struct selftest *selftest, uint32_t peer, uint32_t bytes) {
    const uint32_t *received = (const uint32_t *)selftest->blocks[peer]->bytes;
    uint32_t word = 0;
    while (word < bytes / sizeof word && received[word] == pattern(peer, word))
        word++;
    return word * (uint32_t)sizeof word;
}

/* Whether the word there is the one that its slot held a lap earlier. */
static bool is_stale(const struct selftest *selftest, uint32_t peer, uint32_t at) {
    uint32_t small_bytes = SMALL_MESSAGES * SMALL_BYTES;
    uint32_t start = at < small_bytes ? 0 : small_bytes;
    uint32_t lap = (at < small_bytes ? small_bytes : DEEP_BYTES - small_bytes) / LAPS;
    const uint32_t *received = (const uint32_t *)selftest->blocks[peer]->bytes;
    return at - start >= lap &&
           received[at / sizeof(uint32_t)] == pattern(peer, (at - lap) / sizeof(uint32_t));
}

static result verify(struct comm *comm, const struct selftest *selftest, bool finished) {
    char name[BASE_MESSAGE_MAX / 2];
    for (uint32_t peer = 0; peer < comm->size; peer++) {
        uint32_t bytes = bytes_with(comm, peer);
        uint32_t right = bytes ? bytes_right(selftest, peer, bytes) : 0;
        if (right == bytes)
            continue;
        link_group_explain(comm->links, peer, name, sizeof name);
        return FAIL(ERR_SYSTEM, "rank %u: the test message from %s %s; %s NCCL_NET=Socket",
                    comm->rank, name,
                    finished ? "arrived with wrong bytes" : "did not arrive within BRAID_TIMEOUT",
                    is_stale(selftest, peer, right)
                        ? "they are stale, from the slot's previous use: report this with the file "
                          "that `braid doctor --deep` writes, and meanwhile try"
                        : "check that the MTUs match along the path, or try");
    }
    return finished
               ? OK
               : FAIL(ERR_SYSTEM, "rank %u could not send its test messages within BRAID_TIMEOUT",
                      comm->rank);
}

static result run(struct comm *comm, struct selftest *selftest) {
    TRY(prepare(comm, selftest));
    if (!selftest->count)
        return OK;
    TRY(comm_launch(selftest->calls, selftest->count));
    TRY(comm_await(comm));
    return verify(comm, selftest, !comm->exec->is_overdue);
}

result comm_selftest(struct comm *comm) {
    struct selftest selftest = {.blocks = calloc(comm->size, sizeof(struct link_block *))};
    result outcome = selftest.blocks ? run(comm, &selftest) : FAIL_MEMORY();
    free(selftest.calls);
    comm->selftest_blocks = selftest.blocks;
    /* After a failure, a kernel may still be writing them. */
    if (outcome == OK) {
        comm_selftest_free(comm);
        link_group_trust(comm->links);
    }
    return outcome;
}

void comm_selftest_free(struct comm *comm) {
    for (uint32_t rank = 0; comm->selftest_blocks && rank < comm->size; rank++)
        link_pool_give(comm->selftest_blocks[rank]);
    free((void *)comm->selftest_blocks);
    comm->selftest_blocks = NULL;
}
