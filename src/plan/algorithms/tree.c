/* Pipelines on a spanning tree, which any graph has. What goes up and what comes down have a lane
 * each, so that both flow at once. A call's root takes the tree as it is, and so needs no new
 * rings. */
#include "plan/algorithms/algorithms.h"

/* A rank's neighbours when the tree hangs from a given root. */
struct node {
    const struct plan_tree *tree;
    bool is_root;
    uint32_t parent;
    uint32_t children[TREE_DEGREE_MAX], child_count;
};

static struct node find_node(const struct plan_tree *tree, uint32_t rank, uint32_t root) {
    struct node node = {tree, rank == root, span_toward(tree, rank, root), .child_count = 0};
    if (tree->parents[rank] != rank && tree->parents[rank] != node.parent)
        node.children[node.child_count++] = tree->parents[rank];
    EACH_CHILD (child, tree, rank)
        if (child != node.parent)
            node.children[node.child_count++] = child;
    return node;
}

static struct node own_node(const struct plan_builder *builder) {
    const struct plan_tree *tree = &builder->topology->trees[builder->variant];
    bool rooted = plan_operation_has_root(builder->call->operation);
    return find_node(tree, builder->rank, rooted ? builder->call->root : tree->ranks[0]);
}

/* Of the calls that have shares. */
static void count_traffic(struct plan_cost *cost) {
    const struct plan_tree *tree = &cost->topology->trees[cost->variant];
    bool gathers = cost->operation == PLAN_ALL_GATHER;
    for (uint32_t place = 1; place < cost->size; place++) {
        uint32_t rank = tree->ranks[place], parent = tree->parents[rank];
        cost_add_stream(cost, rank, parent, gathers ? tree->spans[rank] : cost->size, 1);
        cost_add_stream(cost, parent, rank, gathers ? cost->size - 1 : tree->spans[rank], 1);
    }
}

bool plan_tree_path(struct plan_cost *cost) {
    const struct plan_tree *tree = &cost->topology->trees[cost->variant];
    bool rooted = plan_operation_has_root(cost->operation);
    uint32_t root = rooted ? cost->root : tree->ranks[0];
    /* A tree has a relayed edge only where no other would do. */
    cost->may_relay = true;
    if (!rooted && cost->operation != PLAN_ALL_REDUCE)
        cost->count = count_traffic;
    for (uint32_t rank = span_farthest(tree, root); rank != root;) {
        uint32_t parent = span_toward(tree, rank, root);
        for (uint32_t pass = rooted; pass < 2; pass++)
            cost_add_hop(cost, rank, parent, find_node(tree, parent, root).child_count);
        rank = parent;
    }
    return cost->size > 1;
}

static void to_children(struct plan_builder *builder, const struct node *node, uint32_t except) {
    for (uint32_t i = 0; i < node->child_count; i++)
        if (node->children[i] != except)
            to_peer(builder, node->children[i]);
}

/* At the root, leaves the step without destinations. */
static void reduce_up(struct plan_builder *builder, const struct node *node, uint64_t offset) {
    build_step(builder, builder->bytes);
    from_input(builder, offset);
    for (uint32_t i = 0; i < node->child_count; i++)
        from_peer(builder, node->children[i]);
    if (node->is_root)
        build_finish(builder);
    else
        to_peer(builder, node->parent);
}

void plan_tree_reduce(struct plan_builder *builder) {
    struct node node = own_node(builder);
    build_lane(builder, builder->bytes);
    reduce_up(builder, &node, 0);
    if (node.is_root)
        to_output(builder, 0);
}

void plan_tree_broadcast(struct plan_builder *builder) {
    struct node node = own_node(builder);
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    from_rank(builder, node.parent, 0);
    if (!node.is_root || !builder->call->in_place)
        to_output(builder, 0);
    to_children(builder, &node, builder->rank);
}

void plan_tree_all_reduce(struct plan_builder *builder) {
    struct node node = own_node(builder);
    build_lane(builder, builder->bytes);
    reduce_up(builder, &node, 0);
    if (!node.is_root) {
        /* A single chunk has nothing to overlap with. */
        if (builder->bytes > LINK_SMALL_PAYLOAD)
            build_lane(builder, builder->bytes);
        build_step(builder, builder->bytes);
        from_peer(builder, node.parent);
    }
    to_output(builder, 0);
    to_children(builder, &node, builder->rank);
}

/* The shares go up to the root and down to everyone, all in preorder. */
void plan_tree_all_gather(struct plan_builder *builder) {
    struct node node = own_node(builder);
    const struct plan_tree *tree = node.tree;
    uint32_t rank = builder->rank;
    if (!node.is_root)
        build_lane(builder, builder->bytes);
    for (uint32_t i = 0; !node.is_root && i < tree->spans[rank]; i++) {
        build_step(builder, builder->bytes);
        from_rank(builder, span_toward(tree, rank, tree->ranks[tree->places[rank] + i]), 0);
        to_peer(builder, node.parent);
    }
    build_lane(builder, builder->bytes);
    for (uint32_t place = 0; place < builder->size; place++) {
        uint32_t owner = tree->ranks[place];
        bool stores = owner != rank || !builder->call->in_place;
        if (!stores && !node.child_count)
            continue;
        build_step(builder, builder->bytes);
        from_rank(builder,
                  node.is_root || owner == rank ? span_toward(tree, rank, owner) : node.parent, 0);
        if (stores)
            to_output(builder, owner * builder->bytes);
        to_children(builder, &node, owner);
    }
}

static void to_owner(struct plan_builder *builder, const struct node *node, uint32_t owner) {
    if (owner == builder->rank)
        to_output(builder, 0);
    else
        to_peer(builder, span_toward(node->tree, builder->rank, owner));
}

/* Each share is reduced up to the root, and goes down to its owner. */
void plan_tree_reduce_scatter(struct plan_builder *builder) {
    struct node node = own_node(builder);
    const struct plan_tree *tree = node.tree;
    build_lane(builder, builder->bytes);
    for (uint32_t place = 0; place < builder->size; place++) {
        reduce_up(builder, &node, tree->ranks[place] * builder->bytes);
        if (node.is_root)
            to_owner(builder, &node, tree->ranks[place]);
    }
    if (node.is_root)
        return;
    build_lane(builder, builder->bytes);
    for (uint32_t i = 0; i < tree->spans[builder->rank]; i++) {
        build_step(builder, builder->bytes);
        from_peer(builder, node.parent);
        to_owner(builder, &node, tree->ranks[tree->places[builder->rank] + i]);
    }
}
