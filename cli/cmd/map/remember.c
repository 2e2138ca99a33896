/* What the cluster file keeps of a map. */
#include "cmd/map/map.h"

#include <string.h>

/* The control address has a field of its own. The addresses of Docker's bridges are the same on
 * every node, so they lead nowhere. IPv6 addresses off the fabric are mostly temporary, and serve
 * only where there is no other. */
static struct texts addresses_off_the_fabric(const struct inventory *inventory) {
    struct texts addresses = {0};
    struct texts addresses6 = {0};
    if (*inventory->management)
        *ARRAY_ADD(addresses) = inventory->management;
    ARRAY_EACH (device, inventory->devices) {
        if (device->is_half || strcmp(device->kind, "bridge") == 0 ||
            ARRAY_FIND(TEXTS_OF("lo", "braid0"), device->name))
            continue;
        ARRAY_EACH (address, device->addresses)
            (void)ARRAY_PUT(addresses, subnet_address_text(subnet_parse(*address)));
        ARRAY_EACH (address, device->addresses6)
            if (!cli_starts_with(*address, "fe80:"))
                *ARRAY_ADD(addresses6) = *address;
    }
    return addresses.count ? addresses : addresses6;
}

static struct cluster_half remember_half(const struct map_half *half) {
    struct cluster_half kept = {.name = half->name,
                                .port = half->port,
                                .half = half->half,
                                .segment = half->segment ? half->segment->index + 1 : 0};
    if (half->address.prefix)
        *ARRAY_ADD(kept.addresses) = subnet_address_text(half->address);
    if (half->segment && map_link_local_text(half))
        *ARRAY_ADD(kept.addresses) = map_link_local_text(half);
    return kept;
}

static bool has_address(const struct inventory *inventory, const char *address) {
    ARRAY_EACH (device, inventory->devices)
        if (inventory_has_address(device, address))
            return true;
    return false;
}

/* Every node gets the same file, so a name that holds only here, or held only once, gives way. */
static const char *lasting_host(const struct map_node *node) {
    const struct remote_node *remote = node->remote;
    const struct inventory *inventory = &node->inventory;
    const char *name = remote_without_user(remote->host);
    bool is_stale = remote->way.address && remote_is_address(name) && !has_address(inventory, name);
    if (!cluster_is_loopback(name) && !is_stale && !(remote_is_address(name) && strchr(name, '%')))
        return remote->host;
    /* A port that is forwarded from this machine is all that it has to reach the node by. */
    if (cluster_is_loopback(name) && remote->port && remote->port != inventory->ssh_port)
        return remote->host;
    return cli_format("%.*s%s", (int)(name - remote->host), remote->host,
                      *inventory->management ? inventory->management : inventory->hostname);
}

struct cluster_node map_remember(const struct map_node *node) {
    const struct remote_node *remote = node->remote;
    struct cluster_node kept = {.host = lasting_host(node),
                                .port = remote->port,
                                .identity = remote->identity,
                                .ssh_port = node->inventory.ssh_port,
                                .addresses = addresses_off_the_fabric(&node->inventory)};
    HALVES_OF (half, (struct map_node *)node)
        *ARRAY_ADD(kept.halves) = remember_half(half);
    return kept;
}
