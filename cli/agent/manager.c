/* Who owns the ports, what it will do at boot, and applying a plan through it. */
#include "agent/node.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util/netlink.h"

#define NETPLAN "netplan"
#define NETWORK_MANAGER "NetworkManager"
#define SYSCTL_FILE "/etc/sysctl.d/90-braid.conf"
#define ADDRESS_PATIENCE (40 * SECOND)

static bool has_netplan(void) {
    return node_has("/etc/netplan") && node_run("command -v netplan", 10 * SECOND).status == 0;
}

/* Their files in /run outlast them, and to call on one that is stopped would start it. */
bool node_manager_is_running(const char *manager) {
    const char *unit = strcmp(manager, NETPLAN) == 0 ? "systemd-networkd" : NETWORK_MANAGER;
    return node_run(cli_format("systemctl is-active --quiet %s", unit), 60 * SECOND).status == 0;
}

/* "" where it is neither. netplan starts networkd at boot, if it has a file for it. */
static const char *find_manager(const json_t *devices) {
    bool claimed = false;
    JSON_EACH (device, devices) {
        const char *path =
            cli_format("/run/NetworkManager/devices/%jd", (intmax_t)cli_number_at(device, "index"));
        claimed |= json_object_get(device, "port") && !strcmp(node_field(path, "managed="), "true");
    }
    if (claimed && node_manager_is_running(NETWORK_MANAGER))
        return NETWORK_MANAGER;
    return has_netplan() && !node_networkd_is_masked() ? NETPLAN : "";
}

/* The kernel's reports of GPU faults since boot; NULL if its log is not ours to read. */
static json_t *find_xids(void) {
    char record[8192];
    int fd = open(node_path("/dev/kmsg"), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    json_t *xids = fd < 0 ? NULL : json_array();
    for (ssize_t size; xids && ((size = read(fd, record, sizeof record - 1)) > 0 ||
                                (size < 0 && errno == EPIPE));) {
        record[MAX(size, 0)] = '\0';
        for (const char *at = record; (at = strstr(at, "NVRM: Xid (")) && (at = strstr(at, "): "));)
            json_array_append_new(xids, json_integer(strtol(at + 3, NULL, 10)));
    }
    if (fd >= 0)
        close(fd);
    return xids;
}

static const char *find_firewall(void) {
    if (strcmp(node_field("/etc/ufw/ufw.conf", "ENABLED="), "yes") == 0)
        return "ufw";
    return node_has("/run/firewalld") ? "firewalld" : "";
}

static void describe_journal(json_t *reply) {
    const char *why;
    const char *path;
    json_t *digest;
    json_t *journal = node_journal_read(NODE_SYSTEM, &why);
    json_t *edited = json_array();
    cli_set_text(reply, "journal_trouble", why);
    json_object_set(reply, "plan", json_object_get(journal, "plan"));
    json_object_set(reply, "pending", json_boolean(json_object_get(journal, "pending")));
    json_object_foreach (json_object_get(journal, "written"), path, digest)
        if (strcmp(node_file_digest(node_file_state(path)),
                   cli_text_at(json_object_get(journal, "written"), path)) != 0)
            json_array_append_new(edited, cli_json_text(path));
    json_object_set_new(reply, "edited", edited);
}

/* What only root may see. It holds no file's text, and so no secret. */
const char *node_setup(const json_t *request, json_t *reply) {
    const json_t *devices = node_survey_devices();
    const char *manager = find_manager(devices);
    json_t *profiles = json_array();
    const char *why = *manager ? node_netplan_profiles(devices, profiles) : NULL;
    (void)request;
    if (!why && strcmp(manager, NETWORK_MANAGER) == 0)
        why = node_keyfile_profiles(devices, profiles);
    cli_set_text(reply, "manager", manager);
    cli_set_text(reply, "profile_trouble", why);
    cli_set_text(reply, "firewall", find_firewall());
    json_object_set_new(reply, "profiles", profiles);
    json_object_set_new(reply, "xids", find_xids());
    json_object_set(reply, "jobs", node_jobs());
    json_object_set(reply, "root", json_boolean(geteuid() == 0));
    describe_journal(reply);
    return NULL;
}

const char *node_manager_reload(const char *manager, bool running, const json_t *states,
                                bool ours) {
    const char *line = "nmcli connection reload";
    if (has_netplan())
        NODE_TRY(node_networkd_generate(states));
    if (!running)
        return NULL;
    if (strcmp(manager, NETPLAN) == 0)
        return node_networkd_reload(states, ours);
    JSON_EACH (device, ours ? node_devices() : NULL) {
        const char *name = cli_text_at(device, "name");
        if (json_array_size(json_object_get(json_object_get(states, name), "addresses")) &&
            cli_flag_at(device, "carrier"))
            line = cli_format("%s && nmcli --wait 0 connection up id %s", line,
                              cli_quote(cli_format("braid-%s", name)));
    }
    return node_must_run(line);
}

const char *node_manager_await(const json_t *states, int64_t patience) {
    for (int64_t deadline = base_now() + patience;; base_sleep(100 * MILLISECOND)) {
        const char *late = NULL;
        JSON_EACH (device, node_devices())
            if (!node_device_holds(device, json_object_get(states, cli_text_at(device, "name"))))
                late = cli_text_at(device, "name");
        if (!late || base_now() > deadline)
            return late;
    }
}

static const char *sysctl_text(json_t *states) {
    const char *text = "# Written by `braid up`, and removed by `braid down`.\n";
    const char *name;
    const char *key;
    json_t *state;
    json_t *value;
    json_object_foreach (states, name, state)
        json_object_foreach (json_object_get(state, "settings"), key, value)
            text = cli_format("%s-net/ipv4/conf/%s/%s = %s\n", text, name, key,
                              json_string_value(value));
    return text;
}

static const char *list_edits(const char *manager, const json_t *devices, json_t *states,
                              json_t *edits) {
    bool netplan = strcmp(manager, NETPLAN) == 0;
    const char *name;
    json_t *state;
    NODE_TRY(node_netplan_retire(devices, states, edits));
    NODE_TRY(node_keyfile_retire(devices, states, edits));
    cli_set_text(edits, node_path(NODE_NETPLAN_FILE),
                 netplan ? node_netplan_text(devices, states) : NULL);
    json_object_foreach (netplan ? NULL : states, name, state)
        if (json_array_size(json_object_get(state, "addresses")))
            cli_set_text(edits, node_path(NODE_KEYFILES "/braid-%s.nmconnection", name),
                         node_keyfile_text(name, state));
    cli_set_text(edits, node_path(SYSCTL_FILE), sysctl_text(states));
    return NULL;
}

/* The files that would change, each with "write", "edit" or "remove". */
static json_t *describe_edits(json_t *edits) {
    json_t *files = json_object();
    const char *path;
    json_t *value;
    json_object_foreach (edits, path, value) {
        const char *now = cli_file_read(path, NODE_FILE_MAX, NULL);
        const char *text = json_string_value(value);
        if (!text && now)
            cli_set_text(files, path, "remove");
        else if (text && (!now || strcmp(now, text) != 0))
            cli_set_text(files, path, now ? "edit" : "write");
    }
    return files;
}

/* The addresses to wait for: the plan's where there is a cable, and those that a reload may take
 * from the other devices for a moment. */
static json_t *awaited_states(const json_t *devices, const json_t *states) {
    json_t *awaited = cli_json_keep(json_object());
    JSON_EACH (device, devices) {
        const char *name = cli_text_at(device, "name");
        json_t *state = json_object_get(states, name);
        const char *kind = cli_text_at(device, "kind");
        if (cli_flag_at(device, "carrier") && (state || !*kind || strcmp(kind, "veth") == 0))
            json_object_set(awaited, name, state ? state : device);
    }
    return awaited;
}

/* Gives each state, as they were first found, the settings that only the last plan had a say in. */
static void release_settings(const json_t *journal, json_t *states) {
    const json_t *last = json_object_get(json_object_get(journal, "plan"), "devices");
    const json_t *found = json_object_get(json_object_get(journal, "before"), "devices");
    const char *name;
    const char *key;
    json_t *state;
    json_t *value;
    json_object_foreach (states, name, state) {
        json_t *released = cli_json_keep(json_object());
        json_object_foreach (json_object_get(json_object_get(found, name), "settings"), key, value)
            if (json_object_get(json_object_get(json_object_get(last, name), "settings"), key))
                json_object_set(released, key, value);
        json_object_update(released, json_object_get(state, "settings"));
        json_object_set(state, "settings", released);
    }
}

/* {plan: {devices: {NAME: state}, ...}, persist, dry}; gives {files, stopped}. */
const char *node_apply(const json_t *request, json_t *reply) {
    const json_t *plan = json_object_get(request, "plan");
    json_t *states = json_object_get(plan, "devices");
    json_t *edits = cli_json_keep(json_object());
    const json_t *devices = node_survey_devices();
    const char *manager = cli_flag_at(request, "persist") ? find_manager(devices) : "";
    bool running = *manager && node_manager_is_running(manager);
    const char *key;
    json_t *value;
    NODE_TRY(netlink_load());
    json_object_set(reply, "stopped", json_boolean(*manager && !running));
    if (*manager)
        NODE_TRY(list_edits(manager, devices, states, edits));
    json_object_set_new(reply, "files", describe_edits(edits));
    if (cli_flag_at(request, "dry"))
        return NULL;

    const char *unread;
    const json_t *journal = node_journal_read(NODE_SYSTEM, &unread);
    NODE_TRY(node_journal_note_network(plan, manager));
    release_settings(journal, states);
    json_object_foreach (edits, key, value)
        NODE_TRY(node_journal_put(NODE_SYSTEM, key, json_string_value(value),
                                  cli_ends_with(key, SYSCTL_FILE) ? 0644 : 0600, false));
    /* Under a manager, the addresses must be its doing, or they would prove nothing of a reboot. */
    json_object_foreach (states, key, value)
        NODE_TRY(node_device_set(key, value, !running));
    if (*manager)
        NODE_TRY(node_manager_reload(manager, running, states, true));
    if (!running)
        return NULL;
    const char *late = node_manager_await(awaited_states(devices, states), ADDRESS_PATIENCE);
    if (late)
        return cli_format("%s took the files, but %s lacks its address after %d s; see `journalctl "
                          "-u systemd-networkd -u NetworkManager`",
                          manager, late, (int)(ADDRESS_PATIENCE / SECOND));
    json_object_foreach (states, key, value)
        NODE_TRY(node_device_set(key, value, false));
    return NULL;
}
