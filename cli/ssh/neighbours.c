/* Finds nodes by walking the cables. Each node pings all on its cables at their IPv6 link-local
 * addresses, and ssh reaches a newcomer through the node that heard it. */
#include "ssh/private.h"

#include <string.h>

#include "cluster/inventory.h"
#include "cluster/probe.h"

#define PATIENCE (60 * SECOND)
enum { HALVES_IN_A_PORT = 2 };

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
    return inventories[index].hostname;
}

static struct inventory *read_inventories(struct remote *remote) {
    struct inventory *inventories = cli_new(REMOTE_NODES_MAX, sizeof *inventories);
    const struct inventory *replies =
        remote_call(remote, "Looking at the nodes", false, BARE_REQUEST("inventory"),
                    &inventory_schema, PATIENCE);
    return memcpy(inventories, replies, remote->count * sizeof *inventories);
}

/* One at a time, since a node answers at the addresses of both halves. Returns whether it let us
 * in. */
static bool visit(struct remote *remote, const struct remote_node *from, const struct pair *found,
                  struct inventory *inventories) {
    const char *why;
    struct remote_node *node =
        remote_add(remote, cli_format("%s%%%s", found->name, found->value), &why);
    if (!node || node->slots)
        return false;
    uint32_t index = (uint32_t)(node - remote->nodes);
    node->slots = 1;
    node->way = (struct remote_way){.on_fabric = true,
                                    .through = from->way.socket,
                                    .neighbour = from->name,
                                    .alias = found->name};
    (void)remote_connect(remote);
    if (!read_inventory(remote, index, inventories))
        return false;
    node->name = inventories[index].hostname;
    if (remote_find_double(remote, node))
        remote_remove(remote, node);
    return true;
}

static int64_t port_of(const struct inventory *inventory, const struct pair *found) {
    const struct inventory_device *device = ARRAY_FIND(inventory->devices, found->value);
    return device ? device->port : -1;
}

/* A machine that has refused one of its halves' addresses is not asked again at the other. */
static void visit_all(struct remote *remote, uint32_t from, struct pairs heard,
                      struct inventory *inventories) {
    struct texts passed = {0};
    ARRAY_EACH (found, heard) {
        if (ARRAY_FIND(passed, found->name) || is_known(inventories, remote->count, found->name) ||
            visit(remote, &remote->nodes[from], found, inventories))
            continue;
        struct texts beside = {0};
        ARRAY_EACH (other, heard)
            if (port_of(&inventories[from], other) == port_of(&inventories[from], found) &&
                !is_known(inventories, remote->count, other->name))
                *ARRAY_ADD(beside) = other->name;
        if (beside.count == HALVES_IN_A_PORT)
            texts_add_all(&passed, beside);
    }
}

static void walk(struct remote *remote, bool raise, bool by_sudo, struct inventory *inventories) {
    /* --rsh cannot be told to go through another node. */
    for (uint32_t from = 0; from < (remote->rsh ? 1 : remote->count); from++) {
        bool any_half = false;
        ARRAY_EACH (device, inventories[from].devices)
            any_half |= device->is_half;
        if (!any_half || (remote->rsh && !remote->nodes[from].local))
            continue;
        if (by_sudo)
            remote_offer_root(remote, "to look along the cables");
        const struct neighbour_report *report =
            ask_one(remote, from, true, REQUEST("neighbours", neighbour_request, raise),
                    &neighbour_report_schema);
        /* Ports that were down have new addresses, at which the node has heard itself. */
        if (raise)
            (void)read_inventory(remote, from, inventories);
        visit_all(remote, from, report->found, inventories);
    }
}

void remote_explore(struct remote *remote) {
    walk(remote, false, false, read_inventories(remote));
}

/* The cables are about to be tried or changed, so the logins of the nodes that were found along
 * them, from `first` on, move to the management network. */
static void move_newcomers(struct remote *remote, uint32_t first,
                           const struct inventory *inventories) {
    for (uint32_t i = first; i < remote->count; i++)
        if (!remote->nodes[i].fault && !*inventories[i].management)
            return;
    for (uint32_t i = remote->count; i-- > first;) {
        struct remote_node *node = &remote->nodes[i];
        const char *alias = node->way.alias;
        if (!node->fault)
            node->host = inventories[i].management;
        if (node->fault || node->local || remote->rsh)
            continue;
        remote_log_out(remote, node);
        node->way.alias = alias;
    }
    (void)remote_connect(remote);
}

/* So do those of remembered nodes, which can say where their management address has gone. */
static void follow_moved_nodes(struct remote *remote) {
    bool any = false;
    REMOTE_EACH (node, remote)
        any |= node->way.on_fabric;
    if (!any)
        return;
    const struct inventory *inventories = read_inventories(remote);
    REMOTE_EACH (node, remote) {
        const char *address = inventories[node - remote->nodes].management;
        if (!node->way.on_fabric || !node->known || !address || !*address ||
            ARRAY_FIND(node->known->addresses, address))
            continue;
        remote_log_out(remote, node);
        node->management = address;
    }
    (void)remote_connect(remote);
    REMOTE_EACH (node, remote)
        if (node->management && !node->fault && !node->way.on_fabric)
            cli_say("%s has moved to %s%s", node->name, node->management,
                    remote->enrolling ? "" : "; `braid up` would remember that");
}

static void tell_of_solitude(const struct remote_node *node, const struct inventory *inventory) {
    bool any_half = false;
    bool any_link = false;
    ARRAY_EACH (device, inventory->devices) {
        any_half |= device->is_half;
        any_link |= device->is_half && device->carrier;
    }
    const char *heard = "It has no fabric port: a ConnectX needs a cable, and then a reboot";
    if (any_link)
        heard = "A port has a link, but nothing there answers IPv6";
    else if (any_half)
        heard =
            "No port has a link, and a fresh node's ports are down until `braid up` is told of it";
    cli_say("no cluster is remembered, and no neighbour answers on a cable, so this is of %s "
            "alone. %s. Name the nodes, as in `braid up --hosts %s,OTHER`",
            node->name, heard, node->name);
}

int remote_gather(struct remote *remote, bool raise) {
    if (!remote_leave_sudo(remote) || (!remote->count && !remote_cluster_recall(remote)))
        return CLI_FAULT;
    uint32_t listed = remote->count;
    if (!listed && !remote_add_local(remote, 1))
        return CLI_FAULT;
    remote->nodes->logged_in = false; /* even this machine has yet to say who the user is */
    remote->prefers_management = true;
    (void)remote_connect(remote);
    follow_moved_nodes(remote);
    REMOTE_EACH (node, remote)
        remote_tell_of_detour(remote, node);
    if (listed && !remote->discover)
        return CLI_OK;
    struct inventory *inventories = read_inventories(remote);
    if (!listed && !inventories->hostname)
        return CLI_OK;
    if (!listed)
        remote->nodes->host = remote->nodes->name = inventories->hostname;
    walk(remote, raise, true, inventories);
    move_newcomers(remote, listed, inventories);
    if (!listed && remote->count == 1)
        tell_of_solitude(remote->nodes, inventories);
    return CLI_OK;
}
