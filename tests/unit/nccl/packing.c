/* BRAID_PACK=lossless and auto: the same bits as with off, in fewer bytes. */
#include <stdlib.h>

#include "comm/private.h"
#include "exec/pack.h"
#include "link/group.h"
#include "link/word.h"
#include "support/call.h"
#include "support/number.h"

enum { BYTES = 3 * 400012 }; /* several slots for each of three shares, and a ragged end */
enum kind { BELL, BELL_WITH_ODDITIES, NOISE };

static void fill(uint8_t *bytes, ncclDataType_t type, enum kind kind, uint64_t state) {
    size_t size = MAX(number_size(type), 2);
    for (size_t at = 0; at < BYTES; at += size) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        uint32_t word = (uint32_t)(state >> 32);
        /* Signs and fractions at random, under a few exponents of which the low ones are rare. */
        uint32_t fraction_bits = type == ncclFloat32 ? 23 : type == ncclFloat16 ? 10 : 7;
        uint32_t exponent =
            (type == ncclFloat16 ? 15U : 127U) - (uint32_t)__builtin_ctz(word >> 23 | 1 << 8);
        uint32_t bits = word >> 31 << (8 * size - 1) | exponent << fraction_bits |
                        (word & ((1U << fraction_bits) - 1));
        if (kind == NOISE || (kind == BELL_WITH_ODDITIES && state >> 27 & 1 && at % 16 == 0))
            bits = word;
        memcpy(bytes + at, &bits, size);
    }
}

static void issue(enum call_operation operation, ncclDataType_t type, const struct rank *self,
                  const void *in, void *out) {
    size_t count = BYTES / number_size(type);
    size_t share = count / 3;
    NCCL(ncclGroupStart());
    if (operation == ALL_REDUCE)
        NCCL(ncclAllReduce(in, out, count, type, ncclSum, self->comm, self->stream));
    if (operation == ALL_GATHER)
        NCCL(ncclAllGather(in, out, share, type, self->comm, self->stream));
    if (operation == REDUCE_SCATTER)
        NCCL(ncclReduceScatter(in, out, share, type, ncclAvg, self->comm, self->stream));
    if (operation == BROADCAST)
        NCCL(ncclBroadcast(in, out, count, type, 1, self->comm, self->stream));
    if (operation == REDUCE)
        NCCL(ncclReduce(in, out, count, type, ncclMax, 1, self->comm, self->stream));
    if (operation == ALL_TO_ALL)
        NCCL(ncclAlltoAll(in, out, share, type, self->comm, self->stream));
    if (operation == GATHER)
        NCCL(ncclGather(in, out, share, type, 1, self->comm, self->stream));
    if (operation == SCATTER)
        NCCL(ncclScatter(in, out, share, type, 1, self->comm, self->stream));
    if (operation == SHIFT) {
        NCCL(ncclSend(in, count, type, (self->rank + 1) % 3, self->comm, self->stream));
        NCCL(ncclRecv(out, count, type, (self->rank + 2) % 3, self->comm, self->stream));
    }
    NCCL(ncclGroupEnd());
}

struct traffic {
    uint64_t payload, wire;
};

static struct traffic traffic_of(const struct rank *self) {
    struct traffic traffic;
    device_wait(self->stream);
    job_barrier(); /* The peers have it all, so it has all been sent. */
    NCCL(braidCommGetTraffic(self->comm, &traffic.payload, &traffic.wire));
    return traffic;
}

/* Runs the call on both communicators, and returns what it added to the second's traffic. */
static struct traffic compare(const struct rank selves[2], enum call_operation operation,
                              ncclDataType_t type, enum kind kind) {
    static uint8_t input[BYTES], outputs[2][BYTES], *in, *out;
    static uint64_t seed;
    in = in ? in : device_allocate(BYTES + 4);
    out = out ? out : device_allocate(BYTES + 4);
    size_t shift = operation % 2 ? 4 : 0;
    fill(input, type, kind, ++seed * 3 + (uint64_t)selves->rank);
    device_put(in + shift, input, BYTES, selves->stream);
    struct traffic before = traffic_of(&selves[1]);
    for (int packs = 0; packs < 2; packs++) {
        device_put(out + shift, memset(outputs[packs], 0x5a, BYTES), BYTES, selves->stream);
        issue(operation, type, &selves[packs], in + shift, out + shift);
        device_get(outputs[packs], out + shift, BYTES, selves->stream);
    }
    CHECK(memcmp(outputs[0], outputs[1], BYTES) == 0);
    struct traffic after = traffic_of(&selves[1]);
    return (struct traffic){after.payload - before.payload, after.wire - before.wire};
}

static void open_second(const struct rank *self, const char *setting, struct rank selves[2]) {
    selves[0] = selves[1] = *self;
    setenv("BRAID_PACK", setting, true);
    NCCL(ncclCommInitRank(&selves[1].comm, self->size, rank_share_id(self, 0), self->rank));
}

static void compare_everything(struct rank *self) {
    static const ncclDataType_t types[] = {ncclBfloat16, ncclFloat16, ncclFloat32};
    struct rank selves[2];
    open_second(self, "lossless", selves);
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        for (enum call_operation operation = 0; operation < CALL_OPERATIONS; operation++) {
            struct traffic sent = compare(selves, operation, types[t], BELL_WITH_ODDITIES);
            CHECK(sent.wire < sent.payload || !sent.payload);
        }
        struct traffic sent = compare(selves, SHIFT, types[t], NOISE);
        CHECK(sent.payload == BYTES && sent.wire == BYTES);
    }
    struct traffic sent = compare(selves, SHIFT, ncclBfloat16, BELL);
    CHECK(sent.payload == BYTES && sent.wire < BYTES / 100 * 72);
    NCCL(ncclCommDestroy(selves[1].comm));
}

RANKS_TEST(every_operation_gives_the_same_bits_in_fewer_bytes, 3, OVER_TCP) {
    compare_everything(self);
}

GPU_RANKS_TEST(the_gpu_and_the_host_read_each_others_slots, 3, OVER_TCP_MIXED) {
    compare_everything(self);
}

RANKS_TEST(a_rank_that_has_not_asked_gets_and_sends_plain_slots, 3, OVER_TCP) {
    struct rank selves[2];
    open_second(self, self->rank ? "lossless" : "off", selves);
    struct traffic sent = compare(selves, SHIFT, ncclBfloat16, BELL);
    CHECK((sent.wire < sent.payload) == (self->rank == 1));
    compare(selves, ALL_REDUCE, ncclBfloat16, BELL);
    NCCL(ncclCommDestroy(selves[1].comm));
}

/* Each rank names the same bytes by a type of its own: two that pack differently, and one that does
 * not pack. The first communicator of `compare` does not pack at all. */
RANKS_TEST(calls_that_only_move_data_match_by_bytes, 3, OVER_TCP) {
    static const ncclDataType_t types[] = {ncclBfloat16, ncclFloat32, ncclInt8};
    static const enum call_operation moves[] = {ALL_GATHER, BROADCAST, ALL_TO_ALL,
                                                GATHER,     SCATTER,   SHIFT};
    struct rank selves[2];
    open_second(self, "lossless", selves);
    for (size_t turn = 0; turn < COUNT_OF(types); turn++) {
        ncclDataType_t type = types[((size_t)self->rank + turn) % COUNT_OF(types)];
        for (size_t i = 0; i < COUNT_OF(moves); i++) {
            struct traffic sent = compare(selves, moves[i], type, BELL);
            CHECK(moves[i] != SHIFT || (sent.wire < sent.payload) == (type != ncclInt8));
        }
    }
    NCCL(ncclCommDestroy(selves[1].comm));
}

static struct exec_packing *packing_of(const struct rank *self) {
    return &((struct comm *)self->comm)->exec->packing;
}

/* Which verdict it is depends on the machine. */
GPU_RANKS_TEST(all_ranks_share_one_verdict_and_a_process_tries_once, 3, OVER_TCP) {
    uint8_t first[EXEC_PACK_SIZES];
    for (int turn = 0; turn < 2; turn++) {
        struct rank selves[2];
        open_second(self, "auto", selves);
        CHECK((traffic_of(&selves[1]).payload > exec_pack_size(0)) == (turn == 0));
        if (turn == 0)
            job_share(memcpy(first, packing_of(&selves[1])->blocks, sizeof first), sizeof first, 0);
        CHECK(memcmp(packing_of(&selves[1])->blocks, first, sizeof first) == 0);
        struct traffic sent = compare(selves, ALL_REDUCE, ncclBfloat16, BELL);
        CHECK((sent.wire < sent.payload) == (first[0] > 0));
        NCCL(ncclCommDestroy(selves[1].comm));
    }
}

RANKS_TEST(a_verdict_packs_bf16_of_its_sizes_with_its_blocks, 3, OVER_TCP) {
    struct rank selves[2];
    open_second(self, "lossless", selves);
    *packing_of(&selves[1]) =
        (struct exec_packing){packing_of(&selves[1])->peers, false, {4, 4, 4}};
    for (enum call_operation operation = 0; operation < CALL_OPERATIONS; operation++) {
        struct traffic sent = compare(selves, operation, ncclBfloat16, BELL);
        bool has_shares = operation != ALL_REDUCE && operation != BROADCAST &&
                          operation != REDUCE && operation != SHIFT;
        CHECK(!sent.payload || (sent.wire == sent.payload) == has_shares);
    }
    compare(selves, ALL_REDUCE, ncclBfloat16, NOISE);
    CHECK(((struct comm *)selves[1].comm)->exec->program->packing_blocks == 4);
    struct traffic sent = compare(selves, SHIFT, ncclFloat32, BELL);
    CHECK(sent.wire == sent.payload);
    NCCL(ncclCommDestroy(selves[1].comm));
}

enum damage { TOO_SHORT, WRONG_SIZE, TOO_MANY_ESCAPES, ESCAPES_OUT_OF_BOUNDS, DAMAGES };

/* Once the next slot has landed, and before any call has asked for it. An earlier call must have
 * made the ring: link functions called from here would take this program's lock, not the library's.
 */
static void damage_a_slot(ncclComm_t comm, enum damage damage) {
    uint8_t *ring = ((struct comm *)comm)->exec->links->members[0].rings[false][LINK_MESSAGE_BULK];
    uint32_t place = 0;
    CHECK(ring);
    while (word_observe(ring + link_ready_at(place)))
        CHECK(++place < link_slots(LINK_MESSAGE_BULK));
    job_barrier();
    while (!word_observe(ring + link_ready_at(place)))
        base_sleep(MILLISECOND);
    struct pack_head *head = (struct pack_head *)(ring + link_payload_at(LINK_MESSAGE_BULK, place));
    struct link_header *header = (struct link_header *)head - 1;
    CHECK(header->encoding == LINK_PACKED);
    if (damage == TOO_SHORT)
        header->length = 16;
    else if (damage == WRONG_SIZE)
        head->bytes *= 2;
    else if (damage == TOO_MANY_ESCAPES)
        head->escapes = UINT32_MAX;
    else
        head->starts[1] = UINT16_MAX;
}

RANKS_TEST(a_damaged_slot_fails_its_call, 2, OVER_TCP) {
    static uint8_t input[BYTES];
    void *buffer = device_allocate(BYTES);
    fill(input, ncclBfloat16, BELL, 1);
    device_put(buffer, input, BYTES, self->stream);
    for (enum damage damage = 0; damage < DAMAGES; damage++) {
        struct rank selves[2];
        open_second(self, "lossless", selves);
        ncclComm_t comm = selves[1].comm;
        if (self->rank == 0) {
            NCCL(ncclSend(buffer, BYTES / 2, ncclBfloat16, 1, comm, self->stream));
            device_wait(self->stream);
            job_barrier();
            NCCL(ncclSend(buffer, BYTES / 2, ncclBfloat16, 1, comm, self->stream));
            device_wait(self->stream);
        } else {
            NCCL(ncclRecv(buffer, BYTES / 2, ncclBfloat16, 0, comm, self->stream));
            device_wait(self->stream);
            damage_a_slot(comm, damage);
        }
        job_barrier();
        if (self->rank == 1)
            REFUSED(rank_await_error(
                        comm, ncclRecv(buffer, BYTES / 2, ncclBfloat16, 0, comm, self->stream)),
                    ncclInternalError, "slot");
        job_barrier();
        NCCL(ncclCommAbort(comm));
        device_wait(self->stream);
    }
    NCCL(ncclMemFree(buffer));
}

RANKS_TEST(an_unknown_word_is_refused, 1, OVER_SHM) {
    ncclComm_t comm;
    ncclUniqueId id = rank_share_id(self, 0);
    setenv("BRAID_PACK", "lossy", true);
    REFUSED(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidUsage, "BRAID_PACK=lossy");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_gives_the_same_bits_in_fewer_bytes),
        cmocka_unit_test(the_gpu_and_the_host_read_each_others_slots),
        cmocka_unit_test(a_rank_that_has_not_asked_gets_and_sends_plain_slots),
        cmocka_unit_test(calls_that_only_move_data_match_by_bytes),
        cmocka_unit_test(all_ranks_share_one_verdict_and_a_process_tries_once),
        cmocka_unit_test(a_verdict_packs_bf16_of_its_sizes_with_its_blocks),
        cmocka_unit_test(a_damaged_slot_fails_its_call),
        cmocka_unit_test(an_unknown_word_is_refused),
    };
    setenv("BRAID_PACK", "off", true);
    return RUN_TESTS(tests, argc, argv);
}
