/* All-reduce in rounds. The ranks' places are numbers of mixed radix; in each round, those that
 * differ only in one digit exchange their sums, and all reduce them in the order of that digit. A
 * single round is the one-shot all-reduce, and radix 2 is recursive doubling.
 *
 * With `scatters`, the first round is a reduce-scatter and one more gathers at the end, so that the
 * rounds between carry only a part: recursive halving, with all its halvings made at once. With no
 * rounds between, that is the two-shot all-reduce.
 *
 * Ranks beyond the product of the radices are guests. They cost no round: a guest sends to every
 * member of a first group, and hears from every member of a last. */
#include "plan/algorithms/algorithms.h"

enum { ROUNDS_MAX = 10, WIDE_RADIX = 8, HALVED_RADIX = 4 };
_Static_assert(1 << ROUNDS_MAX >= PLAN_RANKS_MAX, "doubling reaches every rank");

struct shape {
    const struct plan_topology *topology;
    bool scatters;
    uint32_t rounds, members; /* 0 rounds where the variant does not apply */
    uint32_t radices[ROUNDS_MAX], strides[ROUNDS_MAX];
};

static void add_round(struct shape *shape, uint32_t radix) {
    shape->radices[shape->rounds] = radix;
    shape->strides[shape->rounds++] = shape->members;
    shape->members *= radix;
}

/* The fewest rounds of radices up to `most`, nearly equal, whose product comes close to `count`. */
static void add_rounds(struct shape *shape, uint32_t count, uint32_t most) {
    uint32_t radices[ROUNDS_MAX], rounds = 0;
    for (uint32_t reach = 1; reach < count && 2U << rounds <= count; reach *= most)
        radices[rounds++] = 2;
    for (uint32_t product = 1U << rounds, i = 0; rounds; i = (i + 1) % rounds) {
        product += product / radices[i];
        if (product > count || radices[i] == most)
            break;
        radices[i]++;
    }
    for (uint32_t i = 0; i < rounds; i++)
        add_round(shape, radices[i]);
}

static struct shape shape_of(const struct plan_topology *topology, uint32_t variant) {
    uint32_t size = topology->size, mates = topology->host_size;
    struct shape shape = {topology, variant == BUTTERFLY_TWO_SHOT || variant == BUTTERFLY_HALVING,
                          .members = 1};
    if (variant == BUTTERFLY_ONE_SHOT || variant == BUTTERFLY_TWO_SHOT) {
        if (size <= PLAN_FAN_MAX)
            add_round(&shape, size);
    } else if (variant == BUTTERFLY_HALVING && size >= 4) {
        /* If it can, the round with the most bytes stays within each host. */
        bool by_host = mates > 1 && mates <= WIDE_RADIX && mates < size;
        add_round(&shape, by_host ? mates : MIN(size / 2, WIDE_RADIX));
        add_rounds(&shape, size / shape.members, HALVED_RADIX);
    } else if (size >= 4) {
        add_rounds(&shape, size, variant == BUTTERFLY_DOUBLING ? 2 : MIN(size / 2, WIDE_RADIX));
    }
    return shape;
}

/* A single round reduces in rank order. More follow the line, which keeps hosts together. */
static uint32_t rank_at(const struct shape *shape, uint32_t place) {
    return shape->rounds > 1 ? shape->topology->line.ranks[place] : place;
}

/* The ranks that exchange in one round, as one of them or one of their guests sees them. */
struct group {
    uint32_t count, digit; /* a guest's digit is `count` */
    uint32_t members[PLAN_FAN_MAX];
    uint32_t guest_count, guests[PLAN_FAN_MAX];
};

static void find_group(const struct shape *shape, uint32_t place, uint32_t round,
                       struct group *group) {
    uint32_t radix = shape->radices[round], stride = shape->strides[round];
    uint32_t groups = shape->members / radix;
    bool guest = place >= shape->members;
    uint32_t index = guest ? (place - shape->members) % groups
                           : place / (stride * radix) * stride + place % stride;
    uint32_t first = index / stride * stride * radix + index % stride;
    group->count = radix;
    group->digit = guest ? radix : place / stride % radix;
    for (uint32_t digit = 0; digit < radix; digit++)
        group->members[digit] = rank_at(shape, first + digit * stride);
    group->guest_count = 0;
    for (uint32_t at = shape->members + index; at < shape->topology->size; at += groups)
        group->guests[group->guest_count++] = rank_at(shape, at);
}

/* The digit of the i-th of the others. Each member starts with a different one. */
static uint32_t other_digit(const struct group *group, uint32_t i) {
    uint32_t digit = group->digit + 1 + i;
    return digit % group->count;
}

static uint32_t others_of(const struct group *group) {
    return group->count - (group->digit < group->count);
}

static void to_group(struct plan_builder *builder, const struct group *group, bool guests_too) {
    for (uint32_t i = 0; i < others_of(group); i++)
        to_peer(builder, group->members[other_digit(group, i)]);
    for (uint32_t i = 0; guests_too && i < group->guest_count; i++)
        to_peer(builder, group->guests[i]);
}

static void send_inputs(struct plan_builder *builder, const struct shape *shape,
                        const struct group *group) {
    if (!shape->scatters && builder->size > 1) {
        build_step(builder, builder->bytes);
        from_input(builder, 0);
        to_group(builder, group, false);
    }
    for (uint32_t i = 0; shape->scatters && i < others_of(group); i++) {
        struct plan_part part = plan_part(builder->bytes, group->count, other_digit(group, i));
        build_step(builder, part.bytes);
        from_input(builder, part.offset);
        to_peer(builder, group->members[other_digit(group, i)]);
    }
}

/* Between rounds, the sum so far waits in the output. */
static void reduce_round(struct plan_builder *builder, const struct group *group, uint32_t round,
                         struct plan_part part) {
    build_step(builder, part.bytes);
    for (uint32_t digit = 0; digit < group->count; digit++) {
        if (digit == group->digit && round > 0)
            from_output(builder, part.offset);
        else
            from_rank(builder, group->members[digit], part.offset);
    }
    for (uint32_t i = 0; round == 0 && i < group->guest_count; i++)
        from_peer(builder, group->guests[i]);
    to_output(builder, part.offset);
}

static void gather_parts(struct plan_builder *builder, const struct group *group) {
    for (uint32_t i = others_of(group); i-- > 0;) {
        struct plan_part part = plan_part(builder->bytes, group->count, other_digit(group, i));
        build_step(builder, part.bytes);
        from_peer(builder, group->members[other_digit(group, i)]);
        to_output(builder, part.offset);
    }
}

void plan_butterfly(struct plan_builder *builder) {
    struct shape shape = shape_of(builder->topology, builder->variant);
    uint32_t place =
        shape.rounds > 1 ? builder->topology->line.places[builder->rank] : builder->rank;
    struct group first, later;
    find_group(&shape, place, 0, &first);
    struct plan_part own = {0, builder->bytes};
    if (shape.scatters)
        own = plan_part(builder->bytes, first.count, first.digit);
    build_lane(builder,
               shape.scatters ? plan_part(builder->bytes, first.count, 0).bytes : own.bytes);
    send_inputs(builder, &shape, &first);
    if (place < shape.members) {
        reduce_round(builder, &first, 0, own);
        for (uint32_t round = 1; round < shape.rounds; round++) {
            find_group(&shape, place, round, &later);
            to_group(builder, &later, !shape.scatters && round + 1 == shape.rounds);
            reduce_round(builder, &later, round, own);
        }
        build_finish(builder);
        if (shape.scatters)
            to_group(builder, &first, true);
    } else if (!shape.scatters) {
        find_group(&shape, place, shape.rounds - 1, &later);
        reduce_round(builder, &later, shape.rounds - 1, own);
        build_finish(builder);
    }
    if (shape.scatters)
        gather_parts(builder, &first);
}

static void add_slowest_hop(struct plan_cost *cost, const struct shape *shape, uint32_t round) {
    uint32_t from = 0, to = 0;
    float slowest = -1;
    for (uint32_t place = 0; place < (round ? shape->members : cost->size); place++) {
        struct group group;
        find_group(shape, place, round, &group);
        for (uint32_t i = 0; i < others_of(&group); i++) {
            uint32_t rank = rank_at(shape, place), other = group.members[other_digit(&group, i)];
            if (network_pair(cost->network, rank, other)->latency <= slowest)
                continue;
            slowest = network_pair(cost->network, rank, other)->latency;
            from = rank;
            to = other;
        }
    }
    if (from != to)
        cost_add_hop(cost, from, to, shape->radices[round] - 1);
}

bool plan_butterfly_path(struct plan_cost *cost) {
    struct shape shape = shape_of(cost->topology, cost->variant);
    for (uint32_t round = 0; round < shape.rounds; round++)
        add_slowest_hop(cost, &shape, round);
    if (shape.rounds && shape.scatters)
        add_slowest_hop(cost, &shape, 0);
    cost->keeps_order = shape.rounds == 1;
    return shape.rounds;
}
