#include "support/abandon.h"

#include "comm/private.h"
#include "link/group.h"
#include "support/usage.h"

/* A pool keeps the most rings that were ever in use or closing at once, which timing decides, and
 * the heap has a few bounded records of what has failed lately. */
enum { WARM_ROUNDS = 100, HEAP_SLACK = 112 << 10, SLOTS_SLACK = 128 << 20 };

struct game {
    const struct rank *self;
    ncclConfig_t config; /* non-blocking */
    ncclComm_t parent;
    uint8_t *buffer;
    int round;
};

/* Gives every rank the id that `maker` has. It is a barrier too. */
static ncclUniqueId exchange(const struct game *game, int maker, ncclUniqueId id) {
    const struct rank *self = game->self;
    if (self->rank != maker)
        id = (ncclUniqueId){0};
    device_put(game->buffer, &id, sizeof id, self->stream);
    NCCL(ncclAllReduce(game->buffer, game->buffer, sizeof id, ncclUint8, ncclMax, self->comm,
                       self->stream));
    device_get(&id, game->buffer, sizeof id, self->stream);
    return id;
}

static void barrier(const struct game *game) {
    (void)exchange(game, 0, (ncclUniqueId){0});
}

static ncclUniqueId fresh_id(const struct game *game) {
    ncclUniqueId id = {0};
    if (game->self->rank == 0)
        NCCL(ncclGetUniqueId(&id));
    return exchange(game, 0, id);
}

/* Of all ranks, or of all but the last. */
static void make_parent(struct game *game, bool whole) {
    const struct rank *self = game->self;
    int color = whole || self->rank < self->size - 1 ? 0 : NCCL_SPLIT_NOCOLOR;
    NCCL(ncclCommSplit(self->comm, color, 0, &game->parent, &game->config));
}

static ncclResult_t begin(struct game *game, enum abandon_kind kind, ncclUniqueId id,
                          ncclComm_t *child) {
    const struct rank *self = game->self;
    int last = self->size - 1;
    switch (kind) {
    case ABANDON_SHRINK:
        return self->rank == last ? ncclInProgress
                                  : ncclCommShrink(game->parent, &last, 1, child, &game->config, 0);
    case ABANDON_GROW:
        return ncclCommGrow(game->parent, self->size, &id, game->parent ? -1 : last, child,
                            &game->config);
    case ABANDON_INIT:
        return ncclCommInitRankConfig(child, self->size, id, self->rank, &game->config);
    default:
        return ncclCommSplit(game->parent, 0, 0, child, &game->config);
    }
}

/* One round in three, the quitter has gone before the others begin. In the rest they race. */
static void play_round(struct game *game, enum abandon_kind kind) {
    bool ends_parent = kind < ABANDON_SHRINK;
    bool quits = game->self->rank == game->round / 3 % (game->self->size - 1);
    bool goes_first = game->round % 3 == 0;
    ncclComm_t child = NULL;
    ncclUniqueId id = kind >= ABANDON_GROW ? fresh_id(game) : (ncclUniqueId){0};
    if (ends_parent) {
        make_parent(game, true);
        barrier(game);
    }
    if (kind == ABANDON_REVOKE)
        NCCL(ncclCommRevoke(game->parent, 0));

    if (goes_first && !quits)
        barrier(game);
    CHECK(begin(game, kind, id, &child) == ncclInProgress);
    if (quits) {
        base_sleep(goes_first ? 0 : game->round % 11 * 100 * MICROSECOND);
        NCCL(ncclCommAbort(ends_parent ? game->parent : child));
    }
    if (goes_first && quits)
        barrier(game);
    barrier(game);

    if (!quits) {
        base_sleep(game->round % 4 * 200 * MICROSECOND);
        NCCL(ncclCommAbort(ends_parent ? game->parent : child));
    }
    if (ends_parent)
        NCCL(ncclCommAbort(child));
    else if (game->parent)
        (void)rank_settle(game->parent, ncclInProgress);
    game->round++;
}

static bool has_grown(struct usage before, struct usage after) {
    return after.threads > before.threads || after.descriptors > before.descriptors ||
           (!device_is_gpu() && after.heap > before.heap + HEAP_SLACK) ||
           after.slots > before.slots + SLOTS_SLACK;
}

/* The places for pairs that this rank's sessions have in use, up to the last one that is taken. */
static uint32_t count_pairs(const struct rank *self) {
    uint32_t count = 0;
    EACH_MEMBER (member, ((struct comm *)self->comm)->links)
        count += __atomic_load_n(&link_session_of(member)->pair_count, __ATOMIC_RELAXED);
    return count;
}

void abandon_often(const struct rank *self, enum abandon_kind kind, int rounds, char *report,
                   size_t size) {
    struct game game = {.self = self,
                        .config = NCCL_CONFIG_INITIALIZER,
                        .buffer = device_allocate(sizeof(ncclUniqueId))};
    game.config.blocking = 0;
    uint32_t pairs = count_pairs(self);
    if (kind == ABANDON_SHRINK || kind == ABANDON_GROW)
        make_parent(&game, kind == ABANDON_SHRINK);
    while (game.round < WARM_ROUNDS)
        play_round(&game, kind);
    struct usage before = usage_now();
    while (game.round < WARM_ROUNDS + rounds)
        play_round(&game, kind);

    /* Peers confirm a close, and threads end, a moment after the call has returned. */
    struct usage after = usage_now();
    for (int64_t deadline = base_now() + 20 * SECOND;
         has_grown(before, after) && base_now() < deadline; after = usage_now())
        base_sleep(10 * MILLISECOND);
    base_format(report, size,
                "threads %zu to %zu, descriptors %zu to %zu, heap %zu to %zu, rings %zu to %zu",
                before.threads, after.threads, before.descriptors, after.descriptors, before.heap,
                after.heap, before.slots, after.slots);
    if (has_grown(before, after))
        JOB_FAIL("%s", report);
    barrier(&game);
    if (kind >= ABANDON_SHRINK)
        NCCL(ncclCommAbort(game.parent));
    /* A communicator that was aborted while its init ran is freed by that init's thread. */
    for (int64_t deadline = base_now() + 20 * SECOND; count_pairs(self) > pairs;
         base_sleep(MILLISECOND))
        if (base_now() > deadline)
            JOB_FAIL("pairs %u to %u", pairs, count_pairs(self));
    barrier(&game);
    NCCL(ncclMemFree(game.buffer));
}
