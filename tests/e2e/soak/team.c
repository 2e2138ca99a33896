/* Random communicators, made in each of NCCL's four ways. */
#include "soak.h"

static const char *const ways[] = {
    [BY_INIT] = "inits", [BY_SPLIT] = "splits", [BY_SHRINK] = "shrinks", [BY_GROW] = "grows"};

int team_rank_of(const struct team *team, int process) {
    for (int rank = 0; rank < team->size; rank++)
        if (team->members[rank] == process)
            return rank;
    return NO_RANK;
}

static void add_member(struct team *team, int process) {
    team->members[team->size++] = process;
}

static struct team draw_empty(struct player *player) {
    return (struct team){.blocking = draw(player, 2)};
}

struct team team_of_all(const struct player *player) {
    struct team all = {.blocking = true};
    while (all.size < player->processes)
        add_member(&all, all.size);
    return all;
}

struct team team_draw_some(struct player *player, const struct team *among, int least) {
    struct team left = *among;
    struct team some = draw_empty(player);
    int size = draw(player, 2) ? among->size : least + draw(player, among->size - least + 1);
    while (some.size < size) {
        int *chosen = &left.members[draw(player, left.size)];
        add_member(&some, *chosen);
        *chosen = left.members[--left.size];
    }
    return some;
}

struct making team_draw_init(struct player *player, struct team child) {
    return (struct making){BY_INIT, .children = {child},
                           .id_maker = child.members[draw(player, child.size)]};
}

struct making team_draw_split(struct player *player, const struct team *parent) {
    enum { KEYS = 3 }; /* so few that they tie */
    struct making making = {.way = BY_SPLIT, .parent = parent};
    int colors[PROCESSES_MAX] = {0};
    int keys[PROCESSES_MAX] = {0};
    bool whole = draw(player, 2);
    int anchor = draw(player, parent->size);
    for (int rank = 0; rank < parent->size; rank++) {
        int color = draw(player, 5);
        if (!whole && rank != anchor)
            colors[rank] = color ? color % COLORS : NCCL_SPLIT_NOCOLOR;
        keys[rank] = draw(player, KEYS);
    }
    for (int color = 0; color < COLORS; color++) {
        making.children[color] = draw_empty(player);
        for (int key = 0; key < KEYS; key++)
            for (int rank = 0; rank < parent->size; rank++)
                if (colors[rank] == color && keys[rank] == key)
                    add_member(&making.children[color], parent->members[rank]);
    }
    if (parent->self.comm) {
        making.color = colors[parent->self.rank];
        making.key = keys[parent->self.rank];
    }
    return making;
}

struct making team_draw_shrink(struct player *player, const struct team *parent, int lost) {
    struct making making = {.way = BY_SHRINK, .parent = parent, .children = {draw_empty(player)}};
    if (lost == NO_RANK)
        lost = draw(player, parent->size);
    int anchor = (lost + 1 + draw(player, parent->size - 1)) % parent->size;
    for (int rank = 0; rank < parent->size; rank++) {
        if (rank == lost || (rank != anchor && draw(player, 5) == 0))
            making.excluded[making.excluded_count++] = rank;
        else
            add_member(&making.children[0], parent->members[rank]);
    }
    making.shrink_flags = draw(player, 2) ? NCCL_SHRINK_ABORT : NCCL_SHRINK_DEFAULT;
    return making;
}

struct making team_draw_grow(struct player *player, const struct team *parent) {
    struct making making = {.way = BY_GROW, .parent = parent, .children = {draw_empty(player)}};
    struct team others = {0};
    for (int process = 0; process < player->processes; process++)
        if (team_rank_of(parent, process) == NO_RANK)
            add_member(&others, process);
    struct team newcomers = team_draw_some(player, &others, 1);
    for (int rank = 0; rank < parent->size; rank++)
        add_member(&making.children[0], parent->members[rank]);
    for (int rank = 0; rank < newcomers.size; rank++)
        add_member(&making.children[0], newcomers.members[rank]);
    making.id_maker = parent->members[draw(player, parent->size)];
    making.passes_id = draw(player, 1 << PROCESSES_MAX) >> player->process & 1;
    return making;
}

void team_share_id(struct player *player, struct making *making, const struct team *carrier) {
    ncclUniqueId *id = &making->id;
    announce(player, "sharing an id that process %d makes", making->id_maker);
    if (player->process == making->id_maker && making->way == BY_GROW)
        NCCL(ncclCommGetUniqueId(making->parent->self.comm, id));
    else if (player->process == making->id_maker)
        NCCL(ncclGetUniqueId(id));
    if (!carrier) {
        job_share(id, sizeof *id, making->id_maker);
    } else if (carrier->self.comm) {
        device_put(player->memory, id, sizeof *id, player->stream);
        NCCL(ncclBcast(player->memory, sizeof *id, ncclUint8,
                       team_rank_of(carrier, making->id_maker), carrier->self.comm,
                       player->stream));
        NCCL(batch_await(player, carrier->self.comm));
        device_get(id, player->memory, sizeof *id, player->stream);
    }
}

bool team_has_part(const struct player *player, const struct making *making) {
    const struct team *callers = making->way == BY_SPLIT ? making->parent : making->children;
    return team_rank_of(callers, player->process) != NO_RANK;
}

ncclResult_t team_begin(const struct player *player, struct making *making) {
    const struct team *child = &making->children[MAX(making->color, 0)];
    ncclComm_t parent = making->parent ? making->parent->self.comm : NULL;
    int rank = team_rank_of(child, player->process);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = child->blocking;
    announce(player, "in one of the %s, to be rank %d of %d; blocking %d, and its parent %d",
             ways[making->way], rank, child->size, child->blocking,
             parent && making->parent->blocking);
    switch (making->way) {
    case BY_INIT:
        return ncclCommInitRankConfig(&making->made, child->size, making->id, rank, &config);
    case BY_SPLIT:
        return ncclCommSplit(parent, making->color, making->key, &making->made, &config);
    case BY_SHRINK:
        return ncclCommShrink(parent, making->excluded, making->excluded_count, &making->made,
                              &config, making->shrink_flags);
    default:
        return ncclCommGrow(parent, child->size, !parent || making->passes_id ? &making->id : NULL,
                            parent ? -1 : rank, &making->made, &config);
    }
}

ncclResult_t team_settle(struct making *making, ncclResult_t begun) {
    return rank_settle(making->way == BY_SPLIT ? making->parent->self.comm : making->made, begun);
}

void team_make(struct player *player, struct making *making) {
    tally(player, ways[making->way]);
    if (!team_has_part(player, making))
        return;
    dawdle(player);
    NCCL(team_settle(making, team_begin(player, making)));
    CHECK(!making->made == (making->color == NCCL_SPLIT_NOCOLOR));
    if (!making->made)
        return;
    struct team *child = &making->children[making->color];
    child->self = rank_in(&(struct rank){.stream = player->stream}, making->made);
    CHECK(child->self.size == child->size);
    CHECK(child->self.rank == team_rank_of(child, player->process));
}

void team_destroy(struct player *player, struct team *team) {
    announce(player, "destroying a communicator of %d", team->size);
    NCCL(ncclCommDestroy(team->self.comm));
    *team = (struct team){0};
}

void team_abort(struct player *player, struct team *team) {
    announce(player, "aborting a communicator of %d", team->size);
    NCCL(ncclCommAbort(team->self.comm));
    *team = (struct team){0};
}
