/* NetworkManager's profiles, which it keeps as key files. */
#include "agent/node.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static char *trim(char *text) {
    for (size_t length = strlen(text); length && strchr(" \t\r", text[length - 1]);)
        text[--length] = '\0';
    return text + strspn(text, " \t");
}

/* Each value under "group.key". */
static json_t *read_keys(const char *path) {
    char *rest = cli_file_read(path, NODE_FILE_MAX, NULL);
    json_t *keys = rest ? cli_json_keep(json_object()) : NULL;
    const char *group = "";
    for (char *line; (line = strsep(&rest, "\n"));) {
        line = trim(line);
        if (*line == '[') {
            group = cli_format("%.*s", (int)strcspn(line + 1, "]"), line + 1);
            group = strcmp(group, "802-3-ethernet") == 0 ? "ethernet" : group;
        } else if (*line != '#' && strchr(line, '=')) {
            const char *key = trim(strsep(&line, "="));
            cli_set_text(keys, cli_format("%s.%s", group, key), trim(line));
        }
    }
    return keys;
}

/* One that names no device may go to any, and is left alone. */
static bool applies_to(const json_t *keys, const json_t *device) {
    const char *name = cli_text_at(keys, "connection.interface-name");
    const char *mac = cli_text_at(keys, "ethernet.mac-address");
    char *patterns = cli_format("%s", cli_text_at(keys, "match.interface-name"));
    if (*name || *mac)
        return (!*name || strcmp(name, cli_text_at(device, "name")) == 0) &&
               (!*mac || strcasecmp(mac, cli_text_at(device, "mac")) == 0);
    for (const char *pattern; (pattern = strsep(&patterns, ";"));)
        if (fnmatch(pattern, cli_text_at(device, "name"), 0) == 0)
            return true;
    return false;
}

static json_t *profile_of(const char *path, json_t *keys, const json_t *devices) {
    const char *method = cli_text_at(keys, "ipv4.method");
    json_t *profile = json_pack(
        "{so so s[] s[] s[] sI sb sb}", "name", cli_json_text(cli_text_at(keys, "connection.id")),
        "file", cli_json_text(path), "devices", "addresses", "routes", "mtu",
        (json_int_t)strtoll(cli_text_at(keys, "ethernet.mtu"), NULL, 10), "dynamic",
        !strcmp(method, "auto") || !strcmp(method, "link-local"), "manual",
        !strcmp(cli_text_at(keys, "connection.autoconnect"), "false"));
    const char *key;
    json_t *value;
    JSON_EACH (device, devices)
        if (applies_to(keys, device))
            json_array_append(json_object_get(profile, "devices"), json_object_get(device, "name"));
    json_object_foreach (keys, key, value) {
        const char *text = json_string_value(value);
        struct subnet first = subnet_parse(cli_format("%.*s", (int)strcspn(text, ",;"), text));
        const char *list = cli_starts_with(key, "ipv4.address") ? "addresses" : "routes";
        if (first.prefix && (*list == 'a' || cli_starts_with(key, "ipv4.route")))
            json_array_append_new(json_object_get(profile, list), json_string(subnet_text(first)));
    }
    return profile;
}

const char *node_keyfile_profiles(const json_t *devices, json_t *profiles) {
    JSON_EACH (name, node_list(NODE_KEYFILES)) {
        const char *path = node_path(NODE_KEYFILES "/%s", json_string_value(name));
        json_t *keys = read_keys(path);
        if (!keys)
            return cli_format("cannot read %s: %m", path);
        json_array_append_new(profiles, profile_of(path, keys, devices));
    }
    return NULL;
}

const char *node_keyfile_retire(const json_t *devices, const json_t *plan, json_t *edits) {
    json_t *profiles = cli_json_keep(json_array());
    NODE_TRY(node_keyfile_profiles(devices, profiles));
    JSON_EACH (profile, profiles) {
        bool only_ours = json_array_size(json_object_get(profile, "devices"));
        JSON_EACH (name, json_object_get(profile, "devices"))
            only_ours &= json_object_get(plan, json_string_value(name)) != NULL;
        if (only_ours)
            json_object_set(edits, cli_text_at(profile, "file"), json_null());
    }
    return NULL;
}

const char *node_keyfile_text(const char *name, const json_t *state) {
    /* The same from run to run, so that a second run writes the same file. */
    const char *id = node_digest(name, strlen(name));
    const char *text = cli_format(
        "# Written by `braid up`, and removed by `braid down`.\n"
        "[connection]\nid=braid-%s\nuuid=%.8s-%.4s-4%.3s-8%.3s-%.12s\ntype=ethernet\n"
        "interface-name=%s\nautoconnect-priority=100\n\n[ethernet]\nmtu=%jd\n\n"
        "[ipv6]\nmethod=%s\naddr-gen-mode=eui64\n\n[ipv4]\nmethod=manual\nnever-default=true\n",
        name, id, id + 8, id + 12, id + 15, id + 18, name, (intmax_t)cli_number_at(state, "mtu"),
        *node_read("/proc/sys/net/ipv6/conf/all/disable_ipv6") == '0' ? "link-local" : "ignore");
    JSON_EACH (address, json_object_get(state, "addresses"))
        text = cli_format("%saddress%zu=%s\n", text, address_at + 1, json_string_value(address));
    JSON_EACH (route, json_object_get(state, "routes"))
        text = cli_format("%sroute%zu=%s,%s\nroute%zu_options=src=%s\n", text, route_at + 1,
                          cli_text_at(route, "to"), cli_text_at(route, "via"), route_at + 1,
                          cli_text_at(route, "source"));
    return text;
}
