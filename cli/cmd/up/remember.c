/* The cluster file, on this machine and on every node. */
#include "cmd/up/up.h"

#include "cluster/file.h"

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

static bool store_here(const char *text) {
    const char *why = cluster_file_store(text);
    return !why || CLI_FAIL(false, "%s", why);
}

bool up_remember(struct up *up) {
    static const char doing[] = "Remembering the cluster";
    const struct remote *remote = &up->map.remote;
    struct cluster before;
    struct cluster cluster = {.rsh = remote->rsh};
    (void)cluster_file_load(&before);
    for (uint32_t i = 0; i < remote->count; i++) {
        struct cluster_node node = map_remember(&up->map.nodes[i]);
        node.address = up->changes[i].plan.address;
        node.leaf = leaf_of(up, &before, &up->map.nodes[i]);
        *ARRAY_ADD(cluster.nodes) = node;
    }
    /* Every file is read before any is written, since some may be one and the same. */
    up->old_cluster_here.text = cluster_file_text();
    up->recalled =
        up_ask(up, doing, false, BARE_REQUEST("recall"), &cluster_text_schema, up->old_clusters);
    const char *text = cluster_to_text(cluster);
    return up->recalled && store_here(text) &&
           up_tell(up, doing, false, REQUEST("remember", cluster_text, text));
}

bool up_remember_as_before(struct up *up) {
    if (!up->recalled)
        return true;
    EACH_NODE (node, &up->map)
        node->remote->request =
            remote_request("remember", &cluster_text_schema, &up->old_clusters[node->index]);
    bool here = store_here(up->old_cluster_here.text);
    return up_tell(up, "Putting everything back", false, EACH_ITS_OWN) && here;
}

bool up_forget(struct up *up) {
    bool here = store_here(NULL);
    return up_tell(up, "Forgetting the cluster", false, REQUEST("remember", cluster_text, NULL)) &&
           here;
}
