/* Random collectives, transfers and groups of them. support/call.c knows their results. */
#include "soak.h"
#include "support/number.h"

enum {
    STEPS_MAX = 6,
    GROUP_MAX = 8,
    MARGIN = 2048, /* of a call's memory, for its guards and misalignment */
    LARGEST = 6 << 20,
};
_Static_assert(STEPS_MAX *GROUP_MAX * 2 <= BATCH_CALLS_MAX, "a rank may have both ends of each");

/* Mostly small, since those cost least. Some lie at the edges of slots and rings. */
static int draw_bytes(struct player *player) {
    static const int edges[] = {16 << 10, 32 << 10, 128 << 10, 256 << 10};
    int kind = draw(player, 200);
    if (kind < 10)
        return 0;
    if (kind < 30) {
        int edge = edges[draw(player, COUNT_OF(edges))];
        return edge - 136 + 8 * draw(player, 20);
    }
    if (kind < 32)
        return 1 + draw(player, LARGEST);
    return 1 + draw(player, 8 << draw(player, kind < 60 ? 18 : 12));
}

static bool has_shares(enum call_operation operation) {
    return operation == ALL_GATHER || operation == REDUCE_SCATTER || operation == ALL_TO_ALL ||
           operation == GATHER || operation == SCATTER;
}

static struct call draw_call(struct batch *batch, enum call_operation operation, int size) {
    struct player *player = batch->player;
    struct call call = {.operation = operation};
    call.type = (ncclDataType_t)draw(player, ncclNumTypes);
    call.op = (ncclRedOp_t)draw(player, SCALED_SUM + 1);
    call.root = draw(player, size);
    call.in_place = draw(player, 2);
    call.misalign = draw(player, 4) == 0;
    call.seed = (uint32_t)draw(player, INT32_MAX);
    size_t spare = PLAYER_BYTES - (size_t)BATCH_CALLS_MAX * MARGIN - batch->bytes;
    size_t bytes = (size_t)draw_bytes(player);
    size_t element = number_size(call.type);
    size_t shares = has_shares(operation) ? (size_t)size : 1;
    call.count = MIN(DIVIDE_UP(bytes, shares * element), spare / (2 * shares * element));
    batch->bytes += 2 * shares * call.count * element;
    return call;
}

static void add(struct batch *batch, const struct team *team, struct call call) {
    const struct call *last = batch->count ? &batch->entries[batch->count - 1].call : NULL;
    struct batch_entry *entry = &batch->entries[batch->count++];
    call.lent = last ? last->memory + ROUND_UP(last->bytes, 256) : batch->player->memory;
    *entry = (struct batch_entry){.call = call};
    call_open(&entry->call, &team->self);
    CHECK(call.lent + entry->call.bytes <= batch->player->memory + PLAYER_BYTES);
    call_fill(&entry->call);
    plant_in_call(batch->player, &entry->call);
}

/* Outside a group, a rank cannot send to itself. */
static void draw_transfer(struct batch *batch, const struct team *team, bool grouped) {
    struct call send = draw_call(batch, SEND, team->size);
    struct call receive = send;
    int distance =
        grouped ? draw(batch->player, team->size) : 1 + draw(batch->player, team->size - 1);
    receive.operation = RECEIVE;
    receive.root = (send.root + distance) % team->size;
    if (team->self.comm && team->self.rank == send.root)
        add(batch, team, receive);
    if (team->self.comm && team->self.rank == receive.root)
        add(batch, team, send);
}

static void draw_one(struct batch *batch, const struct team *team, bool grouped) {
    if ((grouped || team->size > 1) && draw(batch->player, grouped ? 2 : 5) == 0) {
        draw_transfer(batch, team, grouped);
        return;
    }
    enum call_operation operation = (enum call_operation)draw(batch->player, CALL_OPERATIONS);
    struct call call = draw_call(batch, operation, team->size);
    if (team->self.comm)
        add(batch, team, call);
}

static const struct team *draw_team(struct player *player, const struct team *teams, int count) {
    const struct team *team;
    do
        team = &teams[draw(player, count)];
    while (!team->size);
    return team;
}

static void enclose(struct batch *batch, int first) {
    if (first == batch->count)
        return;
    batch->entries[first].opens++;
    batch->entries[batch->count - 1].closes++;
}

/* A group may span communicators, but not blocking and non-blocking ones. Its end may be nested. */
static void draw_group(struct batch *batch, const struct team *teams, int count) {
    struct player *player = batch->player;
    const struct team *leader = draw_team(player, teams, count);
    int first = batch->count;
    int nested = first;
    for (int left = 1 + draw(player, GROUP_MAX); left > 0; left--) {
        const struct team *team = draw_team(player, teams, count);
        draw_one(batch, team->blocking == leader->blocking ? team : leader, true);
        if (draw(player, 2))
            nested = batch->count;
    }
    enclose(batch, nested);
    enclose(batch, first);
}

void batch_draw_group(struct batch *batch, struct player *player, const struct team *team) {
    *batch = (struct batch){.player = player};
    draw_group(batch, team, 1);
}

static void keep_first_error(ncclResult_t *first, ncclResult_t outcome) {
    if (*first == ncclSuccess)
        *first = outcome;
}

ncclResult_t batch_issue(const struct batch *batch) {
    ncclResult_t outcome = ncclSuccess;
    for (int i = 0; i < batch->count; i++) {
        const struct batch_entry *entry = &batch->entries[i];
        const struct call *call = &entry->call;
        announce(batch->player,
                 "in call %d of %d, as rank %d of %d: operation %d, type %d, op %d, count %zu, "
                 "root %d; it ends %d groups",
                 i + 1, batch->count, call->self->rank, call->self->size, call->operation,
                 call->type, call->op, call->count, call->root, entry->closes);
        for (int depth = 0; depth < entry->opens; depth++)
            NCCL(ncclGroupStart());
        keep_first_error(&outcome, call_attempt(call, batch->player->stream));
        for (int depth = 0; depth < entry->closes; depth++)
            keep_first_error(&outcome, ncclGroupEnd());
    }
    return outcome;
}

ncclResult_t batch_await(const struct player *player, ncclComm_t comm) {
    ncclResult_t outcome = ncclSuccess;
    while (outcome == ncclSuccess && device_query(player->stream) == DEVICE_BUSY) {
        NCCL(ncclCommGetAsyncError(comm, &outcome));
        base_sleep(20 * MICROSECOND);
    }
    return outcome;
}

void batch_check(struct batch *batch) {
    for (int i = 0; i < batch->count; i++)
        call_check(&batch->entries[i].call);
    batch->player->checked_calls += (uint64_t)batch->count;
}

void batch_close(struct batch *batch) {
    for (int i = 0; i < batch->count; i++)
        call_close(&batch->entries[i].call);
}

void batch_play(struct player *player, const struct team *teams, int count) {
    struct batch batch = {.player = player};
    for (int left = 1 + draw(player, STEPS_MAX); left > 0; left--) {
        if (draw(player, 3) == 0)
            draw_group(&batch, teams, count);
        else
            draw_one(&batch, draw_team(player, teams, count), false);
    }
    NCCL(batch_issue(&batch));
    for (int i = 0; i < batch.count; i++)
        NCCL(batch_await(player, batch.entries[i].call.self->comm));
    batch_check(&batch);
    batch_close(&batch);
}
