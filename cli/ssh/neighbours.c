/* With no list of hosts: walks the cables. Each node pings all on its cables at their IPv6
 * link-local addresses, and ssh reaches a newcomer through the node that heard it. */
#include "ssh/private.h"

#include <string.h>

#define PATIENCE (60 * SECOND)

static bool is_known(json_t *const *surveys, uint32_t count, const char *address) {
    for (uint32_t i = 0; i < count; i++)
        JSON_EACH (device, json_object_get(surveys[i], "devices"))
            if (cli_json_lists(json_object_get(device, "addresses6"), address))
                return true;
    return false;
}

static json_t *ask_one(struct remote *remote, uint32_t index, bool as_root, json_t *request) {
    json_t *requests[REMOTE_NODES_MAX] = {0};
    json_t *replies[REMOTE_NODES_MAX];
    requests[index] = request;
    (void)remote_ask(remote, "Looking along the cables", as_root, requests, replies, PATIENCE);
    return replies[index];
}

/* One at a time, since a node answers at the addresses of both halves. */
static void visit(struct remote *remote, uint32_t from, const char *host, json_t **surveys) {
    const char *why;
    struct remote_node *node = remote_add(remote, host, &why);
    if (!node || node->slots)
        return;
    node->slots = 1;
    node->alias = cli_format("%.*s", (int)strcspn(host, "%"), host);
    node->through = from ? &remote->nodes[from] : NULL;
    (void)remote_connect(remote);
    uint32_t index = (uint32_t)(node - remote->nodes);
    surveys[index] = ask_one(remote, index, false, json_pack("{ss}", "do", "survey"));
    if (surveys[index])
        node->name = cli_text_at(surveys[index], "hostname");
}

static void walk(struct remote *remote, bool raise, json_t **surveys) {
    /* --rsh cannot be told to go through another node. */
    for (uint32_t from = 0; from < (remote->rsh ? 1 : remote->count); from++) {
        const char *address;
        json_t *device;
        bool any_half = false;
        JSON_EACH (one, json_object_get(surveys[from], "devices"))
            any_half |= json_object_get(one, "port") != NULL;
        if (!any_half)
            continue;
        remote_offer_root(remote, "to look along the cables");
        json_t *reply =
            ask_one(remote, from, true, json_pack("{ss sb}", "do", "neighbours", "raise", raise));
        json_object_foreach (json_object_get(reply, "found"), address, device)
            if (json_is_string(device) && !is_known(surveys, remote->count, address))
                visit(remote, from, cli_format("%s%%%s", address, json_string_value(device)),
                      surveys);
    }
}

/* The cables are about to be tried or changed, so the logins move to the management network. */
static void move_to_management(struct remote *remote, json_t *const *surveys) {
    for (uint32_t i = 0; i < remote->count; i++)
        if (!remote->nodes[i].fault && !*cli_text_at(surveys[i], "management"))
            return;
    for (uint32_t i = remote->count; i-- > 0;) {
        struct remote_node *node = &remote->nodes[i];
        if (!node->fault)
            node->host = cli_text_at(surveys[i], "management");
        if (node->fault || node->local || remote->rsh)
            continue;
        for (struct remote_agent *agent = node->agents; agent < node->agents + 2; agent++)
            if (agent->process.pid)
                (void)remote_reap(&agent->process, PATIENCE);
        remote_hang_up(remote, node);
        node->through = NULL;
        node->logged_in = false;
        node->passwords_tried = 0;
    }
    (void)remote_connect(remote);
}

int remote_gather(struct remote *remote, bool raise) {
    json_t *surveys[REMOTE_NODES_MAX] = {0};
    if (!remote->count && !remote_cluster_recall(remote))
        return CLI_FAULT;
    bool searching = !remote->count;
    if (searching)
        remote->nodes[remote->count++] = (struct remote_node){
            .host = "localhost", .name = "localhost", .slots = 1, .local = true};
    (void)remote_connect(remote);
    if (!searching || !(surveys[0] = ask_one(remote, 0, false, json_pack("{ss}", "do", "survey"))))
        return CLI_OK;
    remote->nodes[0].host = remote->nodes[0].name = cli_text_at(surveys[0], "hostname");
    walk(remote, raise, surveys);
    move_to_management(remote, surveys);
    if (remote->count == 1)
        cli_say("no cluster is remembered, and no neighbour answers on a cable, so this is of %s "
                "alone; name the nodes with --hosts",
                remote->nodes[0].name);
    return CLI_OK;
}
