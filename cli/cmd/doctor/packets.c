/* Whether full-size packets get through on every half, and if not, what stops them. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { PATIENCE_MS = 2500 };

struct map_half *doctor_partner(struct map *map, const struct map_half *half) {
    struct map_half *partner = map_next_partner(map, half);
    return doctor_is_sound(half) && doctor_is_sound(partner) && map_address_text(partner) ? partner
                                                                                          : NULL;
}

static void aim_all(struct map *map) {
    EACH_HALF (half, map) {
        const struct map_half *partner = doctor_partner(map, half);
        half->probe = NULL;
        if (!partner)
            continue;
        half->probe = map_aim(half->node, half->name, partner->node, doctor_address(partner, half));
        half->probe->target.mtu = MIN(half->mtu, partner->mtu);
    }
}

static bool fell_short(const struct probe *probe) {
    return probe && !*probe->result.failure && probe->result.largest < probe->target.mtu;
}

static const char *ping_of(const struct map_half *half, const struct probe *probe, intmax_t size) {
    intmax_t headers = strchr(probe->target.to, ':') ? 48 : 28;
    return ON(half->node, "ping -c 3 -M do -s %jd -I %s %s", size - headers, half->quoted,
              probe->target.to);
}

static bool got_nothing(const struct probe *probe) {
    return fell_short(probe) && !probe->result.largest;
}

/* What `from` has learnt by ARP for the address of `to`. */
struct arp_entry {
    struct map_half *from, *to;
    struct map_half *prober; /* whose ping, or the answer to it, went by the entry */
    const struct probe *probe;
};

/* Another half that has answered gets the traffic of both. A job goes round that where it expects
 * it, unless it is left with RoCE v2 over IPv4, or the kernel drops what comes by the wrong half.
 */
static void judge_arp(struct doctor *doctor, const struct arp_entry *entry) {
    struct map_half *to = entry->to;
    const char *mac = entry->probe->result.mac;
    enum doctor_detour detour = doctor_detour(entry->from, to);
    bool is_lost = detour == DOCTOR_DIRECT || (detour == DOCTOR_BY_TWIN && to->device->rdma) ||
                   got_nothing(entry->prober->probe);
    HALVES_OF (other, to->node) {
        if (other == to || !is_lost || !mac || strcmp(other->device->mac, mac) != 0)
            continue;
        FIND(doctor, "arp-crossed", .key = "", .half = to, .breaks = true,
             .seen = cli_format("%s has answered ARP for %s, and gets its traffic",
                                doctor_name(other), to->name),
             .mend = detour == DOCTOR_DIRECT ? ON(entry->from->node, "sudo ip neigh del %s dev %s",
                                                  entry->probe->target.to, entry->from->quoted)
                                             : DOCTOR_MEND_ARP,
             .confirm = ON(entry->from->node, "ip neigh show %s", entry->probe->target.to));
    }
}

static void check_arp(struct doctor *doctor) {
    struct map *map = &doctor->map;
    struct ARRAY_OF(struct arp_entry) entries = {0};
    EACH_HALF (half, map) {
        struct map_half *ends[] = {half, map_next_partner(map, half)};
        if (!half->probe || !ends[1] || strchr(half->probe->target.to, ':'))
            continue;
        for (int i = 0; i < 2; i++)
            *ARRAY_ADD(entries) = (struct arp_entry){
                ends[i], ends[!i], half,
                map_aim(ends[i]->node, ends[i]->name, ends[!i]->node, map_address_text(ends[!i]))};
    }
    map_run_probes(map, PROBE_ARP, "Reading ARP's table", 0);
    ARRAY_EACH (entry, entries)
        judge_arp(doctor, entry);
    /* Pings that went astray say nothing of firewalls or of the MTU. */
    ARRAY_EACH (entry, entries)
        if (entry->to->faulted)
            entry->prober->probe = NULL;
}

/* Whether the half's ping is lost because of the half itself: others' pings to it are lost too,
 * while its target is answered by a third node. */
static bool is_itself_deaf(struct map *map, const struct map_half *half,
                           const struct map_half *target) {
    EACH_HALF (before, map)
        if (map_next_partner(map, before) == half && before != target &&
            got_nothing(before->probe) && !got_nothing(target->probe))
            return true;
    return false;
}

/* Returns whether the half's node has a firewall. One that drops ping drops new connections too. */
static bool blame_firewall(struct doctor *doctor, struct map_half *half, const char *confirm) {
    struct map *map = &doctor->map;
    const char *opening = map_firewall_opening(
        map, half->node, MAP_BLOCKED_TCP | MAP_BLOCKED_PING | MAP_BLOCKED_ROCE);
    if (opening)
        FIND(doctor, "no-ping", .key = half->node->name, .half = half, .breaks = true,
             .seen = cli_format("neither ping nor UDP is answered, and %s",
                                map_firewall_text(map, half->node)),
             .mend = opening, .confirm = confirm);
    doctor->deaf[half->node->index] |= opening != NULL;
    return opening;
}

/* The target's firewall may drop the ping, and the sender's the answer. */
static void check_silence(struct doctor *doctor, struct map_half *half) {
    struct map *map = &doctor->map;
    struct map_half *target = map_next_partner(map, half);
    if (!got_nothing(half->probe) || !target || is_itself_deaf(map, half, target))
        return;
    const char *confirm = ping_of(half, half->probe, 128);
    if (blame_firewall(doctor, target, confirm) || blame_firewall(doctor, half, confirm))
        return;
    doctor->deaf[target->node->index] = true;
    /* Frames have been seen to pass here, unless the cables were only inferred. */
    FIND(doctor, "no-ping", .key = cli_format("%u", half->segment->index), .half = target,
         .other = half, .breaks = true,
         .seen = cli_format("%sneither ping nor UDP is answered; %s",
                            map->probed ? "frames arrive, but " : "",
                            map_firewall_text(map, target->node)),
         .mend = map->probed ? ON(target->node, "see how far the ping gets: sudo tcpdump -eni %s",
                                  target->quoted)
                             : "run the doctor with root, to follow the cables and read the rules",
         .confirm = confirm,
         .at_switch =
             half->segment->kind == MAP_SWITCH ? "look for an access list on these ports" : NULL);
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
    check_arp(doctor);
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
