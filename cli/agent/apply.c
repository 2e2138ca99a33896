/* The request "apply": a plan, made real through the node's network manager or else directly. */
#include "agent/change.h"

#include <string.h>

#define SYSCTL_FILE "/etc/sysctl.d/90-braid.conf"
#define ADDRESS_TIMEOUT (40 * SECOND)

static const char *sysctl_text(struct device_states states) {
    const char *text = WRITTEN_BY_UP;
    ARRAY_EACH (state, states)
        ARRAY_EACH (setting, state->settings)
            text = cli_format("%s-net/ipv4/conf/%s/%s = %s\n", text, state->name, setting->name,
                              setting->value);
    return text;
}

static const char *list_edits(const char *manager, struct inventory_devices devices,
                              struct device_states states, struct pairs *edits) {
    bool netplan = strcmp(manager, NETPLAN) == 0;
    NODE_TRY(node_netplan_edit(devices, states, netplan, edits));
    NODE_TRY(node_keyfile_edit(devices, states, !netplan, edits));
    ARRAY_PUT(*edits, NODE_PATH(SYSCTL_FILE))->value = sysctl_text(states);
    return NULL;
}

/* A manager takes from a port what its new profile lacks. The command lists the IPv4 itself. */
static void describe_ipv6_losses(const struct inventory_device *device, struct pairs *actions) {
    struct saved_entries entries = node_entries_of(device->index);
    struct texts lost = {0};
    ARRAY_EACH (address, entries.addresses)
        if (!address->of_note)
            *ARRAY_ADD(lost) = cli_format("the address %s", address->address);
    ARRAY_EACH (route, entries.routes)
        if (!route->of_note)
            *ARRAY_ADD(lost) = cli_format("the route to %s", route->to);
    if (lost.count)
        ARRAY_PUT(*actions, cli_format("take    from %s", device->name))->value =
            texts_join(lost, ", ");
}

static struct pairs describe_devices(struct inventory_devices devices, struct device_states states,
                                     bool managed) {
    struct pairs actions = {0};
    ARRAY_EACH (device, devices) {
        const struct device_state *state = ARRAY_FIND(states, device->name);
        if (state)
            node_settings_describe(state, &actions);
        if (state && managed)
            describe_ipv6_losses(device, &actions);
    }
    return actions;
}

/* The addresses to wait for: the plan's where there is a cable, and those that a reload may take
 * from the other devices for a moment. */
static struct device_states awaited_states(struct inventory_devices devices,
                                           struct device_states planned) {
    struct device_states awaited = {0};
    ARRAY_EACH (device, devices) {
        const struct device_state *state = ARRAY_FIND(planned, device->name);
        if (!device->carrier)
            continue;
        if (state)
            *ARRAY_ADD(awaited) = *state;
        else if (!*device->kind || strcmp(device->kind, "veth") == 0)
            *ARRAY_ADD(awaited) = (struct device_state){
                .name = device->name, .addresses = device->addresses, .leased = device->leased};
    }
    return awaited;
}

/* A setting that the last plan had, and this one has not, returns to the value first found. */
static void release_settings(const struct journal *journal, struct device_state *state) {
    const struct device_state *last = ARRAY_FIND(journal->plan->devices, state->name);
    const struct device_state *found = ARRAY_FIND(journal->before.devices, state->name);
    if (!last || !found)
        return;
    ARRAY_EACH (setting, found->settings)
        if (ARRAY_FIND(last->settings, setting->name) &&
            !ARRAY_FIND(state->settings, setting->name))
            *ARRAY_ADD(state->settings) = *setting;
}

const char *node_apply(const struct apply_request *request, struct apply_reply *reply) {
    struct pairs edits = {0};
    struct journal *journal;
    NODE_TRY(netlink_load());
    struct device_states states = request->plan.devices;
    struct inventory_devices devices = node_inventory_devices();
    const char *manager = request->persist ? node_manager_find(devices) : NULL;
    bool running = manager && node_manager_is_running(manager);
    if (manager)
        NODE_TRY(list_edits(manager, devices, states, &edits));
    *reply = (struct apply_reply){.files = node_edits_describe(edits),
                                  .actions = describe_devices(devices, states, manager),
                                  .stopped = manager && !running};
    if (manager)
        NODE_TRY(node_netplan_dependents(devices, states, &reply->actions));
    if (request->dry)
        return NULL;

    NODE_TRY(node_journal_read(NODE_SYSTEM, &journal));
    NODE_TRY(node_journal_record_plan(&request->plan, manager));
    ARRAY_EACH (edit, edits) {
        mode_t mode = cli_ends_with(edit->name, SYSCTL_FILE) ? 0644 : 0600;
        NODE_TRY(node_journal_write_file(NODE_SYSTEM, edit->name, edit->value, mode));
    }
    ARRAY_EACH (state, states) {
        if (journal && journal->plan)
            release_settings(journal, state);
        /* Under a manager, the addresses must be its doing, or they would prove nothing of a
         * reboot. */
        NODE_TRY(node_device_set(state, !running));
    }
    if (manager)
        NODE_TRY(node_manager_reload(manager, running, states, true));
    if (!running)
        return NULL;
    const char *late = node_manager_await(awaited_states(devices, states), ADDRESS_TIMEOUT);
    if (late)
        return cli_format("%s took the files, but %s lacks its address after %d s; see `journalctl "
                          "-u systemd-networkd -u NetworkManager`",
                          manager, late, (int)(ADDRESS_TIMEOUT / SECOND));
    ARRAY_EACH (state, states)
        NODE_TRY(node_device_set(state, false));
    return NULL;
}
