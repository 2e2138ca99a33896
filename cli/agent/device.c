/* Changes to the running kernel's devices. */
#include "agent/node.h"

#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <linux/rtnetlink.h>

#include "util/netlink.h"

static json_t *raised; /* the indexes of devices that are up only to be probed, by name */

static struct netlink *kernel(void) {
    static struct netlink *netlink;
    return netlink || netlink_load() ? netlink : (netlink = netlink_open());
}

static const char *setting_path(const char *device, const char *name) {
    return cli_format("/proc/sys/net/ipv4/conf/%s/%s", device, name);
}

json_t *node_device_state(const char *name) {
    static const char *const settings[] = {"arp_ignore", "arp_announce", "forwarding", "rp_filter"};
    const json_t *device = node_named(node_devices(), name);
    json_t *state = cli_json_keep(json_pack(
        "{sb sI ss sO? sO? s[] s{} sO}", "up",
        cli_flag_at(device, "up") && !json_object_get(raised, name), "mtu",
        (json_int_t)cli_number_at(device, "mtu"), "master", cli_text_at(device, "master"),
        "addresses", json_object_get(device, "addresses"), "leased",
        json_object_get(device, "leased"), "routes", "settings", "entries", node_entries(device)));
    JSON_EACH (route, node_routes())
        if (strcmp(cli_text_at(route, "device"), name) == 0 &&
            cli_number_at(route, "protocol") != RTPROT_KERNEL)
            json_array_append(json_object_get(state, "routes"), route);
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        char value[16];
        if (base_read_line(value, sizeof value, "%s", setting_path(name, settings[i])))
            cli_set_text(json_object_get(state, "settings"), settings[i], value);
    }
    return state;
}

static bool lists_route(const json_t *routes, const json_t *route) {
    JSON_EACH (other, routes)
        if (!strcmp(cli_text_at(other, "to"), cli_text_at(route, "to")) &&
            !strcmp(cli_text_at(other, "via"), cli_text_at(route, "via")) &&
            !strcmp(cli_text_at(other, "device"), cli_text_at(route, "device")) &&
            cli_number_at(other, "protocol") == cli_number_at(route, "protocol") &&
            cli_number_at(other, "table") == cli_number_at(route, "table"))
            return true;
    return false;
}

/* False, with errno, unless it is now as was asked. */
static bool replay(const json_t *device, const json_t *entries, const json_t *one, bool add) {
    int64_t age = time(NULL) - cli_number_at(entries, "time");
    struct netlink_entry entry = {.age = (uint32_t)MIN(MAX(age, 0), INT32_MAX),
                                  .index = (int)cli_number_at(device, "index")};
    entry.message = base64_decode(cli_text_at(one, "message"), &entry.size);
    entry.size = entry.message ? entry.size : 0;
    return netlink_replay(kernel(), entry, add) ||
           (add ? errno == EEXIST : errno == ESRCH || errno == EADDRNOTAVAIL);
}

/* On the way back a lease stays, since its server may have given it anew. */
static bool may_remove(const json_t *entry, const json_t *state) {
    return cli_flag_at(entry, "of_note") && cli_number_at(entry, "protocol") != RTPROT_KERNEL &&
           !(cli_flag_at(entry, "leased") && json_object_get(state, "entries"));
}

static const char *remove_extras(const json_t *device, const json_t *state) {
    const char *name = cli_text_at(device, "name");
    const json_t *now = node_entries(device);
    JSON_EACH (route, json_object_get(now, "routes"))
        if (may_remove(route, state) && !lists_route(json_object_get(state, "routes"), route) &&
            !replay(device, now, route, false))
            return cli_format("cannot remove the route to %s through %s: %m",
                              cli_text_at(route, "to"), name);
    JSON_EACH (address, json_object_get(now, "addresses"))
        if (may_remove(address, state) &&
            !cli_json_lists(json_object_get(state, "addresses"), cli_text_at(address, "address")) &&
            !replay(device, now, address, false))
            return cli_format("cannot take %s from %s: %m", cli_text_at(address, "address"), name);
    return NULL;
}

static const char *address_failure(const json_t *device, const char *address) {
    return cli_format("cannot give %s the address %s: %m", cli_text_at(device, "name"), address);
}

static const char *route_failure(const json_t *route) {
    return cli_format("cannot add the route to %s through %s: %m", cli_text_at(route, "to"),
                      cli_text_at(route, "device"));
}

static const char *add_planned(const json_t *device, const json_t *state) {
    int index = (int)cli_number_at(device, "index");
    JSON_EACH (address, json_object_get(state, "addresses")) {
        struct subnet own = subnet_parse(json_string_value(address));
        if (!netlink_add_address(kernel(), index, own.address, own.prefix) && errno != EEXIST)
            return address_failure(device, json_string_value(address));
    }
    const json_t *present = node_routes();
    JSON_EACH (route, json_object_get(state, "routes")) {
        struct subnet to = subnet_parse(cli_text_at(route, "to"));
        struct netlink_new_route entry = {.to = to.address,
                                          .prefix = to.prefix,
                                          .via = subnet_parse(cli_text_at(route, "via")).address,
                                          .source =
                                              subnet_parse(cli_text_at(route, "source")).address,
                                          .index = index};
        if (!lists_route(present, route) && !netlink_add_route(kernel(), entry) && errno != EEXIST)
            return route_failure(route);
    }
    return NULL;
}

/* What was leased lapses with its lease, and so may any route that leaned on it. */
static const char *add_found_routes(const json_t *device, const json_t *entries, bool lapsed) {
    const json_t *present = json_object_get(node_entries(device), "routes");
    /* A gateway may be reached by one of the other routes. */
    for (int gateways = 0; gateways < 2; gateways++) {
        JSON_EACH (route, json_object_get(entries, "routes")) {
            int64_t protocol = cli_number_at(route, "protocol");
            if (!*cli_text_at(route, "via") != !gateways || lists_route(present, route) ||
                (lapsed && (protocol == RTPROT_DHCP || protocol == RTPROT_KERNEL)))
                continue;
            if (!replay(device, entries, route, true) && errno != ETIME && !lapsed &&
                !cli_flag_at(route, "leased"))
                return route_failure(route);
        }
    }
    return NULL;
}

static const char *add_found(const json_t *device, const json_t *state) {
    const json_t *entries = json_object_get(state, "entries");
    const json_t *leases = json_object_get(device, "leased");
    bool lapsed = false;
    JSON_EACH (entry, json_object_get(entries, "addresses")) {
        const char *address = cli_text_at(entry, "address");
        if (cli_flag_at(entry, "leased") && json_array_size(leases)) {
            lapsed |= !cli_json_lists(leases, address);
        } else if (!replay(device, entries, entry, true)) {
            if (errno != ETIME)
                return address_failure(device, address);
            lapsed = true;
        }
    }
    return cli_flag_at(state, "up") ? add_found_routes(device, entries, lapsed) : NULL;
}

static const char *write_settings(const char *name, json_t *settings) {
    const char *key;
    json_t *value;
    json_object_foreach (settings, key, value) {
        char now[16];
        const char *path = setting_path(name, key);
        const char *wanted = cli_text_at(settings, key);
        if (base_read_line(now, sizeof now, "%s", path) && strcmp(now, wanted) == 0)
            continue;
        int fd = open(path, O_WRONLY | O_CLOEXEC);
        const char *why = fd < 0 || write(fd, wanted, strlen(wanted)) < 0
                              ? cli_format("cannot write %s: %m", path)
                              : NULL;
        if (fd >= 0)
            close(fd);
        NODE_TRY(why);
    }
    return NULL;
}

const char *node_device_set(const char *name, const json_t *state, bool adding) {
    const json_t *device = node_named(node_devices(), name);
    int index = (int)cli_number_at(device, "index");
    uint32_t mtu = (uint32_t)cli_number_at(state, "mtu");
    /* With no cable in it, a ConnectX leaves the bus. */
    if (!device)
        return NULL;
    if (!kernel())
        return "cannot change the network; install the package libmnl0";
    json_object_del(raised, name);
    NODE_TRY(remove_extras(device, state));
    if (mtu && mtu != cli_number_at(device, "mtu") && !netlink_set_mtu(kernel(), index, mtu))
        return cli_format("cannot give %s the MTU %u: %m", name, mtu);
    /* A bond takes only a device that is down, and leaves one down. */
    int master = (int)if_nametoindex(cli_text_at(state, "master"));
    bool moves = strcmp(cli_text_at(state, "master"), cli_text_at(device, "master")) != 0;
    if ((moves && !netlink_set(kernel(), index, false, master)) ||
        !netlink_set(kernel(), index, cli_flag_at(state, "up"), master))
        return cli_format("cannot bring %s up or down: %m", name);
    NODE_TRY(write_settings(name, json_object_get(state, "settings")));
    if (!adding)
        return NULL;
    return json_object_get(state, "entries") ? add_found(device, state)
                                             : add_planned(device, state);
}

bool node_device_holds(const json_t *device, const json_t *state) {
    JSON_EACH (address, json_object_get(state, "addresses"))
        if (cli_json_lists(json_object_get(state, "leased"), json_string_value(address))
                ? !json_array_size(json_object_get(device, "leased"))
                : !cli_json_lists(json_object_get(device, "addresses"), json_string_value(address)))
            return false;
    return true;
}

bool node_device_raise(const json_t *device) {
    if (*cli_text_at(device, "master") || !kernel() ||
        !netlink_set(kernel(), (int)cli_number_at(device, "index"), true, 0))
        return false;
    raised = raised ? raised : cli_json_keep(json_object());
    cli_set_number(raised, cli_text_at(device, "name"), cli_number_at(device, "index"));
    return true;
}

void node_devices_lower(void) {
    const char *name;
    json_t *index;
    json_object_foreach (raised, name, index)
        (void)netlink_set(kernel(), (int)json_integer_value(index), false, 0);
    json_object_clear(raised);
}
