/* `braid down` of some of a cluster's nodes. The rest stay a cluster, with a new cluster key. */
#include "cmd/up/up.h"

#include <string.h>

static struct cluster parse_cluster(const char *text) {
    struct cluster cluster;
    const json_t *json = text ? cli_json_keep(json_loads(text, 0, NULL)) : NULL;
    return json && !schema_unpack(&cluster_schema, json, &cluster) ? cluster : (struct cluster){0};
}

/* The first cluster that any of the nodes remembers. */
static struct cluster recall(struct up *up) {
    struct cluster_text texts[REMOTE_NODES_MAX];
    (void)up_ask(up, "Reading the cluster", false, BARE_REQUEST("recall"), &cluster_text_schema,
                 texts);
    for (uint32_t i = 0; i < up->map.remote.count; i++)
        if (parse_cluster(texts[i].text).nodes.count)
            return parse_cluster(texts[i].text);
    return (struct cluster){0};
}

/* A node that does not answer, and one in a file of release 0.1.0, is known by its names alone. */
static bool is_entry_of(const struct cluster *cluster, const struct cluster_node *entry,
                        const struct remote_node *node) {
    if (!node->fault && entry->identity.hostname)
        return cluster_find(cluster, &node->identity) == entry ||
               identity_shares_hardware(&entry->identity, &node->identity);
    const char *name = remote_without_user(node->host);
    return (strcmp(remote_without_user(entry->host), name) == 0 && entry->port == node->port) ||
           (entry->identity.hostname && strcmp(entry->identity.hostname, name) == 0) ||
           ARRAY_FIND(entry->addresses, name);
}

/* The cluster without the nodes that are named, nor those whose hosts are among `aliases`. */
static struct cluster others_of(struct up *leaving, const struct cluster *cluster,
                                struct texts aliases) {
    struct cluster others = {.rsh = cluster->rsh};
    ARRAY_EACH (entry, cluster->nodes) {
        bool leaves = ARRAY_FIND(aliases, entry->host);
        REMOTE_EACH (node, &leaving->map.remote)
            leaves |= is_entry_of(cluster, entry, node);
        if (!leaves)
            *ARRAY_ADD(others.nodes) = *entry;
    }
    return others;
}

static bool connect_to(struct up *rest, const struct up *leaving, struct cluster cluster) {
    struct remote *remote = &rest->map.remote;
    remote_close(remote);
    memset(remote, 0, sizeof *remote);
    remote->rsh = leaving->map.remote.rsh ? leaving->map.remote.rsh : cluster.rsh;
    remote->password = leaving->map.remote.password;
    remote->cluster = cluster;
    remote->remembered = true;
    ARRAY_EACH (entry, cluster.nodes) {
        const char *why;
        struct remote_node *node = remote_add(remote, entry->host, &why);
        if (!node)
            return CLI_FAIL(false, "cannot use the remembered cluster: %s", why);
        node->slots = 1;
        node->port = (uint16_t)entry->port;
        node->name = cluster_name_of(entry);
        node->known = entry;
        node->recalled = true;
    }
    if (remote->count) {
        (void)remote_connect(remote);
        map_read_nodes(&rest->map);
    }
    return true;
}

/* Those of the rest that turn out to be a named node under another name. */
static struct texts find_aliases(struct up *rest, struct up *leaving) {
    struct texts hosts = {0};
    EACH_NODE (node, &rest->map)
        EACH_NODE (other, &leaving->map)
            if (strcmp(node->inventory.identity, other->inventory.identity) == 0)
                *ARRAY_ADD(hosts) = node->remote->host;
    return hosts;
}

/* Connects to those of the cluster that stay. */
static bool split(struct up *rest, struct up *leaving, const struct cluster *cluster) {
    if (!connect_to(rest, leaving, others_of(leaving, cluster, (struct texts){0})))
        return false;
    struct texts aliases = find_aliases(rest, leaving);
    return !aliases.count || connect_to(rest, leaving, others_of(leaving, cluster, aliases));
}

static bool share_a_host(const struct cluster *a, const struct cluster *b) {
    ARRAY_EACH (entry, a->nodes)
        if (ARRAY_FIND(b->nodes, entry->host))
            return true;
    return false;
}

bool up_find_rest(struct up *leaving, struct up *rest) {
    struct remote *remote = &rest->map.remote;
    struct cluster here;
    if (leaving->map.remote.remembered)
        return true;
    (void)cluster_file_load(&here);
    struct cluster cluster = here;
    if (others_of(leaving, &here, (struct texts){0}).nodes.count == here.nodes.count)
        cluster = recall(leaving);
    leaving->other_cluster_here = here.nodes.count && !share_a_host(&here, &cluster);
    if (!split(rest, leaving, &cluster))
        return false;

    /* The nodes that stay know best: a laptop's file, or a node's that was off, may be stale. */
    struct cluster theirs = remote->count ? recall(rest) : (struct cluster){0};
    if (theirs.nodes.count && !schema_equal(&cluster_schema, &theirs, &cluster)) {
        cluster = theirs;
        if (!split(rest, leaving, &cluster))
            return false;
    }
    rest->retiring = remote->count && remote->count < cluster.nodes.count;
    rest->other_cluster_here = leaving->other_cluster_here;
    /* They were retired earlier, while they were off. */
    leaving->other_cluster_here |= remote->count && !rest->retiring;
    return true;
}

bool up_plan_rest(struct up *leaving, struct up *rest) {
    struct remote *remote = &rest->map.remote;
    if (remote_count_faults(remote) && !leaving->skip_missing)
        return CLI_FAIL(false, "the nodes that stay need new keys, and not all of them answer; "
                               "--skip-missing goes on without those");
    REMOTE_EACH (node, &leaving->map.remote)
        if (node->may_sudo && node->sudo_password)
            remote->password = node->sudo_password;
    uint32_t missing = remote_count_faults(remote);
    (void)remote_gain_root(remote, true);
    map_read_nodes(&rest->map);
    if (remote_count_faults(remote) > missing || !up_check_idle(rest) || !up_survey(rest))
        return false;
    EACH_NODE (node, &rest->map)
        if (node->setup.journal_trouble)
            return CLI_FAIL(false, "%s: %s", node->name, node->setup.journal_trouble);
    map_find_cables(&rest->map, false, 0);
    return up_prepare(rest);
}
