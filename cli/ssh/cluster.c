/* The nodes that `braid up` remembered. */
#include "ssh/private.h"

static const char *add_nodes(struct remote *remote, const struct cluster *cluster) {
    ARRAY_EACH (entry, cluster->nodes) {
        const char *why;
        struct remote_node *node = remote_add(remote, entry->host, &why);
        if (!node)
            return why;
        node->slots = 1;
        node->port = (uint16_t)entry->port;
        node->known = entry;
    }
    if (!remote->rsh)
        remote->rsh = cluster->rsh;
    remote->remembered = cluster->nodes.count;
    return NULL;
}

bool remote_cluster_recall(struct remote *remote) {
    const char *why = cluster_file_load(&remote->cluster);
    if (!why)
        why = add_nodes(remote, &remote->cluster);
    if (why)
        cli_say("cannot use %s: %s; give --hosts, and `braid up` will write it again",
                cluster_file_path(), why);
    return !why;
}

int remote_choose(struct remote *remote) {
    if (!remote->count && !remote_cluster_recall(remote))
        return CLI_FAULT;
    return remote->count ? CLI_OK
                         : CLI_FAIL(CLI_USAGE, "no cluster is remembered; give --hosts or "
                                               "--hostfile, or run `braid up` first");
}
