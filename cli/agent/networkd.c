/* From netplan's files to networkd's, and having networkd act on the fabric's ports alone. This is
 * in place of `netplan apply`, which reconfigures every device that networkd has, and may restart
 * NetworkManager and flush its devices' addresses. */
#include "agent/node.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#define FOLDER "/run/systemd/network"

bool node_networkd_is_masked(void) {
    return strcmp(node_link("/etc/systemd/system/systemd-networkd.service"), "null") == 0;
}

static bool matches(const char *file, const json_t *device) {
    const char *mac = node_field(file, "PermanentMACAddress=");
    char *patterns = cli_format("%s", node_field(file, "Name="));
    if (*mac && strcasecmp(mac, cli_text_at(device, "mac")) == 0)
        return true;
    for (const char *pattern; (pattern = strsep(&patterns, " "));)
        if (fnmatch(pattern, cli_text_at(device, "name"), 0) == 0)
            return true;
    return false;
}

/* Whether the file is for a device that is at work, and is no part of the change. */
static bool is_for_bystander(const char *name, const json_t *devices, const json_t *states) {
    JSON_EACH (device, devices)
        if (cli_flag_at(device, "carrier") &&
            !json_object_get(states, cli_text_at(device, "name")) &&
            !json_object_get(states, cli_text_at(device, "parent")) &&
            matches(cli_format(FOLDER "/%s", name), device))
            return true;
    return false;
}

static const char *aside(const char *name) {
    return cli_format(".braid-%s~", name);
}

static const char *path_of(const char *name) {
    return node_path(FOLDER "/%s", name);
}

/* netplan writes all of networkd's files anew, and networkd restarts each device whose file is a
 * new one. So the old file is put back where the text is the same, and also for a bystander, lest
 * an edit that its owner has not yet applied take effect now. */
const char *node_networkd_generate(const json_t *states) {
    const char *root = setting_text(SETTING_ROOT);
    const json_t *devices = node_devices();
    const json_t *before = node_list(FOLDER);
    JSON_EACH (entry, before) {
        const char *name = json_string_value(entry);
        (void)unlink(path_of(aside(name)));
        (void)!link(path_of(name), path_of(aside(name)));
    }
    const char *why = node_must_run(
        root ? cli_format("netplan generate --root-dir %s", cli_quote(root)) : "netplan generate");
    JSON_EACH (entry, node_list(FOLDER)) {
        const char *name = json_string_value(entry);
        if (!cli_json_lists(before, name) && is_for_bystander(name, devices, states))
            (void)unlink(path_of(name));
    }
    JSON_EACH (entry, before) {
        const char *name = json_string_value(entry);
        if (json_equal(node_file_state(path_of(name)), node_file_state(path_of(aside(name)))) ||
            is_for_bystander(aside(name), devices, states))
            (void)rename(path_of(aside(name)), path_of(name));
        (void)unlink(path_of(aside(name)));
    }
    return why;
}

const char *node_networkd_reload(const json_t *states, bool ours) {
    const char *names = "";
    JSON_EACH (device, node_devices())
        if (json_object_get(states, cli_text_at(device, "name")))
            names = cli_format("%s %s", names, cli_quote(cli_text_at(device, "name")));
    /* Reloading reconfigures what changed. The rest is for a device that has left its file. */
    NODE_TRY(node_must_run("networkctl reload"));
    return ours && *names ? node_must_run(cli_format("networkctl reconfigure --%s", names)) : NULL;
}
