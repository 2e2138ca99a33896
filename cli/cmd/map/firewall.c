/* What was seen of a node's firewall, and the narrowest rules that would let a job through it. */
#include "cmd/map/map.h"

#include <string.h>

#define FIRST_PORT "29600"
#define LAST_PORT "29699"

const struct firewall *map_firewall_of(struct map *map, const struct map_node *node) {
    static const struct firewall unknown = {.kind = "", .unread = true};
    if (!map->firewalls)
        map->firewalls =
            map_ask(map, "Reading the firewalls", true, BARE_REQUEST("firewall"), &firewall_schema);
    return map->firewalls[node->index].kind ? &map->firewalls[node->index] : &unknown;
}

const char *map_firewall_text(struct map *map, const struct map_node *node) {
    const struct firewall *firewall = map_firewall_of(map, node);
    if (*firewall->kind)
        return cli_format("%s has a firewall (%s)", node->name, firewall->kind);
    if (!firewall->unread)
        return cli_format("no rule on %s drops what comes in", node->name);
    return cli_format("the packet filter of %s could not be read, which takes %s", node->name,
                      node->setup.root ? "nft or iptables" : "root");
}

/* What one rule lets in. */
enum traffic { JOB_PORTS, PING, SOFT_ROCE };
struct opening {
    const char *device;
    const char *source; /* an IPv4 address, or NULL for the device's whole cable */
    enum traffic traffic;
};
struct openings ARRAY_OF(struct opening);

/* ufw lets ping and loopback through by itself. */
static void add_for_ufw(struct texts *commands, struct opening opening) {
    if (opening.traffic != PING && strcmp(opening.device, "lo") != 0)
        *ARRAY_ADD(*commands) =
            cli_format("sudo ufw prepend allow in on %s from %s to any port %s",
                       cli_quote(opening.device), opening.source ? opening.source : "any",
                       opening.traffic == JOB_PORTS ? FIRST_PORT ":" LAST_PORT " proto tcp"
                                                    : "4791 proto udp");
}

/* A zone may have other devices too, so the rule names the sender. */
static void add_for_firewalld(struct texts *commands, struct map *map, const struct map_node *node,
                              struct opening opening) {
    static const char *const matches[] = {[JOB_PORTS] =
                                              "port port=" FIRST_PORT "-" LAST_PORT " protocol=tcp",
                                          [PING] = "icmp-type name=echo-request",
                                          [SOFT_ROCE] = "port port=4791 protocol=udp"};
    const struct firewall *firewall = map_firewall_of(map, node);
    const struct map_half *half = map_find_half(node, opening.device);
    const char *zone = pairs_value(firewall->zones, opening.device);
    struct pairs sources = {0};
    if (opening.source)
        *ARRAY_ADD(sources) = (struct pair){"ipv4", opening.source};
    if (half && half->address.prefix)
        *ARRAY_ADD(sources) = (struct pair){"ipv4", subnet_text(subnet_network(half->address))};
    EACH_NODE (other, map) {
        const struct map_half *partner = half ? map_partner(half, other) : NULL;
        if (partner && map_link_local_text(partner) &&
            (!half->address.prefix || !half->device->arp_ignore))
            *ARRAY_ADD(sources) = (struct pair){"ipv6", map_link_local_text(partner)};
    }
    ARRAY_EACH (source, sources)
        *ARRAY_ADD(*commands) = cli_format(
            "sudo firewall-cmd --permanent --zone=%s --add-rich-rule=%s",
            cli_quote(*zone ? zone : firewall->default_zone),
            cli_quote(cli_format("rule family=%s source address=%s %s accept", source->name,
                                 source->value, matches[opening.traffic])));
}

static void add_for_nftables(struct texts *commands, const char *chain, struct opening opening) {
    static const char *const matches[] = {[JOB_PORTS] = "tcp dport " FIRST_PORT "-" LAST_PORT,
                                          [PING] = "meta l4proto { icmp, ipv6-icmp }",
                                          [SOFT_ROCE] = "udp dport 4791"};
    if (!opening.source || !cli_starts_with(chain, "ip6 "))
        *ARRAY_ADD(*commands) = cli_format(
            "sudo nft %s",
            cli_quote(cli_format("insert rule %s iifname \"%s\" %s%s accept", chain, opening.device,
                                 opening.source ? cli_format("ip saddr %s ", opening.source) : "",
                                 matches[opening.traffic])));
}

static void add_for_iptables(struct texts *commands, const char *tool, struct opening opening) {
    bool six = strcmp(tool, "ip6tables") == 0;
    const char *const matches[] = {[JOB_PORTS] = "tcp --dport " FIRST_PORT ":" LAST_PORT,
                                   [PING] = six ? "ipv6-icmp" : "icmp",
                                   [SOFT_ROCE] = "udp --dport 4791"};
    if (!opening.source || !six)
        *ARRAY_ADD(*commands) = cli_format(
            "sudo %s -I INPUT -i %s %s-p %s -j ACCEPT", tool, cli_quote(opening.device),
            opening.source ? cli_format("-s %s ", opening.source) : "", matches[opening.traffic]);
}

static const char *management_device(const struct map_node *node) {
    ARRAY_EACH (device, node->inventory.devices)
        if (!device->is_half && inventory_has_address(device, node->inventory.management))
            return device->name;
    return NULL;
}

static struct openings list_openings(struct map *map, struct map_node *node, unsigned blocked) {
    struct openings openings = {0};
    const char *management = management_device(node);
    HALVES_OF (half, node) {
        if (!half->segment)
            continue;
        if (blocked & MAP_BLOCKED_FABRIC)
            *ARRAY_ADD(openings) = (struct opening){half->name, NULL, JOB_PORTS};
        if (blocked & MAP_BLOCKED_PING)
            *ARRAY_ADD(openings) = (struct opening){half->name, NULL, PING};
        /* A ConnectX takes its RoCE before the kernel can filter it. */
        if (blocked & MAP_BLOCKED_ROCE && half->device->rdma &&
            strcmp(half->device->driver, "mlx5_core") != 0)
            *ARRAY_ADD(openings) = (struct opening){half->name, NULL, SOFT_ROCE};
    }
    EACH_NODE (other, map) {
        const char *source = other->inventory.management;
        if (blocked & MAP_BLOCKED_MANAGEMENT && other != node && management && strchr(source, '.'))
            *ARRAY_ADD(openings) = (struct opening){management, source, JOB_PORTS};
    }
    if (blocked & MAP_BLOCKED_ITSELF)
        *ARRAY_ADD(openings) = (struct opening){"lo", NULL, JOB_PORTS};
    return openings;
}

const char *map_firewall_opening(struct map *map, struct map_node *node, unsigned blocked) {
    const struct firewall *firewall = map_firewall_of(map, node);
    bool is_firewalld = strcmp(firewall->kind, "firewalld") == 0;
    struct texts commands = {0};
    ARRAY_EACH (opening, list_openings(map, node, blocked)) {
        if (strcmp(firewall->kind, "ufw") == 0)
            add_for_ufw(&commands, *opening);
        if (is_firewalld)
            add_for_firewalld(&commands, map, node, *opening);
        ARRAY_EACH (chain, firewall->chains)
            add_for_nftables(&commands, *chain, *opening);
        ARRAY_EACH (tool, firewall->tools)
            add_for_iptables(&commands, *tool, *opening);
    }
    if (!commands.count)
        return NULL;
    if (is_firewalld)
        *ARRAY_ADD(commands) = "sudo firewall-cmd --reload";
    return cli_format("on %s: %s%s", node->name, texts_join(commands, " && "),
                      blocked & MAP_BLOCKED_TCP ? "; and on every node set BRAID_PORTS=" FIRST_PORT
                                                  "-" LAST_PORT
                                                : "");
}

const char *map_firewall_passage(struct map *map, const struct map_node *node,
                                 const char *subnets) {
    const struct firewall *firewall = map_firewall_of(map, node);
    struct texts commands = {0};
    if (firewall->forward_by_iptables)
        *ARRAY_ADD(commands) =
            cli_format("sudo iptables -I FORWARD -s %s -d %s -j ACCEPT", subnets, subnets);
    ARRAY_EACH (chain, firewall->forward_chains)
        *ARRAY_ADD(commands) =
            cli_format("sudo nft %s",
                       cli_quote(cli_format("insert rule %s ip saddr { %s } ip daddr { %s } accept",
                                            *chain, subnets, subnets)));
    return commands.count ? cli_format("on %s: %s", node->name, texts_join(commands, " && "))
                          : NULL;
}
