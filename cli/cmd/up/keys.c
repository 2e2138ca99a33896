/* The cluster key, ssh between every pair of nodes, and the remembered cluster. Nodes are asked one
 * after another, since they may share a home folder. */
#include "cmd/up/up.h"

#include <fnmatch.h>
#include <sodium.h>
#include <string.h>

#define KEY_START "braid-key-1 "
enum { KEY_BYTES = 32, PAIRS_TRIED_UP_TO = 8 };

static json_t *ask_one(struct up *up, const struct map_node *node, json_t *request) {
    json_t *requests[REMOTE_NODES_MAX] = {0};
    json_t *replies[REMOTE_NODES_MAX];
    requests[node->index] = request;
    return up_ask(up, "Sharing keys", false, requests, replies) ? replies[node->index] : NULL;
}

static bool is_key(const char *text) {
    return cli_starts_with(text, KEY_START) &&
           strspn(text + strlen(KEY_START), "0123456789abcdefABCDEF") == 2 * KEY_BYTES &&
           strcmp(text + strlen(KEY_START) + 2 * KEY_BYTES, "\n") == 0;
}

static const char *make_key(void) {
    uint8_t bytes[KEY_BYTES];
    char text[2 * KEY_BYTES + 1];
    randombytes_buf(bytes, sizeof bytes);
    return cli_format(KEY_START "%s\n", sodium_bin2hex(text, sizeof text, bytes, sizeof bytes));
}

/* ssh's files have no quoting for anything else. */
static bool is_plain(const char *name) {
    return *name && fnmatch("*[!A-Za-z0-9._:-]*", name, 0) != 0 && *name != '-';
}

static void add_name(json_t *names, const char *name) {
    if (is_plain(name) && !cli_json_lists(names, name) && strcmp(name, "localhost") != 0)
        json_array_append_new(names, json_string(name));
}

static json_t *describe_peer(struct up *up, struct map_node *node, const json_t *keys) {
    const json_t *plan = up->plans[node->index];
    const char *management = cli_text_at(node->survey, "management");
    int64_t port = cli_number_at(node->survey, "ssh_port");
    json_t *names = json_array();
    add_name(names, node->name);
    add_name(names, cli_text_at(node->survey, "hostname"));
    add_name(names, management);
    add_name(names, cli_text_at(plan, "address"));
    HALVES_OF (half, node)
        JSON_EACH (address,
                   json_object_get(json_object_get(json_object_get(plan, "devices"), half->name),
                                   "addresses"))
            add_name(names, subnet_address_text(subnet_parse(json_string_value(address))));
    return json_pack("{ss ss sI so ss sO}", "name", is_plain(node->name) ? node->name : "",
                     "address", management, "port", (json_int_t)(port ? port : 22), "names", names,
                     "public", cli_text_at(keys, "public"), "host_keys",
                     json_object_get(keys, "host_keys"));
}

bool up_share_keys(struct up *up, bool dry) {
    bool ssh = !up->map.remote.rsh;
    json_t *peers = cli_json_keep(json_array());
    const char *key = NULL;
    EACH_NODE (node, &up->map) {
        const json_t *keys =
            ask_one(up, node, json_pack("{ss sb sb}", "do", "keys", "ssh", ssh, "dry", dry));
        if (!keys)
            return false;
        if (!key && is_key(cli_text_at(keys, "cluster_key")))
            key = cli_text_at(keys, "cluster_key");
        if (ssh && !*cli_text_at(keys, "public"))
            cli_set_text(up->files[node->index], "~/.ssh/braid_ed25519", "write");
        if (ssh)
            json_array_append_new(peers, describe_peer(up, node, keys));
    }
    key = key ? key : make_key();
    EACH_NODE (node, &up->map) {
        const json_t *reply = ask_one(up, node,
                                      json_pack("{ss ss sO sb}", "do", "trust", "cluster_key", key,
                                                "peers", peers, "dry", dry));
        if (!reply)
            return false;
        json_object_update(up->files[node->index], json_object_get(reply, "files"));
    }
    return true;
}

/* The network is of use without them, so a failure is only told. */
void up_try_logins(struct up *up) {
    struct remote *remote = &up->map.remote;
    struct remote_task tasks[REMOTE_NODES_MAX] = {0};
    if (remote->rsh)
        return;
    EACH_NODE (node, &up->map) {
        const char *line = "";
        for (uint32_t step = 1; step < MIN(remote->count, PAIRS_TRIED_UP_TO); step++)
            line = cli_format(
                "%sssh -n -oBatchMode=yes -oConnectTimeout=5 -oControlPath=none -- %s true && ",
                line, cli_quote(remote->nodes[(node->index + step) % remote->count].host));
        tasks[node->index].line = cli_format("%strue", line);
    }
    remote_run_all(remote, "Trying ssh between the nodes", tasks, 60 * SECOND);
    EACH_NODE (node, &up->map)
        if (tasks[node->index].status != 0)
            cli_say("%s cannot yet log in to every other node: %s", node->name,
                    remote_task_complaint(&tasks[node->index]));
}

/* A run that does not wait for the switches may hear some by chance, so it keeps what was known. */
static const char *leaf_of(const struct up *up, const json_t *before, struct map_node *node) {
    if (!up->listen_seconds)
        return remote_cluster_leaf(before, node->remote->host);
    HALVES_OF (half, node)
        if (*half->switch_name)
            return half->switch_name;
    return "";
}

/* Every file is read before any is written, since some may be one and the same. */
bool up_remember(struct up *up) {
    json_t *replies[REMOTE_NODES_MAX];
    json_t *before = remote_cluster_load();
    json_t *cluster = remote_cluster_describe(&up->map.remote);
    JSON_EACH (node, json_object_get(cluster, "nodes")) {
        const char *leaf = leaf_of(up, before, &up->map.nodes[node_at]);
        json_object_set(node, "address", json_object_get(up->plans[node_at], "address"));
        if (*leaf)
            cli_set_text(node, "leaf", leaf);
    }
    if (!up_ask_all(up, "Remembering the cluster", false, json_pack("{ss}", "do", "recall"),
                    up->recalled))
        return false;
    up->recalled_here = cli_json_keep(json_pack("{sO?}", "cluster", before));
    const char *why = remote_cluster_store(cluster);
    return why ? CLI_FAIL(false, "%s", why)
               : up_ask_all(up, "Remembering the cluster", false,
                            json_pack("{ss sO}", "do", "remember", "cluster", cluster), replies);
}

bool up_remember_as_before(struct up *up) {
    json_t *requests[REMOTE_NODES_MAX] = {0};
    json_t *replies[REMOTE_NODES_MAX];
    if (!up->recalled_here)
        return true;
    EACH_NODE (node, &up->map)
        requests[node->index] = json_pack("{ss sO?}", "do", "remember", "cluster",
                                          json_object_get(up->recalled[node->index], "cluster"));
    const char *why = remote_cluster_store(json_object_get(up->recalled_here, "cluster"));
    return up_ask(up, "Putting everything back", false, requests, replies) &&
           (!why || CLI_FAIL(false, "%s", why));
}
