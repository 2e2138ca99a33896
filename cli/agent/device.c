/* Changes to the running kernel's devices. */
#include "agent/change.h"

#include <errno.h>
#include <net/if.h>
#include <string.h>
#include <time.h>

#include <linux/rtnetlink.h>

/* The devices that are up only to be probed; "" once a plan has taken one over. */
static struct texts raised;

static struct netlink *kernel(void) {
    static struct netlink *netlink;
    if (!netlink && !netlink_load())
        netlink = netlink_open();
    return netlink;
}

static const char *setting_path(const char *device, const char *name) {
    return cli_format("/proc/sys/net/ipv4/conf/%s/%s", device, name);
}

struct device_state node_device_save(const char *name) {
    static const char *const settings[] = {"arp_ignore", "arp_announce", "forwarding", "rp_filter"};
    static const struct inventory_device absent = {.master = ""};
    struct inventory_devices links = node_links();
    const struct inventory_device *link = ARRAY_FIND(links, name);
    if (!link)
        link = &absent;
    struct device_state state = {.name = name,
                                 .up = link->up && !ARRAY_FIND(raised, name),
                                 .mtu = link->mtu,
                                 .master = link->master,
                                 .addresses = link->addresses,
                                 .leased = link->leased,
                                 .entries = cli_new(1, sizeof *state.entries)};
    *state.entries = node_entries_of(link->index);
    ARRAY_EACH (route, state.entries->routes)
        if (route->of_note && route->protocol != RTPROT_KERNEL)
            *ARRAY_ADD(state.routes) = *route;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const char *value = cli_file_line(setting_path(name, settings[i]));
        if (*value)
            ARRAY_PUT(state.settings, settings[i])->value = value;
    }
    return state;
}

static bool has_route(struct netlink_routes routes, const struct netlink_route *route) {
    ARRAY_EACH (other, routes)
        if (strcmp(other->to, route->to) == 0 && strcmp(other->via, route->via) == 0 &&
            strcmp(other->device, route->device) == 0 && other->protocol == route->protocol &&
            other->table == route->table)
            return true;
    return false;
}

/* Adds or removes an entry that was listed at `then`. False, with errno, unless it is now as asked.
 */
static bool replay(const struct inventory_device *link, int64_t then, const char *message,
                   bool add) {
    if (netlink_replay(kernel(), (int)link->index, message, time(NULL) - then, add))
        return true;
    return add ? errno == EEXIST : errno == ESRCH || errno == EADDRNOTAVAIL;
}

static const char *remove_extras(const struct inventory_device *link,
                                 const struct device_state *state) {
    struct saved_entries now = node_entries_of(link->index);
    /* On the way back a lease stays, since its server may have given it anew. */
    bool leases_stay = state->entries;
    ARRAY_EACH (route, now.routes) {
        if (!route->of_note || route->protocol == RTPROT_KERNEL || (route->leased && leases_stay) ||
            has_route(state->routes, route))
            continue;
        if (!replay(link, now.time, route->message, false))
            return cli_format("cannot remove the route to %s through %s: %m", route->to,
                              link->name);
    }
    ARRAY_EACH (entry, now.addresses) {
        if (!entry->of_note || (entry->leased && leases_stay) ||
            ARRAY_FIND(state->addresses, entry->address))
            continue;
        if (!replay(link, now.time, entry->message, false))
            return cli_format("cannot take %s from %s: %m", entry->address, link->name);
    }
    return NULL;
}

static const char *address_failure(const struct inventory_device *link, const char *address) {
    return cli_format("cannot give %s the address %s: %m", link->name, address);
}

static const char *route_failure(const struct netlink_route *route) {
    return cli_format("cannot add the route to %s through %s: %m", route->to, route->device);
}

static const char *add_planned(const struct inventory_device *link,
                               const struct device_state *state) {
    ARRAY_EACH (address, state->addresses)
        if (!netlink_add_address(kernel(), (int)link->index, subnet_parse(*address)) &&
            errno != EEXIST)
            return address_failure(link, *address);
    struct netlink_routes present = node_routes();
    ARRAY_EACH (route, state->routes)
        if (!has_route(present, route) && !netlink_add_route(kernel(), (int)link->index, route) &&
            errno != EEXIST)
            return route_failure(route);
    return NULL;
}

/* Adds the routes with a gateway, or those without. Once a lease has `lapsed`, so has what came
 * with it, and so may any route that depended on it. */
static const char *add_saved_routes(const struct inventory_device *link,
                                    const struct saved_entries *saved, bool with_gateway,
                                    bool lapsed) {
    struct netlink_routes present = node_entries_of(link->index).routes;
    ARRAY_EACH (route, saved->routes) {
        bool has_gateway = *route->via;
        bool came_with_lease = route->protocol == RTPROT_DHCP || route->protocol == RTPROT_KERNEL;
        if (has_gateway != with_gateway || has_route(present, route) || (lapsed && came_with_lease))
            continue;
        if (!replay(link, saved->time, route->message, true) && errno != ETIME && !lapsed &&
            !route->leased)
            return route_failure(route);
    }
    return NULL;
}

static const char *add_saved(const struct inventory_device *link,
                             const struct device_state *state) {
    bool lapsed = false;
    ARRAY_EACH (entry, state->entries->addresses) {
        if (entry->leased && link->leased.count) {
            lapsed |= !ARRAY_FIND(link->leased, entry->address);
        } else if (!replay(link, state->entries->time, entry->message, true)) {
            if (errno != ETIME)
                return address_failure(link, entry->address);
            lapsed = true;
        }
    }
    if (!state->up)
        return NULL;
    /* A gateway may be reached by one of the other routes. */
    NODE_TRY(add_saved_routes(link, state->entries, false, lapsed));
    return add_saved_routes(link, state->entries, true, lapsed);
}

static const char *write_setting(const char *path, const char *wanted) {
    if (strcmp(cli_file_line(path), wanted) == 0)
        return NULL;
    return cli_file_set(path, wanted) ? NULL : cli_format("cannot write %s: %m", path);
}

const char *node_device_set(const struct device_state *state, bool adding) {
    struct inventory_devices links = node_links();
    const struct inventory_device *link = ARRAY_FIND(links, state->name);
    uint32_t mtu = (uint32_t)state->mtu;
    /* With no cable in it, a ConnectX leaves the bus. */
    if (!link)
        return NULL;
    if (!kernel())
        return "cannot change the network; install the package libmnl0";
    *ARRAY_PUT(raised, link->name) = "";
    NODE_TRY(remove_extras(link, state));
    if (mtu && mtu != link->mtu && !netlink_set_mtu(kernel(), (int)link->index, mtu))
        return cli_format("cannot give %s the MTU %u: %m", link->name, mtu);
    /* A bond takes only a device that is down, and leaves one down. */
    const char *master_name = state->master ? state->master : "";
    int master = (int)if_nametoindex(master_name);
    bool moves = strcmp(master_name, link->master) != 0;
    if ((moves && !netlink_set(kernel(), (int)link->index, false, master)) ||
        !netlink_set(kernel(), (int)link->index, state->up, master))
        return cli_format("cannot bring %s up or down: %m", link->name);
    ARRAY_EACH (setting, state->settings)
        NODE_TRY(write_setting(setting_path(link->name, setting->name), setting->value));
    if (!adding)
        return NULL;
    return state->entries ? add_saved(link, state) : add_planned(link, state);
}

bool node_device_raise(const struct inventory_device *device) {
    if (*device->master || !kernel() || !netlink_set(kernel(), (int)device->index, true, 0))
        return false;
    (void)ARRAY_PUT(raised, device->name);
    return true;
}

void node_devices_lower(void) {
    ARRAY_EACH (name, raised)
        if (if_nametoindex(*name))
            (void)netlink_set(kernel(), (int)if_nametoindex(*name), false, 0);
    raised.count = 0;
}
