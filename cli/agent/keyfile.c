/* NetworkManager's profiles, which it keeps as key files. */
#include "agent/change.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define FOLDER "/etc/NetworkManager/system-connections"

/* Names each value "group.key". */
static struct pairs read_keys(char *rest) {
    struct pairs keys = {0};
    const char *group = "";
    for (char *line; (line = strsep(&rest, "\n"));) {
        line = cli_trim(line);
        if (*line == '[') {
            group = cli_format("%.*s", (int)strcspn(line + 1, "]"), line + 1);
            if (strcmp(group, "802-3-ethernet") == 0)
                group = "ethernet";
        } else if (*line != '#' && strchr(line, '=')) {
            const char *key = cli_trim(strsep(&line, "="));
            ARRAY_PUT(keys, cli_format("%s.%s", group, key))->value = cli_trim(line);
        }
    }
    return keys;
}

/* A profile that names no device may go to any, and is left alone. */
static bool applies_to(struct pairs keys, const struct inventory_device *device) {
    const char *name = pairs_value(keys, "connection.interface-name");
    const char *mac = pairs_value(keys, "ethernet.mac-address");
    if (*name || *mac)
        return (!*name || strcmp(name, device->name) == 0) &&
               (!*mac || strcasecmp(mac, device->mac) == 0);
    ARRAY_EACH (pattern, texts_split_at(pairs_value(keys, "match.interface-name"), ";"))
        if (fnmatch(*pattern, device->name, 0) == 0)
            return true;
    return false;
}

static struct net_profile profile_of(const char *path, struct pairs keys,
                                     struct inventory_devices devices) {
    const char *method = pairs_value(keys, "ipv4.method");
    struct net_profile profile = {
        .name = pairs_value(keys, "connection.id"),
        .file = path,
        .mtu = strtoll(pairs_value(keys, "ethernet.mtu"), NULL, 10),
        .dynamic = strcmp(method, "auto") == 0 || strcmp(method, "link-local") == 0,
        .manual = strcmp(pairs_value(keys, "connection.autoconnect"), "false") == 0};
    ARRAY_EACH (device, devices)
        if (applies_to(keys, device))
            *ARRAY_ADD(profile.devices) = device->name;
    ARRAY_EACH (key, keys) {
        struct subnet first =
            subnet_parse(cli_format("%.*s", (int)strcspn(key->value, ",;"), key->value));
        if (first.prefix && cli_starts_with(key->name, "ipv4.address"))
            *ARRAY_ADD(profile.addresses) = subnet_text(first);
        else if (first.prefix && cli_starts_with(key->name, "ipv4.route"))
            *ARRAY_ADD(profile.routes) = subnet_text(first);
    }
    return profile;
}

const char *node_keyfile_profiles(struct inventory_devices devices, struct net_profiles *profiles) {
    ARRAY_EACH (name, node_list(FOLDER, "*")) {
        const char *path = NODE_PATH(FOLDER "/%s", *name);
        char *text = cli_file_read(path, NODE_FILE_MAX, NULL);
        if (!text)
            return cli_format("cannot read %s: %m", path);
        *ARRAY_ADD(*profiles) = profile_of(path, read_keys(text), devices);
    }
    return NULL;
}

/* The same from run to run, so that a second run writes the same file. */
static const char *uuid_of(const char *device) {
    const char *id = node_digest(device, strlen(device));
    return cli_format("%.8s-%.4s-4%.3s-8%.3s-%.12s", id, id + 8, id + 12, id + 15, id + 18);
}

const char *node_keyfile_moved(const char *device) {
    return NODE_PATH("/etc/netplan/90-NM-%s.yaml", uuid_of(device));
}

static const char *profile_text(const struct device_state *state) {
    const char *text = cli_format(
        WRITTEN_BY_UP
        "[connection]\nid=braid-%s\nuuid=%s\ntype=ethernet\n"
        "interface-name=%s\nautoconnect-priority=100\n\n[ethernet]\nmtu=%jd\n\n"
        "[ipv6]\nmethod=%s\naddr-gen-mode=eui64\n\n[ipv4]\nmethod=manual\nnever-default=true\n",
        state->name, uuid_of(state->name), state->name, state->mtu,
        *NODE_READ("/proc/sys/net/ipv6/conf/all/disable_ipv6") == '0' ? "link-local" : "ignore");
    for (uint32_t i = 0; i < state->addresses.count; i++)
        text = cli_format("%saddress%u=%s\n", text, i + 1, state->addresses.items[i]);
    for (uint32_t i = 0; i < state->routes.count; i++) {
        const struct netlink_route *route = &state->routes.items[i];
        text = cli_format("%sroute%u=%s,%s\nroute%u_options=src=%s\n", text, i + 1, route->to,
                          route->via, i + 1, route->source);
    }
    return text;
}

const char *node_keyfile_edit(struct inventory_devices devices, struct device_states planned,
                              bool ours, struct pairs *edits) {
    struct net_profiles profiles = {0};
    NODE_TRY(node_keyfile_profiles(devices, &profiles));
    ARRAY_EACH (profile, profiles) {
        bool only_planned = profile->devices.count;
        ARRAY_EACH (name, profile->devices)
            only_planned &= ARRAY_FIND(planned, *name) != NULL;
        if (only_planned)
            ARRAY_PUT(*edits, profile->file)->value = NULL;
    }
    ARRAY_EACH (state, planned)
        if (ours && state->addresses.count)
            ARRAY_PUT(*edits, NODE_PATH(FOLDER "/braid-%s.nmconnection", state->name))->value =
                profile_text(state);
    return NULL;
}
