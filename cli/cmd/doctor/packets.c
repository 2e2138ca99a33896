/* What gets through: full-size packets on every half, and connections as a job would make them. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { PATIENCE_MS = 2500 };

struct trials {
    json_t *of[REMOTE_NODES_MAX][MAP_HALVES_MAX];
};

static json_t **trial_of(struct trials *trials, const struct map_half *half) {
    return &trials->of[half->node->index][half - half->node->halves];
}

/* One from each sound half to its next partner. */
static struct trials *aim_all(struct map *map, struct map_batch *batch) {
    struct trials *trials = cli_keep(cli_allocate(1, sizeof *trials));
    EACH_HALF (half, map) {
        const struct map_half *partner = map_next_partner(map, half);
        if (!doctor_is_sound(half) || !doctor_is_sound(partner) || !map_address_text(partner))
            continue;
        json_t *target = map_aim(map, batch, half->node, half->name, partner->node,
                                 doctor_address(partner, half));
        cli_set_number(*trial_of(trials, half) = target, "mtu", MIN(half->mtu, partner->mtu));
    }
    return trials;
}

static bool fell_short(const json_t *trial) {
    return json_object_get(trial, "largest") &&
           cli_number_at(trial, "largest") < cli_number_at(trial, "mtu");
}

static const char *opening(struct map *map, const struct map_node *node) {
    const char *kind = cli_text_at(node->setup, "firewall");
    const char *commands = "";
    HALVES_OF (half, &map->nodes[node->index]) {
        const char *format =
            strcmp(kind, "ufw") == 0 ? "ufw allow in on" : "iptables -I INPUT -j ACCEPT -i";
        format =
            strcmp(kind, "firewalld") == 0 ? "firewall-cmd --zone=trusted --add-interface" : format;
        if (half->segment)
            commands =
                cli_join(commands, " && ", cli_format("sudo %s %s", format, cli_quote(half->name)));
    }
    return doctor_on(
        node,
        "%s%sopen a range of TCP ports to all nodes and to itself, and set BRAID_PORTS=LOW-HIGH",
        commands, *commands ? "; and " : "");
}

static const char *ping_of(const struct map_half *half, const json_t *trial, intmax_t size) {
    intmax_t headers = strchr(cli_text_at(trial, "to"), ':') ? 48 : 28;
    return doctor_on(half->node, "ping -c 3 -M do -s %jd -I %s %s", size - headers,
                     cli_quote(half->name), cli_text_at(trial, "to"));
}

static bool got_nothing(const json_t *trial) {
    return fell_short(trial) && !cli_number_at(trial, "largest");
}

/* Whether `from` has learnt the MAC of another half for the address of `to`. That half then gets
 * the traffic of both, and a socket or a queue pair on `to` gets none. */
static bool check_arp(struct doctor *doctor, const struct map_half *from, struct map_half *to) {
    struct map_batch batch = {0};
    const char *address = doctor_address(to, from);
    if (!address || strchr(address, ':'))
        return false;
    json_t *entry = map_aim(&doctor->map, &batch, from->node, from->name, to->node, address);
    map_batch_run(&doctor->map, &batch, "arp", "Reading ARP's table", 0);
    HALVES_OF (other, to->node) {
        if (other == to || strcmp(cli_text_at(other->facts, "mac"), cli_text_at(entry, "mac")) != 0)
            continue;
        FIND(doctor, "arp-crossed", .key = "", .half = to, .breaks = true,
             .seen = cli_format("%s has answered ARP for %s, and gets its traffic",
                                doctor_name(other), to->name),
             .mend = "on each: sudo sysctl net.ipv4.conf.all.arp_ignore=1 "
                     "net.ipv4.conf.all.arp_announce=2 && sudo ip neigh flush all",
             .confirm = doctor_on(from->node, "ip neigh show %s", address));
        return true;
    }
    return false;
}

/* Trials that ARP has sent astray, either way, say nothing of firewalls or of the MTU. */
static void discard_strays(struct doctor *doctor, struct trials *trials) {
    EACH_HALF (half, &doctor->map) {
        struct map_half *called = map_next_partner(&doctor->map, half);
        if (!got_nothing(*trial_of(trials, half)) || !called)
            continue;
        bool there = check_arp(doctor, half, called);
        bool back = check_arp(doctor, called, half);
        if (there || back)
            *trial_of(trials, half) = NULL;
    }
}

/* A firewall that keeps state lets its own node's trials through, so the one that is called is to
 * blame. Where it cannot call either, its caller is too, unless that one is heard by another. */
static void check_silence(struct doctor *doctor, struct trials *trials, struct map_half *half) {
    struct map *map = &doctor->map;
    struct map_half *called = map_next_partner(map, half);
    const json_t *trial = *trial_of(trials, half);
    if (!got_nothing(trial) || !called)
        return;
    bool mutual = map_next_partner(map, called) == half && got_nothing(*trial_of(trials, called));
    EACH_HALF (before, map)
        if (!mutual && map_next_partner(map, before) == half && before != called &&
            got_nothing(*trial_of(trials, before)) && !got_nothing(*trial_of(trials, called)))
            return;
    struct map_half *blamed = mutual ? MIN(half, called) : called;
    struct map_half *other = mutual ? MAX(half, called) : NULL;
    const char *mend = opening(map, blamed->node);
    doctor->deaf[called->node->index] = true;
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
         .confirm = ping_of(half, trial, 128));
}

static void report_short(struct doctor *doctor, struct map_half *half, struct map_half *partner,
                         const json_t *trial, bool name_both) {
    intmax_t largest = cli_number_at(trial, "largest");
    if (largest)
        FIND(doctor, "path-mtu", .key = cli_format("%u", half->segment->index), .half = half,
             .other = name_both ? partner : NULL, .breaks = true,
             .seen = cli_format("packets of %jd bytes pass, and those of %jd do not", largest,
                                (intmax_t)cli_number_at(trial, "mtu")),
             .mend = cli_format("if the path cannot be changed: braid up --mtu %jd", largest),
             .confirm = ping_of(half, trial, cli_number_at(trial, "mtu")),
             .at_switch = half->segment->kind == MAP_CABLE
                              ? NULL
                              : "raise the MTU of these nodes' ports to 9216");
}

void doctor_packets(struct doctor *doctor) {
    struct map *map = &doctor->map;
    struct map_batch batch = {0};
    struct trials *trials = aim_all(map, &batch);
    uint32_t count = 0;
    map_batch_run(map, &batch, "ping", "Sending full-size packets", PATIENCE_MS);
    discard_strays(doctor, trials);
    EACH_HALF (half, map) {
        const json_t *trial = *trial_of(trials, half);
        count += trial && !fell_short(trial);
        check_silence(doctor, trials, half);
        /* On a switch, one bad port fails the trial to it and the trial from it. */
        EACH_HALF (before, map)
            if (fell_short(trial) && map_next_partner(map, before) == half &&
                fell_short(*trial_of(trials, before)))
                report_short(doctor, half, map_next_partner(map, half), trial, false);
    }
    EACH_HALF (half, map)
        if (fell_short(*trial_of(trials, half)) && !half->faulted &&
            doctor_is_sound(map_next_partner(map, half)))
            report_short(doctor, half, map_next_partner(map, half), *trial_of(trials, half), true);
    doctor->summary = cli_format("%u halves carry their full MTU", count);
    doctor->skipped = count ? NULL : "no half is left to try";
}

static void aim_at(struct map *map, struct map_batch *batch, json_t *calls,
                   const struct map_node *from, const struct map_node *to, const char *address) {
    if (!address || !*address)
        return;
    json_t *call = map_aim(map, batch, from, "", to, address);
    cli_set_number(call, "from", from->index);
    cli_set_number(call, "node", to->index);
    json_array_append(calls, call);
}

static void judge_call(struct doctor *doctor, const json_t *call, struct map_half *half) {
    const struct map_node *from = &doctor->map.nodes[cli_number_at(call, "from")];
    const struct map_node *to = &doctor->map.nodes[cli_number_at(call, "node")];
    if (!*cli_text_at(call, "failure") || from->remote->fault || to->remote->fault)
        return;
    doctor->walled[to->index] = doctor->broken = true;
    if (doctor->deaf[from->index] || doctor->deaf[to->index])
        return;
    FIND(doctor, "firewall", .key = to->name, .node = to, .half = half,
         .seen = cli_format("%s cannot connect to %s at %s (%s)", from->name,
                            from == to ? "itself" : "it", cli_text_at(call, "to"),
                            cli_text_at(call, "failure")),
         .mend = opening(&doctor->map, to),
         .confirm =
             cli_format("%s; %s", doctor_on(to, "nc -l %jd", (intmax_t)cli_number_at(call, "tcp")),
                        doctor_on(from, "nc -zv %s %jd", cli_text_at(call, "to"),
                                  (intmax_t)cli_number_at(call, "tcp"))));
}

/* Launchers meet on the management network, and ranks of one node on its own addresses. */
void doctor_firewall(struct doctor *doctor) {
    struct map *map = &doctor->map;
    struct map_batch batch = {0};
    struct trials *trials = aim_all(map, &batch);
    json_t *calls = cli_json_keep(json_array());
    EACH_NODE (node, map) {
        const struct map_node *next =
            map_next_node(map, node) ? map_next_node(map, node) : map_next_node(map, NULL);
        aim_at(map, &batch, calls, node, node, "127.0.0.1");
        aim_at(map, &batch, calls, node, node, cli_text_at(node->survey, "management"));
        if (next != node && *cli_text_at(node->survey, "management"))
            aim_at(map, &batch, calls, node, next, cli_text_at(next->survey, "management"));
        HALVES_OF (half, node) {
            const struct map_half *partner = map_next_partner(map, half);
            if (doctor_is_sound(half) && half->address.prefix)
                aim_at(map, &batch, calls, node, node, map_address_text(half));
            /* IPv4 has rules of its own. A call that is tied to no device survives ARP. */
            if (strchr(cli_text_at(*trial_of(trials, half), "to"), ':') &&
                subnet_joins(half->address, partner->address))
                aim_at(map, &batch, calls, node, partner->node, map_address_text(partner));
        }
    }
    map_batch_run(map, &batch, "dial", "Connecting", PATIENCE_MS);
    EACH_HALF (half, map) {
        json_t *call = *trial_of(trials, half);
        struct map_half *partner = map_next_partner(map, half);
        if (!call || !partner)
            continue;
        cli_set_number(call, "from", half->node->index);
        cli_set_number(call, "node", partner->node->index);
        judge_call(doctor, call, partner);
    }
    JSON_EACH (call, calls)
        judge_call(doctor, call, NULL);
}
