/* The cluster file, on this machine and on every node. */
#include "cmd/up/up.h"

#include <string.h>

/* A run that does not wait for the switches may hear some by chance, so it keeps what was known. */
static const char *leaf_of(const struct up *up, const struct cluster *before,
                           const struct map_node *node) {
    if (!up->listen_seconds)
        return cluster_leaf_of(before, node->remote->host);
    for (uint32_t i = 0; i < node->half_count; i++)
        if (*node->halves[i].switch_name)
            return node->halves[i].switch_name;
    return NULL;
}

static bool store_here(const struct up *up, const char *text) {
    const char *why = up->other_cluster_here ? NULL : cluster_file_store(text);
    return !why || CLI_FAIL(false, "%s", why);
}

/* The nodes that stay after others have left are remembered as they were. */
static const char *text_for(struct up *up) {
    const struct remote *remote = &up->map.remote;
    struct cluster before;
    struct cluster cluster = {.rsh = remote->rsh};
    (void)cluster_file_load(&before);
    for (uint32_t i = 0; i < remote->count; i++) {
        const struct map_node *node = &up->map.nodes[i];
        struct cluster_node entry = up->retiring ? *node->remote->known : map_remember(node);
        if (!node->remote->fault)
            entry.address = up_address_of(up, node);
        if (!up->retiring)
            entry.leaf = leaf_of(up, &before, node);
        *ARRAY_ADD(cluster.nodes) = entry;
    }
    return cluster_to_text(cluster);
}

static bool recall(struct up *up) {
    return up_ask(up, "Reading the cluster", false, BARE_REQUEST("recall"), &cluster_text_schema,
                  up->old_clusters);
}

bool up_list_remembering(struct up *up) {
    const char *text = text_for(up);
    bool network = false;
    if (!recall(up))
        return false;
    up->only_remembers = true;
    EACH_NODE (node, &up->map) {
        network |= up->changes[node->index].network;
        up->only_remembers &= !up_does_anything(&up->changes[node->index]);
    }
    EACH_NODE (node, &up->map) {
        const struct cluster_text *old = &up->old_clusters[node->index];
        if (network || !old->text || strcmp(old->text, text) != 0)
            ARRAY_PUT(up->changes[node->index].files, old->path)->value =
                old->text ? "edit" : "write";
    }
    return true;
}

/* Whether nodes that were left out will need the file. */
static bool stays_for_later(const struct up *up, uint32_t missing) {
    return missing && !up->rest;
}

void up_list_forgetting(struct up *up) {
    if (stays_for_later(up, remote_count_faults(&up->map.remote)) || !recall(up))
        return;
    EACH_NODE (node, &up->map)
        if (up->old_clusters[node->index].text)
            ARRAY_PUT(up->changes[node->index].files, up->old_clusters[node->index].path)->value =
                "remove";
}

static bool tell_nodes(struct up *up, const char *doing, const char *text) {
    return up_tell(up, doing, false, REQUEST("remember", cluster_text, .text = text));
}

bool up_remember(struct up *up) {
    /* Every file is read before any is written, since some may be one and the same. */
    up->old_cluster_here.text = cluster_file_text();
    up->recalled = recall(up);
    const char *text = text_for(up);
    return up->recalled && store_here(up, text) && tell_nodes(up, "Remembering the cluster", text);
}

bool up_remember_as_before(struct up *up) {
    if (!up->recalled)
        return true;
    EACH_NODE (node, &up->map)
        node->remote->request =
            remote_request("remember", &cluster_text_schema, &up->old_clusters[node->index]);
    bool here = store_here(up, up->old_cluster_here.text);
    return up_tell(up, "Putting everything back", false, EACH_ITS_OWN) && here;
}

bool up_forget(struct up *up, uint32_t missing) {
    static const char doing[] = "Forgetting the cluster";
    if (stays_for_later(up, missing))
        return true;
    if (!up->rest) {
        bool here = store_here(up, NULL);
        return tell_nodes(up, doing, NULL) && here;
    }
    /* The file that goes may be this machine's, or one that the rest share. */
    const char *text = text_for(up->rest);
    return tell_nodes(up, doing, NULL) && tell_nodes(up->rest, doing, text) &&
           (!missing || store_here(up, text));
}
