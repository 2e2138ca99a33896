/* Rings within rings: of a host's ranks, of a leaf switch's hosts, and of the leaves. A piece is
 * summed round each host before it leaves it, and round each leaf before it crosses the spine;
 * gathering is the mirror image. So a host or a leaf exchanges no more bytes with the rest than
 * it would if it were one rank.
 *
 * A place on the line is a number of mixed radix, with a digit for each ring. So is the distance
 * from a rank to the owner of a piece, whose lowest digit that is not 0 tells the ring that the
 * piece takes from there. */
#include "plan/algorithms/algorithms.h"

enum { RINGS_MAX = 3 };

struct nest {
    const struct plan_line *line;
    uint32_t rings, place;
    uint32_t lengths[RINGS_MAX], strides[RINGS_MAX];
};

/* Groups whose sizes differ do not make a ring of their own. */
static struct nest nest_of(const struct plan_topology *topology, uint32_t rank) {
    const uint32_t groups[RINGS_MAX] = {topology->host_size, topology->leaf_size, topology->size};
    struct nest nest = {&topology->line, .place = topology->line.places[rank]};
    for (uint32_t i = 0, stride = 1; i < RINGS_MAX; i++) {
        if (groups[i] <= stride || groups[i] % stride)
            continue;
        nest.strides[nest.rings] = stride;
        nest.lengths[nest.rings++] = groups[i] / stride;
        stride = groups[i];
    }
    return nest;
}

static uint32_t digit_of(const struct nest *nest, uint32_t ring, uint32_t number) {
    return number / nest->strides[ring] % nest->lengths[ring];
}

/* The place that far ahead, or behind, on each ring. */
static uint32_t place_at(const struct nest *nest, uint32_t distance, bool ahead) {
    uint32_t place = 0;
    for (uint32_t ring = 0; ring < nest->rings; ring++) {
        uint32_t length = nest->lengths[ring], far = digit_of(nest, ring, distance);
        uint32_t digit = digit_of(nest, ring, nest->place) + (ahead ? far : length - far);
        place += digit % length * nest->strides[ring];
    }
    return place;
}

static uint32_t neighbour(const struct nest *nest, uint32_t ring, bool ahead) {
    return nest->line->ranks[place_at(nest, nest->strides[ring], ahead)];
}

/* `rings` for the owner itself. */
static uint32_t ring_taken(const struct nest *nest, uint32_t distance) {
    uint32_t ring = 0;
    while (ring < nest->rings && !digit_of(nest, ring, distance))
        ring++;
    return ring;
}

/* The neighbours that are one further from the owner by way of this rank. */
static void add_further(struct plan_builder *builder, const struct nest *nest, uint32_t distance,
                        bool ahead) {
    for (uint32_t ring = 0; ring < MIN(ring_taken(nest, distance) + 1, nest->rings); ring++)
        if (digit_of(nest, ring, distance) + 1 < nest->lengths[ring])
            (ahead ? to_peer : from_peer)(builder, neighbour(nest, ring, ahead));
}

static struct plan_part piece_of(const struct plan_builder *builder, uint32_t place) {
    if (builder->call->operation == PLAN_ALL_REDUCE)
        return plan_part(builder->bytes, builder->size, place);
    return (struct plan_part){builder->topology->line.ranks[place] * builder->bytes,
                              builder->bytes};
}

/* Leaves the step open that finishes this rank's own piece. */
static void reduce(struct plan_builder *builder, const struct nest *nest) {
    for (uint32_t distance = builder->size; distance-- > 0;) {
        struct plan_part piece = piece_of(builder, place_at(nest, distance, true));
        build_step(builder, piece.bytes);
        add_further(builder, nest, distance, false);
        from_input(builder, piece.offset);
        if (distance)
            to_peer(builder, neighbour(nest, ring_taken(nest, distance), true));
    }
    build_finish(builder);
}

/* Begins in the open step that has this rank's own piece. */
static void gather(struct plan_builder *builder, const struct nest *nest) {
    add_further(builder, nest, 0, true);
    for (uint32_t distance = 1; distance < builder->size; distance++) {
        struct plan_part piece = piece_of(builder, place_at(nest, distance, false));
        build_step(builder, piece.bytes);
        from_peer(builder, neighbour(nest, ring_taken(nest, distance), false));
        to_output(builder, piece.offset);
        add_further(builder, nest, distance, true);
    }
}

void plan_nested(struct plan_builder *builder) {
    enum plan_operation operation = builder->call->operation;
    struct nest nest = nest_of(builder->topology, builder->rank);
    build_lane(builder, piece_of(builder, 0).bytes);
    if (operation == PLAN_ALL_GATHER) {
        build_step(builder, builder->bytes);
        from_input(builder, 0);
    } else {
        reduce(builder, &nest);
    }
    if (operation == PLAN_REDUCE_SCATTER) {
        to_output(builder, 0);
        return;
    }
    if (operation == PLAN_ALL_REDUCE || !builder->call->in_place)
        to_output(builder, piece_of(builder, nest.place).offset);
    gather(builder, &nest);
}

static uint32_t passes_of(const struct plan_cost *cost) {
    return cost->operation == PLAN_ALL_REDUCE ? 2 : 1;
}

static void count_traffic(struct plan_cost *cost) {
    float share = passes_of(cost) == 2 ? 1 / (float)cost->size : 1;
    for (uint32_t rank = 0; rank < cost->size; rank++) {
        struct nest nest = nest_of(cost->topology, rank);
        for (uint32_t ring = 0; ring < nest.rings; ring++) {
            uint32_t turns = cost->size / (nest.strides[ring] * nest.lengths[ring]);
            cost_add_stream(cost, rank, neighbour(&nest, ring, true),
                            passes_of(cost) * turns * (nest.lengths[ring] - 1), share);
        }
    }
}

bool plan_nested_path(struct plan_cost *cost) {
    struct nest nest = nest_of(cost->topology, 0);
    if (nest.rings < 2)
        return false;
    cost->count = count_traffic;
    for (uint32_t distance = 1; distance < cost->size; distance++)
        for (uint32_t pass = 0; pass < passes_of(cost); pass++)
            cost_add_hop(cost, 0, neighbour(&nest, ring_taken(&nest, distance), true), 1);
    return true;
}
