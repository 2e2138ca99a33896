/* Pipelines between neighbours on a ring or chain, with the fewest bytes.
 *
 * Each piece of data has an owner. Gathering carries it from the owner along the line in both
 * directions, and reducing is the mirror image. On a ring the two directions can meet half way,
 * which takes the fewest hops; or half of every piece goes all the way round in each direction,
 * which loads the cables evenly. */
#include "plan/algorithms/algorithms.h"

enum way { UP, DOWN, WAYS };

struct walk {
    struct plan_builder *builder;
    const struct plan_line *line;
    uint32_t size, place;
    uint32_t reach[WAYS];   /* how far from its owner a piece is carried each way */
    uint32_t halves, half;  /* which part of each piece this lane carries */
    uint32_t nearest[WAYS]; /* of the owners that lie each way */
    uint32_t farthest[WAYS];
};

static enum way opposite(enum way way) {
    return way == UP ? DOWN : UP;
}

static uint32_t place_at(const struct walk *walk, enum way way, uint32_t distance) {
    uint32_t place = walk->place + (way == UP ? distance : walk->size - distance);
    return place < walk->size ? place : place - walk->size;
}

static uint32_t neighbour(const struct walk *walk, enum way way) {
    return walk->line->ranks[place_at(walk, way, 1)];
}

/* How many ranks lie that way. */
static uint32_t room(const struct walk *walk, enum way way) {
    if (walk->line->shape == LINE_RING)
        return walk->size - 1;
    return way == UP ? walk->size - 1 - walk->place : walk->place;
}

/* Whether a piece whose owner is `distance` away `way` involves this rank. */
static bool is_carried(const struct walk *walk, enum way way, uint32_t distance) {
    return distance >= walk->nearest[way] && distance <= walk->farthest[way];
}

/* Whether that piece also involves the next rank on the other side. */
static bool goes_on(const struct walk *walk, enum way way, uint32_t distance) {
    return distance < walk->reach[opposite(way)] && room(walk, opposite(way));
}

/* Where the piece of the owner at `place` lies in a buffer that has them all. */
static struct plan_part piece_of(const struct walk *walk, uint32_t place) {
    const struct plan_builder *builder = walk->builder;
    enum plan_operation operation = builder->call->operation;
    if (operation == PLAN_ALL_REDUCE)
        return plan_part(builder->bytes, walk->size * walk->halves,
                         place * walk->halves + walk->half);
    struct plan_part part = plan_part(builder->bytes, walk->halves, walk->half);
    if (operation == PLAN_ALL_GATHER || operation == PLAN_REDUCE_SCATTER)
        part.offset += walk->line->ranks[place] * builder->bytes;
    return part;
}

/* The farthest owners first, as their sums have the longest way to go. */
static void reduce_for_others(const struct walk *walk) {
    uint32_t nearest = MIN(walk->nearest[UP], walk->nearest[DOWN]);
    for (uint32_t far = MAX(walk->farthest[UP], walk->farthest[DOWN]); far >= nearest; far--)
        for (enum way way = UP; way < WAYS; way++) {
            if (!is_carried(walk, way, far))
                continue;
            struct plan_part piece = piece_of(walk, place_at(walk, way, far));
            build_step(walk->builder, piece.bytes);
            if (goes_on(walk, way, far))
                from_peer(walk->builder, neighbour(walk, opposite(way)));
            from_input(walk->builder, piece.offset);
            to_peer(walk->builder, neighbour(walk, way));
        }
}

static void gather_from_others(const struct walk *walk) {
    uint32_t farthest = MAX(walk->farthest[UP], walk->farthest[DOWN]);
    for (uint32_t far = MIN(walk->nearest[UP], walk->nearest[DOWN]); far <= farthest; far++)
        for (enum way way = UP; way < WAYS; way++) {
            if (!is_carried(walk, way, far))
                continue;
            struct plan_part piece = piece_of(walk, place_at(walk, way, far));
            build_step(walk->builder, piece.bytes);
            from_peer(walk->builder, neighbour(walk, way));
            to_output(walk->builder, piece.offset);
            if (goes_on(walk, way, far))
                to_peer(walk->builder, neighbour(walk, opposite(way)));
        }
}

static void reduce_own(const struct walk *walk) {
    struct plan_part piece = piece_of(walk, walk->place);
    build_step(walk->builder, piece.bytes);
    if (goes_on(walk, UP, 0))
        from_peer(walk->builder, neighbour(walk, DOWN));
    from_input(walk->builder, piece.offset);
    if (goes_on(walk, DOWN, 0))
        from_peer(walk->builder, neighbour(walk, UP));
    build_finish(walk->builder);
}

/* Sends on what the open step makes. */
static void send_own(const struct walk *walk) {
    for (enum way way = UP; way < WAYS; way++)
        if (goes_on(walk, opposite(way), 0))
            to_peer(walk->builder, neighbour(walk, way));
}

/* With a root, that is the only owner. */
static void find_owners(struct walk *walk, bool rooted) {
    uint32_t root = walk->line->places[walk->builder->call->root];
    uint32_t up = (root + walk->size - walk->place) % walk->size;
    for (enum way way = UP; way < WAYS; way++) {
        uint32_t most = MIN(walk->reach[opposite(way)], room(walk, way));
        uint32_t to_root = way == UP ? up : walk->size - up;
        bool none = rooted ? !up || to_root > most : !most;
        walk->nearest[way] = rooted ? to_root : 1;
        walk->farthest[way] = rooted ? to_root : most;
        if (none) {
            walk->nearest[way] = walk->size;
            walk->farthest[way] = 0;
        }
    }
}

static void walk_lane(struct walk *walk) {
    struct plan_builder *builder = walk->builder;
    enum plan_operation operation = builder->call->operation;
    bool rooted = plan_operation_has_root(operation), both = operation == PLAN_ALL_REDUCE;
    bool owns = !rooted || builder->rank == builder->call->root;
    /* This lane's part of a buffer that has only one share. */
    struct plan_part alone = plan_part(builder->bytes, walk->halves, walk->half);
    build_lane(builder, plan_part(builder->bytes, (both ? walk->size : 1) * walk->halves, 0).bytes);
    find_owners(walk, rooted);
    if (plan_operation_reduces(operation)) {
        reduce_for_others(walk);
        if (owns) {
            reduce_own(walk);
            to_output(builder, both ? piece_of(walk, walk->place).offset : alone.offset);
        }
        if (!both)
            return;
    } else if (owns) {
        build_step(builder, alone.bytes);
        from_input(builder, alone.offset);
        if (!builder->call->in_place)
            to_output(builder, piece_of(walk, walk->place).offset);
    }
    /* The sums go on the way that they came in, since two lanes cannot share a ring. */
    if (both) {
        uint32_t up = walk->reach[UP];
        walk->reach[UP] = walk->reach[DOWN];
        walk->reach[DOWN] = up;
        find_owners(walk, rooted);
    }
    if (owns)
        send_own(walk);
    gather_from_others(walk);
}

static uint32_t longest_reach(const struct plan_topology *topology, uint32_t variant) {
    bool meets = topology->line.shape == LINE_RING && variant == LINE_BOTH_WAYS;
    return meets ? topology->size / 2 : topology->size - 1;
}

void plan_line(struct plan_builder *builder) {
    const struct plan_line *line = &builder->topology->line;
    uint32_t reach = longest_reach(builder->topology, builder->variant);
    struct walk walk = {builder, line, builder->size, line->places[builder->rank],
                        .halves = builder->variant == LINE_TWO_RINGS ? 2 : 1};
    for (; walk.half < walk.halves; walk.half++) {
        enum way way = walk.half ? DOWN : UP;
        walk.reach[way] = reach;
        walk.reach[opposite(way)] = line->shape == LINE_RING ? walk.size - 1 - reach : reach;
        walk_lane(&walk);
    }
}

/* A call with no root sends a piece for each owner within reach. */
static void count_traffic(struct plan_cost *cost) {
    const struct plan_line *line = &cost->topology->line;
    uint32_t size = cost->size, reach = longest_reach(cost->topology, cost->variant);
    bool both = cost->operation == PLAN_ALL_REDUCE, halved = cost->variant == LINE_TWO_RINGS;
    float share = 1 / (float)((both ? size : 1) * (halved ? 2 : 1));
    for (uint32_t place = 0; place < size - (line->shape == LINE_CHAIN); place++) {
        uint32_t up = line->shape == LINE_CHAIN ? place + 1 : reach;
        uint32_t down = line->shape == LINE_CHAIN ? size - up : halved ? reach : size - 1 - reach;
        uint32_t ends[2] = {line->ranks[place], line->ranks[(place + 1) % size]};
        bool mirrored = plan_operation_reduces(cost->operation);
        cost_add_stream(cost, ends[mirrored], ends[!mirrored], up << both, share);
        cost_add_stream(cost, ends[!mirrored], ends[mirrored], down << both, share);
    }
}

bool plan_line_path(struct plan_cost *cost) {
    const struct plan_line *line = &cost->topology->line;
    uint32_t size = cost->size;
    if (size < 2 || line->shape == LINE_BROKEN)
        return false;
    /* On a chain, each phase of an all-reduce would leave one direction of a cable half idle. A
     * tree has the same bytes, and uses both at once. */
    if (line->shape == LINE_CHAIN &&
        (cost->variant == LINE_TWO_RINGS || cost->operation == PLAN_ALL_REDUCE))
        return false;
    /* In other pipelines with a root, the next call follows close behind. Here a rank that comes
     * early on one ring comes late on the other, so each call fills the pipeline anew. That pays
     * only where the second ring brings a second cable, which it does not on a switch. */
    if (cost->variant == LINE_TWO_RINGS && plan_operation_has_root(cost->operation) &&
        cost->network->flat && size > 3)
        return false;
    if (!plan_operation_has_root(cost->operation))
        cost->count = count_traffic;
    const struct plan_network *network = cost->network;
    cost->goes_round_cables =
        line->shape == LINE_RING &&
        network_pair(network, network->slowest[0], network->slowest[1])->hops > 1;
    uint32_t hops = longest_reach(cost->topology, cost->variant);
    uint32_t start = plan_operation_has_root(cost->operation) ? line->places[cost->root] : 0;
    if (line->shape == LINE_CHAIN) {
        hops = MAX(start, size - 1 - start);
        start = hops == start ? 0 : start;
    }
    for (uint32_t i = 0; i < (cost->operation == PLAN_ALL_REDUCE ? 2 * hops : hops); i++) {
        uint32_t place = start + i % hops;
        cost_add_hop(cost, line->ranks[place % size], line->ranks[(place + 1) % size], 1);
    }
    return true;
}
