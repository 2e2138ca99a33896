/* With no list of hosts: walks the cables. Each node pings all on its cables at their IPv6
 * link-local addresses, and ssh reaches a newcomer through the node that heard it. */
#include "ssh/private.h"

#include <string.h>

#include "cluster/inventory.h"
#include "cluster/probe.h"

#define PATIENCE (60 * SECOND)

static bool is_known(const struct inventory *inventories, uint32_t count, const char *address) {
    for (uint32_t i = 0; i < count; i++)
        ARRAY_EACH (device, inventories[i].devices)
            if (inventory_has_address(device, address))
                return true;
    return false;
}

static void *ask_one(struct remote *remote, uint32_t index, bool as_root, json_t *request,
                     const struct schema *schema) {
    remote->nodes[index].request = request;
    char *replies =
        remote_call(remote, "Looking along the cables", as_root, EACH_ITS_OWN, schema, PATIENCE);
    return replies + index * schema->size;
}

static bool read_inventory(struct remote *remote, uint32_t index, struct inventory *inventories) {
    inventories[index] = *(struct inventory *)ask_one(remote, index, false,
                                                      BARE_REQUEST("inventory"), &inventory_schema);
    if (!inventories[index].hostname)
        return false;
    if (remote->nodes[index].local || remote->nodes[index].alias)
        remote->nodes[index].name = inventories[index].hostname;
    return true;
}

/* One at a time, since a node answers at the addresses of both halves. */
static void visit(struct remote *remote, uint32_t from, const char *host,
                  struct inventory *inventories) {
    const char *why;
    struct remote_node *node = remote_add(remote, host, &why);
    if (!node || node->slots)
        return;
    node->slots = 1;
    node->alias = cli_format("%.*s", (int)strcspn(host, "%"), host);
    node->through = from ? &remote->nodes[from] : NULL;
    (void)remote_connect(remote);
    (void)read_inventory(remote, (uint32_t)(node - remote->nodes), inventories);
}

static void walk(struct remote *remote, bool raise, bool by_sudo, struct inventory *inventories) {
    /* --rsh cannot be told to go through another node. */
    for (uint32_t from = 0; from < (remote->rsh ? 1 : remote->count); from++) {
        bool any_half = false;
        ARRAY_EACH (device, inventories[from].devices)
            any_half |= device->is_half;
        if (!any_half)
            continue;
        if (by_sudo)
            remote_offer_root(remote, "to look along the cables");
        const struct neighbour_report *report =
            ask_one(remote, from, true, REQUEST("neighbours", neighbour_request, raise),
                    &neighbour_report_schema);
        ARRAY_EACH (found, report->found)
            if (!is_known(inventories, remote->count, found->name))
                visit(remote, from, cli_format("%s%%%s", found->name, found->value), inventories);
    }
}

void remote_explore(struct remote *remote) {
    struct inventory *inventories = cli_new(REMOTE_NODES_MAX, sizeof *inventories);
    for (uint32_t i = 0; i < remote->count; i++)
        (void)read_inventory(remote, i, inventories);
    walk(remote, false, false, inventories);
}

/* The cables are about to be tried or changed, so the logins move to the management network. */
static void move_to_management(struct remote *remote, const struct inventory *inventories) {
    for (uint32_t i = 0; i < remote->count; i++)
        if (!remote->nodes[i].fault && !*inventories[i].management)
            return;
    for (uint32_t i = remote->count; i-- > 0;) {
        struct remote_node *node = &remote->nodes[i];
        if (!node->fault)
            node->host = inventories[i].management;
        if (node->fault || node->local || remote->rsh)
            continue;
        for (struct remote_process *agent = node->agents; agent < node->agents + 2; agent++)
            if (agent->pid)
                (void)remote_reap(agent, PATIENCE);
        remote_hang_up(remote, node);
        node->through = NULL;
        node->logged_in = false;
        node->passwords_tried = 0;
    }
    (void)remote_connect(remote);
}

int remote_gather(struct remote *remote, bool raise) {
    static struct inventory inventories[REMOTE_NODES_MAX];
    if (!remote->count && !remote_cluster_recall(remote))
        return CLI_FAULT;
    bool searching = !remote->count;
    if (searching)
        remote->nodes[remote->count++] = (struct remote_node){
            .host = "localhost", .name = "localhost", .slots = 1, .local = true};
    (void)remote_connect(remote);
    if (!searching || !read_inventory(remote, 0, inventories))
        return CLI_OK;
    remote->nodes[0].host = inventories[0].hostname;
    walk(remote, raise, true, inventories);
    move_to_management(remote, inventories);
    if (remote->count == 1)
        cli_say("no cluster is remembered, and no neighbour answers on a cable, so this is of %s "
                "alone; name the nodes with --hosts",
                remote->nodes[0].name);
    return CLI_OK;
}
