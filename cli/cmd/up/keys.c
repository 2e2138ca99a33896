/* The cluster key, and ssh between every pair of nodes. Nodes are asked one after another, since
 * they may share a home folder. */
#include "cmd/up/up.h"

#include <fnmatch.h>
#include <sodium.h>
#include <string.h>

#define KEY_START "braid-key-1 "
enum { KEY_BYTES = 32, PAIRS_TRIED_UP_TO = 8 };

static bool ask_one(struct up *up, const struct map_node *node, json_t *request,
                    const struct schema *schema, void *replies) {
    node->remote->request = request;
    return up_ask(up, "Sharing keys", false, EACH_ITS_OWN, schema, replies);
}

static bool is_key(const char *text) {
    return cli_starts_with(text, KEY_START) &&
           strspn(text + strlen(KEY_START), "0123456789abcdefABCDEF") == 2 * KEY_BYTES &&
           strcmp(text + strlen(KEY_START) + 2 * KEY_BYTES, "\n") == 0;
}

static const char *make_key(void) {
    uint8_t bytes[KEY_BYTES];
    randombytes_buf(bytes, sizeof bytes);
    return cli_format(KEY_START "%s\n", cli_hex(bytes, sizeof bytes));
}

/* ssh's files have no quoting for anything else. */
static bool is_plain(const char *name) {
    return *name && fnmatch("*[!A-Za-z0-9._:-]*", name, 0) != 0 && *name != '-';
}

/* On another node, such a name means that node. */
static bool is_loopback(const char *name) {
    return fnmatch("@(localhost|localhost.*|127.+([0-9.])|::1)", name, FNM_EXTMATCH) == 0;
}

static void add_name(struct texts *names, const char *name) {
    if (name && is_plain(name) && !is_loopback(name))
        (void)ARRAY_PUT(*names, name);
}

static struct ssh_peer describe_peer(struct up *up, struct map_node *node,
                                     const struct keys_reply *keys) {
    const struct inventory *inventory = &node->inventory;
    struct ssh_peer peer = {.name =
                                is_plain(node->name) && !is_loopback(node->name) ? node->name : "",
                            .address = inventory->management,
                            .port = inventory->ssh_port ? inventory->ssh_port : 22,
                            .public_key = keys->public_key,
                            .host_keys = keys->host_keys};
    add_name(&peer.names, node->name);
    add_name(&peer.names, inventory->hostname);
    add_name(&peer.names, inventory->management);
    add_name(&peer.names, up->changes[node->index].plan.address);
    add_name(&peer.names, up_address_of(up, node));
    HALVES_OF (half, node) {
        const struct device_state *state = up_state_of(up, half);
        if (state)
            ARRAY_EACH (address, state->addresses)
                add_name(&peer.names, subnet_address_text(subnet_parse(*address)));
    }
    return peer;
}

/* Whether a node trusts one that is no longer of the cluster, and which knows the cluster key. */
static bool has_lost_a_node(const struct trust_request *trust, struct texts trusted) {
    ARRAY_EACH (line, trusted) {
        bool stays = false;
        ARRAY_EACH (peer, trust->peers)
            stays |= cli_starts_with(*line, cli_format("%s ", peer->public_key));
        if (!stays)
            return true;
    }
    return false;
}

bool up_share_keys(struct up *up, bool dry) {
    struct keys_request ask = {.ssh = !up->map.remote.rsh, .dry = dry};
    struct trust_request trust = {.dry = dry};
    struct texts trusted = {0};
    EACH_NODE (node, &up->map) {
        struct keys_reply replies[REMOTE_NODES_MAX];
        const struct keys_reply *keys = &replies[node->index];
        if (!ask_one(up, node, remote_request("keys", &keys_request_schema, &ask),
                     &keys_reply_schema, replies))
            return false;
        if (!trust.cluster_key && is_key(keys->cluster_key))
            trust.cluster_key = keys->cluster_key;
        if (!ask.ssh)
            continue;
        struct ssh_peer *peer = ARRAY_ADD(trust.peers);
        *peer = describe_peer(up, node, keys);
        ARRAY_EACH (line, keys->trusted)
            (void)ARRAY_PUT(trusted, *line);
        if (*keys->public_key)
            continue;
        /* A dry run makes no key, and must still show that the other nodes gain one. */
        peer->public_key = cli_format("ssh-ed25519 new-%u", node->index);
        ARRAY_PUT(up->changes[node->index].files, "~/.ssh/braid_ed25519")->value = "write";
        ARRAY_PUT(up->changes[node->index].files, "~/.ssh/braid_ed25519.pub")->value = "write";
    }
    if (!trust.cluster_key || up->retiring || has_lost_a_node(&trust, trusted))
        trust.cluster_key = make_key();
    EACH_NODE (node, &up->map) {
        struct trust_reply replies[REMOTE_NODES_MAX];
        if (!ask_one(up, node, remote_request("trust", &trust_request_schema, &trust),
                     &trust_reply_schema, replies))
            return false;
        up_list(&up->changes[node->index], replies[node->index].files, (struct pairs){0});
    }
    return true;
}

/* The network is of use without them, so a failure is only told. */
void up_try_logins(struct up *up) {
    struct remote *remote = &up->map.remote;
    if (remote->rsh)
        return;
    EACH_NODE (node, &up->map) {
        const char *line = "";
        for (uint32_t step = 1; step < MIN(remote->count, PAIRS_TRIED_UP_TO); step++)
            line = cli_format(
                "%sssh -n -oBatchMode=yes -oConnectTimeout=5 -oControlPath=none -- %s true && ",
                line, cli_quote(remote->nodes[(node->index + step) % remote->count].host));
        node->remote->task = (struct remote_task){.line = cli_format("%strue", line)};
    }
    remote_run_all(remote, "Trying ssh between the nodes", 60 * SECOND);
    EACH_NODE (node, &up->map)
        if (node->remote->task.status != 0)
            cli_say("%s cannot yet log in to every other node: %s", node->name,
                    remote_task_complaint(&node->remote->task));
}
