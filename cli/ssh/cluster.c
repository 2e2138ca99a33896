/* The nodes that `braid up` remembered, and which of them a login has led to. */
#include "ssh/private.h"

#include <string.h>

static const char *add_nodes(struct remote *remote, const struct cluster *cluster) {
    ARRAY_EACH (entry, cluster->nodes) {
        const char *why;
        struct remote_node *node = remote_add(remote, entry->host, &why);
        if (!node)
            return why;
        node->name = cluster_name_of(entry);
        node->slots = 1;
        node->port = (uint16_t)entry->port;
        node->known = entry;
        node->recalled = true;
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
        cli_say("cannot use %s: %s; mend it, or give --hosts, and `braid up` will write it again",
                cluster_file_path(), why);
    else if (remote->cluster.ignored.count)
        cli_say("warning: %s has fields that mean nothing to this braid: %s", cluster_file_path(),
                texts_join(remote->cluster.ignored, ", "));
    return !why;
}

int remote_choose(struct remote *remote) {
    if (!remote_leave_sudo(remote) || (!remote->count && !remote_cluster_recall(remote)))
        return CLI_FAULT;
    return remote->count ? CLI_OK
                         : CLI_FAIL(CLI_USAGE, "no cluster is remembered; give --hosts or "
                                               "--hostfile, or run `braid up` first");
}

static bool is_called(const struct cluster_node *entry, const char *name) {
    return strcasecmp(remote_without_user(entry->host), name) == 0 ||
           strcasecmp(cluster_name_of(entry), name) == 0;
}

void remote_cluster_match(struct remote *remote) {
    if (remote->rsh || remote->cluster.rsh)
        return;
    REMOTE_EACH (node, remote) {
        if (node->known || node->local || node->logged_in || node->way.alias)
            continue;
        ARRAY_EACH (entry, remote->cluster.nodes)
            if (entry->port == node->port && is_called(entry, remote_without_user(node->host)))
                node->known = entry;
    }
}

/* In a file of release 0.1.0, a name such as "localhost" may lead to another of the nodes. */
static const char *check_without_identity(struct remote *remote, const struct remote_node *node) {
    REMOTE_EACH (other, remote)
        if (node->recalled && other != node && other->logged_in &&
            cluster_is_loopback(remote_without_user(node->host)) &&
            schema_equal(&identity_schema, &other->identity, &node->identity))
            return cli_format("here %s means %s", node->name, other->name);
    return NULL;
}

const char *remote_cluster_check(struct remote *remote, struct remote_node *node) {
    const struct cluster_node *meant = node->known;
    const struct cluster_node *found = cluster_find(&remote->cluster, &node->identity);
    enum remote_trust trust = node->way.trust;
    if (meant && !meant->identity.hostname)
        return check_without_identity(remote, node);
    if (!meant || found == meant) {
        node->known = found;
        return NULL;
    }
    /* Its key is new, and the user has vouched for that. */
    bool vouched = !found && trust != REMOTE_TRUST_PINNED;
    if (vouched && (identity_shares_hardware(&meant->identity, &node->identity) ||
                    strcmp(meant->identity.hostname, node->identity.hostname) == 0)) {
        if (!remote->enrolling && !remote->hushed && !remote->rsh)
            cli_say("%s has new host keys; run `braid up`, so that every node learns them",
                    node->name);
        return NULL;
    }
    /* What --rsh reaches, such as a pod, may be made anew under the same name. */
    if (vouched && trust == REMOTE_TRUST_USUAL && node->recalled)
        return NULL;
    if (!node->recalled && (trust == REMOTE_TRUST_USUAL || (vouched && remote->enrolling))) {
        node->known = found;
        return NULL;
    }
    return cli_format("the machine at %s is %s", remote_way_text(&node->way, node->host),
                      found ? cluster_name_of(found)
                            : cli_format("another, called %s", node->identity.hostname));
}
