/* From netplan's files to networkd's, and having networkd act on the fabric's ports alone. This is
 * in place of `netplan apply`, which reconfigures every device that networkd has, and may restart
 * NetworkManager and flush its devices' addresses. */
#include "agent/change.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#define FOLDER "/run/systemd/network"

bool node_networkd_is_masked(void) {
    const char *unit = NODE_PATH("/etc/systemd/system/systemd-networkd.service");
    return strcmp(basename(cli_link_target(unit)), "null") == 0;
}

static bool matches(const char *file, const struct inventory_device *link) {
    const char *mac = node_field(file, "PermanentMACAddress=");
    if (*mac && strcasecmp(mac, link->mac) == 0)
        return true;
    ARRAY_EACH (pattern, texts_split_at(node_field(file, "Name="), " "))
        if (fnmatch(*pattern, link->name, 0) == 0)
            return true;
    return false;
}

/* Whether the file is for a device that is at work, and is no part of the change. */
static bool is_for_bystander(const char *name, struct inventory_devices links,
                             struct device_states states) {
    ARRAY_EACH (link, links)
        if (link->carrier && !ARRAY_FIND(states, link->name) &&
            !(link->parent && ARRAY_FIND(states, link->parent)) &&
            matches(cli_format(FOLDER "/%s", name), link))
            return true;
    return false;
}

static const char *aside(const char *name) {
    return cli_format(".braid-%s~", name);
}

static const char *path_of(const char *name) {
    return NODE_PATH(FOLDER "/%s", name);
}

/* netplan writes all of networkd's files anew, and networkd restarts each device whose file is a
 * new one. So the old file is put back where the text is the same, and also for a bystander, lest
 * an edit that its owner has not yet applied take effect now. */
const char *node_networkd_generate(struct device_states states) {
    const char *root = setting_text(SETTING_ROOT);
    struct inventory_devices links = node_links();
    struct texts before = node_list(FOLDER, "*");
    ARRAY_EACH (name, before) {
        (void)unlink(path_of(aside(*name)));
        (void)!link(path_of(*name), path_of(aside(*name)));
    }
    const char *why = node_must_run(
        root ? cli_format("netplan generate --root-dir %s", cli_quote(root)) : "netplan generate");
    ARRAY_EACH (name, node_list(FOLDER, "*"))
        if (!ARRAY_FIND(before, *name) && is_for_bystander(*name, links, states))
            (void)unlink(path_of(*name));
    ARRAY_EACH (name, before) {
        const char *old_path = path_of(aside(*name));
        struct file_state *old;
        bool same = node_file_read(old_path, &old) && node_file_matches(path_of(*name), old);
        if (same || is_for_bystander(aside(*name), links, states))
            (void)rename(old_path, path_of(*name));
        (void)unlink(old_path);
    }
    return why;
}

const char *node_networkd_reload(struct device_states states, bool ours) {
    const char *names = "";
    ARRAY_EACH (link, node_links())
        if (ARRAY_FIND(states, link->name))
            names = cli_format("%s %s", names, cli_quote(link->name));
    /* Reloading reconfigures what changed. The rest is for a device that has left its file. */
    NODE_TRY(node_must_run("networkctl reload"));
    return ours && *names ? node_must_run(cli_format("networkctl reconfigure --%s", names)) : NULL;
}
