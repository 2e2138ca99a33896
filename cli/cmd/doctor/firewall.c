/* Connections as a job would make them. A firewall is named only on a node where one was seen. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { PATIENCE_MS = 2500 };

struct connection {
    struct map_node *from, *to;
    unsigned way;          /* the MAP_BLOCKED_ that its failure means */
    struct map_half *half; /* of `to`, or NULL */
    const struct probe *probe;
};
struct connections ARRAY_OF(struct connection);

static void aim_at(struct connections *all, struct connection connection, const char *address) {
    if (!address || !*address)
        return;
    connection.probe = map_aim(connection.from, NULL, connection.to, address);
    *ARRAY_ADD(*all) = connection;
}

static void aim_by_halves(struct connections *all, struct map *map) {
    EACH_HALF (half, map) {
        struct map_half *partner = doctor_partner(map, half);
        if (!partner)
            continue;
        struct connection connection = {half->node, partner->node, MAP_BLOCKED_FABRIC, partner,
                                        doctor_aim_tcp(half, partner)};
        *ARRAY_ADD(*all) = connection;
        /* IPv4 has rules of its own. */
        if (strchr(connection.probe->target.to, ':') &&
            subnet_joins(half->address, partner->address))
            aim_at(all, connection, map_address_text(partner));
    }
}

/* Launchers meet on the management network, and ranks of one node on its own addresses. */
static void aim_from_node(struct connections *all, struct map *map, struct map_node *node) {
    struct map_node *next = map_next_node(map, node);
    struct connection itself = {.from = node, .to = node, .way = MAP_BLOCKED_ITSELF};
    next = next ? next : map_next_node(map, NULL);
    aim_at(all, itself, "127.0.0.1");
    aim_at(all, itself, node->inventory.management);
    if (next != node && *node->inventory.management)
        aim_at(all, (struct connection){.from = node, .to = next, .way = MAP_BLOCKED_MANAGEMENT},
               next->inventory.management);
    HALVES_OF (half, node)
        if (doctor_is_sound(half) && half->address.prefix)
            aim_at(all, itself, map_address_text(half));
}

static bool has_failed(const struct connection *connection) {
    return *connection->probe->result.failure && !connection->from->remote->fault &&
           !connection->to->remote->fault;
}

/* `blocked` has all the ways in which its target was not reached. */
static void judge(struct doctor *doctor, const struct connection *connection, unsigned blocked) {
    struct map_node *from = connection->from;
    struct map_node *to = connection->to;
    const struct probe_target *target = &connection->probe->target;
    doctor->walled[to->index] = doctor->broken = true;
    if (doctor->deaf[from->index] || doctor->deaf[to->index])
        return;
    const char *opening = map_firewall_opening(&doctor->map, to, blocked);
    const char *confirm = cli_format("%s; %s", ON(to, "nc -l %jd", target->tcp),
                                     ON(from, "nc -zv %s %jd", target->to, target->tcp));
    FIND(doctor, opening ? "firewall" : "no-connection", .key = to->name, .node = to,
         .half = connection->half, .seen = map_firewall_text(&doctor->map, to),
         .mend = opening ? opening
                         : cli_format("see whether the call leaves %s and arrives: on each, sudo "
                                      "tcpdump -ni any tcp port %jd",
                                      from->name, target->tcp),
         .confirm = confirm);
    FIND(doctor, opening ? "firewall" : "no-connection", .key = to->name,
         .seen = cli_format("%s cannot connect to %s at %s (%s)", from->name,
                            from == to ? "itself" : "it", target->to,
                            connection->probe->result.failure));
}

void doctor_firewall(struct doctor *doctor) {
    struct map *map = &doctor->map;
    struct connections connections = {0};
    unsigned blocked[REMOTE_NODES_MAX] = {0};
    aim_by_halves(&connections, map);
    EACH_NODE (node, map)
        aim_from_node(&connections, map, node);
    map_run_probes(map, PROBE_DIAL, "Connecting", PATIENCE_MS);
    ARRAY_EACH (connection, connections)
        if (has_failed(connection))
            blocked[connection->to->index] |= connection->way;
    ARRAY_EACH (connection, connections)
        if (has_failed(connection))
            judge(doctor, connection, blocked[connection->to->index]);
}
