/* All-reduce on several leaf switches, of any sizes, in few hops. Each part is summed round a ring
 * within each leaf; its owners, one in each leaf, sum it on a binary tree; and it goes round the
 * rings again. Each part's tree is turned one leaf further, which evens out the uplinks. */
#include "plan/algorithms/algorithms.h"

struct role {
    const struct plan_topology *topology;
    uint32_t leaf, length, index; /* within its leaf */
    uint32_t parts;               /* the first ranks of each leaf own one each */
};

static uint32_t leaf_length(const struct plan_topology *topology, uint32_t leaf) {
    return (uint32_t)(topology->leaf_starts[leaf + 1] - topology->leaf_starts[leaf]);
}

static struct role role_of(const struct plan_topology *topology, uint32_t rank) {
    uint32_t place = topology->line.places[rank];
    struct role role = {topology, .parts = topology->size};
    for (uint32_t leaf = 0; leaf < topology->leaf_count; leaf++) {
        role.parts = MIN(role.parts, leaf_length(topology, leaf));
        role.leaf = topology->leaf_starts[leaf] <= place ? leaf : role.leaf;
    }
    role.length = leaf_length(topology, role.leaf);
    role.index = place - topology->leaf_starts[role.leaf];
    return role;
}

static uint32_t rank_in(const struct role *role, uint32_t leaf, uint32_t index) {
    return role->topology->line.ranks[role->topology->leaf_starts[leaf] + index];
}

/* Once round the leaf at most. */
static uint32_t index_ahead(const struct role *role, uint32_t distance) {
    uint32_t index = role->index + distance;
    return index < role->length ? index : index - role->length;
}

static uint32_t mate_ahead(const struct role *role, uint32_t distance) {
    return rank_in(role, role->leaf, index_ahead(role, distance));
}

/* The tree of this rank's part is a heap. */
static uint32_t own_node(const struct role *role) {
    return (role->leaf + role->index) % role->topology->leaf_count;
}

static uint32_t rank_of_node(const struct role *role, uint32_t node) {
    uint32_t count = role->topology->leaf_count;
    return rank_in(role, (node + count - role->index % count) % count, role->index);
}

static void add_children(struct plan_builder *builder, const struct role *role,
                         void (*add)(struct plan_builder *, uint32_t)) {
    uint32_t first = 2 * own_node(role) + 1;
    for (uint32_t node = first; node < MIN(first + 2, role->topology->leaf_count); node++)
        add(builder, rank_of_node(role, node));
}

static void sum_across(struct plan_builder *builder, const struct role *role,
                       struct plan_part part) {
    add_children(builder, role, from_peer);
    if (own_node(role)) {
        uint32_t parent = rank_of_node(role, (own_node(role) - 1) / 2);
        to_peer(builder, parent);
        build_step(builder, part.bytes);
        from_peer(builder, parent);
    } else {
        build_finish(builder);
    }
    to_output(builder, part.offset);
    add_children(builder, role, to_peer);
    if (role->length > 1)
        to_peer(builder, mate_ahead(role, 1));
}

void plan_leaves(struct plan_builder *builder) {
    struct role role = role_of(builder->topology, builder->rank);
    uint32_t before = mate_ahead(&role, role.length - 1), after = mate_ahead(&role, 1);
    build_lane(builder, plan_part(builder->bytes, role.parts, 0).bytes);
    for (uint32_t distance = role.length; distance-- > 0;) {
        if (index_ahead(&role, distance) >= role.parts)
            continue;
        struct plan_part part = plan_part(builder->bytes, role.parts, index_ahead(&role, distance));
        build_step(builder, part.bytes);
        if (distance + 1 < role.length)
            from_peer(builder, before);
        from_input(builder, part.offset);
        if (distance)
            to_peer(builder, after);
        else
            sum_across(builder, &role, part);
    }
    for (uint32_t distance = role.length - 1; distance > 0; distance--) {
        if (index_ahead(&role, distance) >= role.parts)
            continue;
        struct plan_part part = plan_part(builder->bytes, role.parts, index_ahead(&role, distance));
        build_step(builder, part.bytes);
        from_peer(builder, before);
        to_output(builder, part.offset);
        if (distance > 1)
            to_peer(builder, after);
    }
}

bool plan_leaves_path(struct plan_cost *cost) {
    const struct plan_topology *topology = cost->topology;
    if (topology->leaf_count < 2)
        return false;
    cost->stalls = true;
    cost->waits_for_spine = true;
    uint32_t longest = 0;
    for (uint32_t leaf = 1; leaf < topology->leaf_count; leaf++)
        longest = leaf_length(topology, leaf) > leaf_length(topology, longest) ? leaf : longest;
    const uint16_t *ranks = topology->line.ranks, *ring = ranks + topology->leaf_starts[longest];
    for (uint32_t pass = 0; pass < 2; pass++) {
        for (uint32_t i = 1; i < leaf_length(topology, longest); i++)
            cost_add_hop(cost, ring[i - 1], ring[i], 1);
        for (uint32_t count = topology->leaf_count; count > 1; count /= 2)
            cost_add_hop(cost, ranks[0], ranks[topology->leaf_starts[1]], count > 2 ? 2 : 1);
    }
    return true;
}
