/* Which network manager owns the ports, and having it act on a change. */
#include "agent/change.h"

#include <string.h>

static bool has_netplan(void) {
    return node_has("/etc/netplan") && node_run("command -v netplan", 10 * SECOND).status == 0;
}

/* Their files in /run outlast them, and to call on one that is stopped would start it. */
bool node_manager_is_running(const char *manager) {
    const char *unit = strcmp(manager, NETPLAN) == 0 ? "systemd-networkd" : NETWORK_MANAGER;
    return node_run(cli_format("systemctl is-active --quiet %s", unit), 60 * SECOND).status == 0;
}

/* netplan starts networkd at boot, if it has a file for it. */
const char *node_manager_find(struct inventory_devices devices) {
    bool claimed = false;
    ARRAY_EACH (device, devices) {
        const char *path = cli_format("/run/NetworkManager/devices/%jd", device->index);
        claimed |= device->is_half && strcmp(node_field(path, "managed="), "true") == 0;
    }
    if (claimed && node_manager_is_running(NETWORK_MANAGER))
        return NETWORK_MANAGER;
    return has_netplan() && !node_networkd_is_masked() ? NETPLAN : NULL;
}

const char *node_manager_reload(const char *manager, bool running, struct device_states states,
                                bool ours) {
    const char *line = "nmcli connection reload";
    if (has_netplan())
        NODE_TRY(node_networkd_generate(states));
    if (!running)
        return NULL;
    if (strcmp(manager, NETPLAN) == 0)
        return node_networkd_reload(states, ours);
    ARRAY_EACH (link, node_links()) {
        const struct device_state *state = ARRAY_FIND(states, link->name);
        if (ours && state && state->addresses.count && link->carrier)
            line = cli_format("%s && nmcli --wait 0 connection up id %s", line,
                              cli_quote(cli_format("braid-%s", link->name)));
    }
    return node_must_run(line);
}

/* Any lease will do for another. */
static bool has_addresses(const struct inventory_device *link, const struct device_state *state) {
    ARRAY_EACH (address, state->addresses) {
        bool leased = ARRAY_FIND(state->leased, *address);
        if (leased ? !link->leased.count : !ARRAY_FIND(link->addresses, *address))
            return false;
    }
    return true;
}

const char *node_manager_await(struct device_states states, int64_t timeout) {
    for (int64_t deadline = base_now() + timeout;; base_sleep(100 * MILLISECOND)) {
        const char *late = NULL;
        ARRAY_EACH (link, node_links()) {
            const struct device_state *state = ARRAY_FIND(states, link->name);
            if (state && !has_addresses(link, state))
                late = link->name;
        }
        if (!late || base_now() > deadline)
            return late;
    }
}
