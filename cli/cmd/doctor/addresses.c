/* Addresses, routes and MTUs, held against the cables that were found. */
#include "cmd/doctor/doctor.h"

#include <string.h>

static const char *owner_of(const struct map_node *node, const char *device) {
    const struct net_profile *profile = map_profile(node, device);
    if (!profile)
        return "";
    return profile->line ? cli_format(", from %s:%jd", profile->file, profile->line)
                         : cli_format(", from %s", profile->file);
}

static const char *ip_for(const struct netlink_route *route) {
    return strchr(route->to, ':') ? "ip -6" : "ip";
}

static const char *removal_of(const struct map_node *node, const struct netlink_route *route) {
    enum { MAIN_TABLE = 254 };
    const char *device = route->device;
    intmax_t table = route->table;
    return ON(node, "sudo %s route del %s%s%s%s", ip_for(route), route->to, *device ? " dev " : "",
              *device ? cli_quote(device) : "",
              table == MAIN_TABLE ? "" : cli_format(" table %jd", table));
}

static void check_routes(struct doctor *doctor, struct map_half *half) {
    const struct netlink_route *route = map_default_route(half);
    if (route)
        FIND(doctor, "default-route", .half = half,
             .seen = cli_format(
                 "a default route leads through it%s, so other traffic can be lost there",
                 owner_of(half->node, half->name)),
             .mend = cli_format("braid up; or %s", removal_of(half->node, route)),
             .confirm = ON(half->node, "%s route show default", ip_for(route)));
    route = map_rival_route(half);
    if (!half->segment || !route)
        return;
    const char *device = route->device;
    const struct map_half *other = map_find_half(half->node, device);
    if (other && other->segment) {
        FIND(doctor, "shared-subnet", .key = "", .half = half, .breaks = true,
             .seen =
                 cli_format("several halves of a node are in %s, so the kernel sends by only one",
                            subnet_text(subnet_network(half->address))),
             .mend = "braid up", .confirm = ON(half->node, "ip route"));
        return;
    }
    const struct inventory_device *rival = ARRAY_FIND(half->node->inventory.devices, device);
    bool lit = !rival || rival->carrier;
    FIND(doctor, "overlapping-route", .key = cli_format("%s %s", half->node->name, device),
         .half = half, .breaks = true,
         .seen =
             cli_format("the route to %s through %s%s%s overlaps its subnet %s", route->to,
                        *device ? device : "no device", lit ? "" : " (which has no carrier)",
                        owner_of(half->node, device), subnet_text(subnet_network(half->address))),
         .mend = cli_format("braid up; or %s", removal_of(half->node, route)),
         .confirm = ON(half->node, "ip route show table all"));
}

static void check_presence(struct doctor *doctor, struct map_half *half) {
    struct map_half *partner = map_next_partner(&doctor->map, half);
    const struct map_half *twin = map_twin(half);
    const char *master = half->device->master;
    const char *look = ON(half->node, "ip address show %s", half->quoted);
    bool expected = map_planned(half) && map_planned(half)->addresses.count;
    if (half->address.prefix)
        return;
    if (*master)
        FIND(doctor, "enslaved", .key = half->node->name, .half = half, .breaks = true,
             .seen = cli_format("it is part of %s%s, and each half needs a subnet of its own",
                                master, owner_of(half->node, master)),
             .mend = "braid up", .confirm = look);
    else if (twin && twin->address.prefix)
        FIND(doctor, "half-unused", .key = "", .half = half, .breaks = true,
             .seen = "it has no IPv4 address, though its twin has one, so up to half the bandwidth "
                     "is lost",
             .mend = "braid up", .confirm = look);
    else if (expected || (partner && partner->address.prefix) || !map_address_text(half))
        FIND(doctor, "no-address", .key = "", .half = half, .breaks = true,
             .seen = expected ? "the address that `braid up` gave it is gone"
                              : "it is cabled, and has no IPv4 address",
             .mend = "braid up", .confirm = look);
    else
        FIND(doctor, "no-address", DOCTOR_ADVICE, "", .half = half,
             .seen = "it has only an IPv6 link-local address, which Braid can use and most "
                     "programs cannot",
             .mend = "braid up", .confirm = look);
}

static void check_partner(struct doctor *doctor, struct map_half *half, struct map_half *partner) {
    struct map_half *meant = NULL;
    const char *ping =
        ON(half->node, "ping -c 3 -I %s %s", half->quoted, subnet_address_text(partner->address));
    if (!half->address.prefix || !partner->address.prefix ||
        subnet_joins(half->address, partner->address))
        return;
    EACH_HALF (other, &doctor->map)
        if (other->node != half->node && other->segment != half->segment &&
            subnet_joins(half->address, other->address))
            meant = other;
    if (half->address.address == partner->address.address)
        FIND(doctor, "duplicate-address", .key = "", .half = half, .other = partner, .breaks = true,
             .seen = cli_format("both have %s", subnet_address_text(half->address)),
             .mend = "braid up", .confirm = ON(half->node, "ip -brief address"));
    else if (meant)
        FIND(doctor, "crossed-cables", .key = "", .half = half, .other = partner, .breaks = true,
             .seen = cli_format("%s is cabled to %s, but its addresses are for %s",
                                map_port_text(half), map_port_text(partner), map_port_text(meant)),
             .mend = "braid up, which plans from the real cables; or move the cables",
             .confirm = ping);
    else
        FIND(doctor, "subnets-differ", .key = cli_format("%u", half->segment->index), .half = half,
             .other = partner, .breaks = true,
             .seen = cli_format("%s has %s, and %s has %s", doctor_name(half),
                                subnet_text(half->address), doctor_name(partner),
                                subnet_text(partner->address)),
             .mend = "braid up", .confirm = ping);
}

/* The odd one is that which has left the plan, or else the smaller. */
static void check_mtu(struct doctor *doctor, struct map_half *half) {
    struct map_half *largest = half;
    EACH_HALF (other, &doctor->map)
        largest = other->segment == half->segment && other->mtu > largest->mtu ? other : largest;
    if (largest == half)
        return;
    bool raised = map_planned(largest) && map_planned(largest)->mtu == half->mtu;
    struct map_half *odd = raised ? largest : half;
    const struct map_half *right = raised ? half : largest;
    const struct map_half *partner = map_next_partner(&doctor->map, odd);
    const char *address = partner ? map_address_text(partner) : NULL;
    FIND(doctor, "mtu-differs", .key = cli_format("%u", half->segment->index), .half = odd,
         .breaks = true,
         .seen = cli_format("its MTU is %jd, and that of %s is %jd", odd->mtu, doctor_name(right),
                            right->mtu),
         .mend = cli_format("braid up; or %s",
                            ON(odd->node, "sudo ip link set %s mtu %jd", odd->quoted, right->mtu)),
         .confirm = ON(odd->node, "ping -c 3 -M do -s %jd -I %s %s", right->mtu - 48, odd->quoted,
                       address ? address : "PEER"));
}

bool doctor_shares_arp(const struct map_half *half) {
    const struct map_half *twin = map_twin(half);
    return half->address.prefix && twin && twin->segment == half->segment &&
           !(half->device->arp_ignore && twin->device->arp_ignore);
}

static bool has_roce_v1(const struct map_half *half) {
    ARRAY_EACH (gid, half->device->gids)
        if (!gid->v2)
            return true;
    return false;
}

enum doctor_detour doctor_detour(const struct map_half *half, const struct map_half *partner) {
    if (!doctor_shares_arp(half) && !doctor_shares_arp(partner))
        return DOCTOR_DIRECT;
    if (map_link_local_text(half) && map_link_local_text(partner))
        return DOCTOR_BY_IPV6;
    return has_roce_v1(half) && has_roce_v1(partner) ? DOCTOR_BY_ROCE_V1 : DOCTOR_BY_TWIN;
}

const char *doctor_address(const struct map_half *half, const struct map_half *partner) {
    return doctor_detour(half, partner) == DOCTOR_BY_IPV6 ? map_link_local_text(half)
                                                          : map_address_text(half);
}

struct probe *doctor_aim_tcp(const struct map_half *from, const struct map_half *to) {
    /* A socket that is tied to a device would not hear the answers that come by its twin. */
    bool tied = doctor_detour(from, to) <= DOCTOR_BY_IPV6;
    return map_aim(from->node, tied ? from->name : NULL, to->node, doctor_address(to, from));
}

static void advise(struct doctor *doctor, struct map_half *half) {
    if (doctor_shares_arp(half))
        FIND(doctor, "arp", DOCTOR_ADVICE, "", half->node,
             .seen = "a half may answer ARP for its twin, and so draw the traffic of both",
             .mend = DOCTOR_MEND_ARP, .confirm = ON(half->node, "ip neigh"));
    if (half->mtu < 4200)
        FIND(doctor, "small-mtu", DOCTOR_ADVICE, "", half->node,
             .seen = cli_format("the MTU is %jd; jumbo frames are about 5%% faster", half->mtu),
             .mend = "braid up --mtu 9000",
             .confirm = ON(half->node, "ip link show %s", half->quoted));
}

void doctor_addresses(struct doctor *doctor) {
    struct map *map = &doctor->map;
    if (!map->segment_count)
        doctor->skipped = "no cable joins two nodes";
    EACH_NODE (node, map)
        if (node->inventory.routes_trouble)
            doctor->summary = cli_format("the routes of %s were not checked: %s", node->name,
                                         node->inventory.routes_trouble);
    EACH_HALF (half, map)
        check_routes(doctor, half);
    EACH_HALF (half, map)
        if (doctor_is_sound(half))
            check_presence(doctor, half);
    EACH_HALF (half, map)
        if (doctor_is_sound(half) && doctor_is_sound(map_next_partner(map, half)))
            check_partner(doctor, half, map_next_partner(map, half));
    EACH_HALF (half, map)
        if (doctor_is_sound(half))
            check_mtu(doctor, half);
    EACH_HALF (half, map)
        if (doctor_is_sound(half))
            advise(doctor, half);
}
