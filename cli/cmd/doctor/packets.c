/* What gets through: full-size packets on every half, and connections as a job would make them. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { PATIENCE_MS = 2500 };

/* One from each sound half to its next partner. */
static void aim_all(struct map *map) {
    EACH_HALF (half, map) {
        const struct map_half *partner = map_next_partner(map, half);
        half->probe = NULL;
        if (!doctor_is_sound(half) || !doctor_is_sound(partner) || !map_address_text(partner))
            continue;
        half->probe = map_aim(half->node, half->name, partner->node, doctor_address(partner, half));
        half->probe->target.mtu = MIN(half->mtu, partner->mtu);
    }
}

static bool fell_short(const struct probe *probe) {
    return probe && !*probe->result.failure && probe->result.largest < probe->target.mtu;
}

/* A job needs only a range of TCP ports. firewalld has no rule for one device, so it gets words. */
static const char *opening(struct map *map, const struct map_node *node) {
    const char *kind = node->setup.firewall;
    bool is_ufw = strcmp(kind, "ufw") == 0;
    const char *commands = "";
    HALVES_OF (half, &map->nodes[node->index]) {
        const char *device = cli_quote(half->name);
        const char *command =
            is_ufw ? cli_format("sudo ufw allow in on %s to any port 29600:29699 proto tcp", device)
                   : cli_format("sudo iptables -I INPUT -i %s -p tcp --dport 29600:29699 -j ACCEPT",
                                device);
        if (half->segment && strcmp(kind, "firewalld") != 0)
            commands = cli_join(commands, " && ", command);
    }
    return ON(node,
              "%s%sopen TCP ports 29600 to 29699 to the cluster's nodes only, itself included, and "
              "set BRAID_PORTS=29600-29699",
              commands, *commands ? "; and " : "");
}

static const char *ping_of(const struct map_half *half, const struct probe *probe, intmax_t size) {
    intmax_t headers = strchr(probe->target.to, ':') ? 48 : 28;
    return ON(half->node, "ping -c 3 -M do -s %jd -I %s %s", size - headers, half->quoted,
              probe->target.to);
}

static bool got_nothing(const struct probe *probe) {
    return fell_short(probe) && !probe->result.largest;
}

/* Whether `from` has learnt the MAC of another half for the address of `to`. That half then gets
 * the traffic of both, and a socket or a queue pair on `to` gets none. */
static bool check_arp(struct doctor *doctor, const struct map_half *from, struct map_half *to) {
    const char *address = doctor_address(to, from);
    if (!address || strchr(address, ':'))
        return false;
    struct probe *entry = map_aim(from->node, from->name, to->node, address);
    map_run_probes(&doctor->map, PROBE_ARP, "Reading ARP's table", 0);
    if (*entry->result.failure)
        return false;
    HALVES_OF (other, to->node) {
        if (other == to || strcmp(other->device->mac, entry->result.mac) != 0)
            continue;
        FIND(doctor, "arp-crossed", .key = "", .half = to, .breaks = true,
             .seen = cli_format("%s has answered ARP for %s, and gets its traffic",
                                doctor_name(other), to->name),
             .mend = "on each: sudo sysctl net.ipv4.conf.all.arp_ignore=1 "
                     "net.ipv4.conf.all.arp_announce=2 && sudo ip neigh flush all",
             .confirm = ON(from->node, "ip neigh show %s", address));
        return true;
    }
    return false;
}

/* Probes that ARP has sent astray, either way, say nothing of firewalls or of the MTU. */
static void discard_strays(struct doctor *doctor) {
    EACH_HALF (half, &doctor->map) {
        struct map_half *target = map_next_partner(&doctor->map, half);
        if (!got_nothing(half->probe) || !target)
            continue;
        bool there = check_arp(doctor, half, target);
        bool back = check_arp(doctor, target, half);
        if (there || back)
            half->probe = NULL;
    }
}

/* A firewall that keeps state lets its own node's probes through, so the target is to blame. If the
 * target's own probes fail too, so is the sender, unless a third node gets answers from it. */
static void check_silence(struct doctor *doctor, struct map_half *half) {
    struct map *map = &doctor->map;
    struct map_half *target = map_next_partner(map, half);
    const struct probe *probe = half->probe;
    if (!got_nothing(probe) || !target)
        return;
    bool mutual = map_next_partner(map, target) == half && got_nothing(target->probe);
    EACH_HALF (before, map)
        if (!mutual && map_next_partner(map, before) == half && before != target &&
            got_nothing(before->probe) && !got_nothing(target->probe))
            return;
    struct map_half *blamed = mutual ? MIN(half, target) : target;
    struct map_half *other = mutual ? MAX(half, target) : NULL;
    const char *mend = cli_format("%s; also let ping and UDP port 4791 in by the fabric's devices",
                                  opening(map, blamed->node));
    doctor->deaf[target->node->index] = true;
    /* Frames have been seen to pass here, unless the cables were only inferred. */
    FIND(doctor, "no-ping", .key = mutual ? "" : blamed->node->name, .half = blamed, .other = other,
         .breaks = true,
         .seen =
             map->probed
                 ? "frames arrive, but neither ping nor UDP is answered, as when a firewall "
                   "drops everything"
                 : "neither ping nor UDP is answered: a firewall drops everything, or the "
                   "cables are not as the addresses have them, which `braid map` shows with root",
         .mend = other ? cli_format("%s. Or the same %s", mend, opening(map, other->node)) : mend,
         .confirm = ping_of(half, probe, 128));
}

static void report_short(struct doctor *doctor, struct map_half *half, bool name_both) {
    const struct probe *probe = half->probe;
    intmax_t largest = probe->result.largest;
    if (largest)
        FIND(doctor, "path-mtu", .key = cli_format("%u", half->segment->index), .half = half,
             .other = name_both ? map_next_partner(&doctor->map, half) : NULL, .breaks = true,
             .seen = cli_format("packets of %jd bytes pass, and those of %jd do not", largest,
                                probe->target.mtu),
             .mend = cli_format("if the path cannot be changed: braid up --mtu %jd", largest),
             .confirm = ping_of(half, probe, probe->target.mtu),
             .at_switch = half->segment->kind == MAP_CABLE
                              ? NULL
                              : "raise the MTU of these nodes' ports to 9216");
}

void doctor_packets(struct doctor *doctor) {
    struct map *map = &doctor->map;
    uint32_t count = 0;
    aim_all(map);
    map_run_probes(map, PROBE_PING, "Sending full-size packets", PATIENCE_MS);
    discard_strays(doctor);
    EACH_HALF (half, map) {
        count += half->probe && !fell_short(half->probe);
        check_silence(doctor, half);
        /* On a switch, one bad port fails the probe to it and the probe from it. */
        EACH_HALF (before, map)
            if (fell_short(half->probe) && map_next_partner(map, before) == half &&
                fell_short(before->probe))
                report_short(doctor, half, false);
    }
    EACH_HALF (half, map)
        if (fell_short(half->probe) && !half->faulted &&
            doctor_is_sound(map_next_partner(map, half)))
            report_short(doctor, half, true);
    doctor->summary = cli_format("%u halves carry their full MTU", count);
    doctor->skipped = count ? NULL : "no half is left to try";
}

struct connection {
    const struct map_node *from, *to;
    const struct probe *probe;
};
struct connections ARRAY_OF(struct connection);

static void aim_at(struct connections *all, struct map_node *from, const struct map_node *to,
                   const char *address) {
    if (address && *address)
        *ARRAY_ADD(*all) = (struct connection){from, to, map_aim(from, NULL, to, address)};
}

static void judge_connection(struct doctor *doctor, const struct connection *connection,
                             struct map_half *half) {
    const struct map_node *from = connection->from;
    const struct map_node *to = connection->to;
    const struct probe *probe = connection->probe;
    if (!*probe->result.failure || from->remote->fault || to->remote->fault)
        return;
    doctor->walled[to->index] = doctor->broken = true;
    if (doctor->deaf[from->index] || doctor->deaf[to->index])
        return;
    FIND(doctor, "firewall", .key = to->name, .node = to, .half = half,
         .seen = cli_format("%s cannot connect to %s at %s (%s)", from->name,
                            from == to ? "itself" : "it", probe->target.to, probe->result.failure),
         .mend = opening(&doctor->map, to),
         .confirm = cli_format("%s; %s", ON(to, "nc -l %jd", probe->target.tcp),
                               ON(from, "nc -zv %s %jd", probe->target.to, probe->target.tcp)));
}

/* Launchers meet on the management network, and ranks of one node on its own addresses. */
void doctor_firewall(struct doctor *doctor) {
    struct map *map = &doctor->map;
    struct connections untied = {0}; /* to any device */
    aim_all(map);
    EACH_NODE (node, map) {
        const struct map_node *next =
            map_next_node(map, node) ? map_next_node(map, node) : map_next_node(map, NULL);
        aim_at(&untied, node, node, "127.0.0.1");
        aim_at(&untied, node, node, node->inventory.management);
        if (next != node && *node->inventory.management)
            aim_at(&untied, node, next, next->inventory.management);
        HALVES_OF (half, node) {
            const struct map_half *partner = map_next_partner(map, half);
            if (doctor_is_sound(half) && half->address.prefix)
                aim_at(&untied, node, node, map_address_text(half));
            /* IPv4 has rules of its own. A connection that is tied to no device survives ARP. */
            if (half->probe && strchr(half->probe->target.to, ':') &&
                subnet_joins(half->address, partner->address))
                aim_at(&untied, node, partner->node, map_address_text(partner));
        }
    }
    map_run_probes(map, PROBE_DIAL, "Connecting", PATIENCE_MS);
    EACH_HALF (half, map) {
        struct map_half *partner = map_next_partner(map, half);
        if (half->probe && partner)
            judge_connection(doctor, &(struct connection){half->node, partner->node, half->probe},
                             partner);
    }
    ARRAY_EACH (connection, untied)
        judge_connection(doctor, connection, NULL);
}
