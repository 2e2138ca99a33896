/* What netplan's files say of each device, and the file that `braid up` adds to them. */
#include "agent/node.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static int by_name(const void *a, const void *b) {
    return strcmp(strrchr(*(const char *const *)a, '/'), strrchr(*(const char *const *)b, '/'));
}

/* As netplan takes them: in the order of their names, and of one name only the first folder's. */
static size_t list_files(const char ***paths) {
    static const char *const folders[] = {"/run/netplan", "/etc/netplan", "/lib/netplan"};
    json_t *seen = cli_json_keep(json_object());
    const char *key;
    json_t *path;
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        JSON_EACH (entry, node_list(folders[i])) {
            const char *name = json_string_value(entry);
            if (cli_ends_with(name, ".yaml") && !json_object_get(seen, name))
                cli_set_text(seen, name, node_path("%s/%s", folders[i], name));
        }
    }
    *paths = cli_keep(cli_allocate(json_object_size(seen), sizeof **paths));
    json_object_foreach (seen, key, path)
        (*paths)[count++] = json_string_value(path);
    qsort(*paths, count, sizeof **paths, by_name);
    return count;
}

/* A later file adds to a definition's lists, and replaces its other values. */
static void merge(json_t *definitions, const char *id, json_t *more, const char *path) {
    const char *key;
    json_t *value;
    if (!json_object_get(definitions, id))
        json_object_set_new(definitions, id, json_pack("{s[]}", "files"));
    json_t *definition = json_object_get(definitions, id);
    json_array_append_new(json_object_get(definition, "files"), cli_json_text(path));
    json_object_foreach (more, key, value)
        if (json_array_extend(json_object_get(definition, key), value) != 0 &&
            strcmp(key, "files") != 0)
            json_object_set_new(definition, key, json_deep_copy(value));
}

static const char *read_definitions(json_t *definitions) {
    static const char *const sections[] = {"ethernets", "bonds",   "bridges",      "vlans",
                                           "wifis",     "tunnels", "dummy-devices"};
    const char **paths;
    size_t count = list_files(&paths);
    for (size_t i = 0; i < count; i++) {
        json_t *file;
        NODE_TRY(node_yaml_read(paths[i], &file));
        for (size_t s = 0; s < COUNT_OF(sections); s++) {
            const char *id;
            json_t *definition;
            json_object_foreach (json_object_get(json_object_get(file, "network"), sections[s]), id,
                                 definition)
                if (json_is_object(definition))
                    merge(definitions, id, definition, paths[i]);
        }
    }
    return NULL;
}

static bool fits_pattern(const json_t *pattern, const char *text, int flags) {
    JSON_EACH (one, pattern)
        if (json_is_string(one) && fnmatch(json_string_value(one), text, flags) == 0)
            return true;
    return !pattern ||
           (json_is_string(pattern) && !fnmatch(json_string_value(pattern), text, flags));
}

static bool applies_to(const char *id, const json_t *definition, const json_t *device) {
    const json_t *match = json_object_get(definition, "match");
    const char *name = cli_text_at(device, "name");
    if (!match)
        return strcmp(id, name) == 0;
    if (strcmp(cli_text_at(definition, "set-name"), name) == 0)
        return true;
    return *cli_text_at(device, "mac") && fits_pattern(json_object_get(match, "name"), name, 0) &&
           fits_pattern(json_object_get(match, "macaddress"), cli_text_at(device, "mac"),
                        FNM_CASEFOLD) &&
           fits_pattern(json_object_get(match, "driver"), cli_text_at(device, "driver"), 0);
}

static bool is_yes(const char *word) {
    return !strcasecmp(word, "true") || !strcasecmp(word, "yes") || !strcasecmp(word, "on") ||
           !strcasecmp(word, "y");
}

static json_t *profile_of(const char *id, const json_t *definition, const json_t *devices) {
    const json_t *files = json_object_get(definition, "files");
    json_t *profile = json_pack(
        "{so sO sI s[] s[] s[] sI sb}", "name", cli_json_text(id), "file",
        json_array_get(files, json_array_size(files) - 1), "line",
        (json_int_t)cli_number_at(definition, NODE_YAML_LINE), "devices", "addresses", "routes",
        "mtu", (json_int_t)strtoll(cli_text_at(definition, "mtu"), NULL, 10), "dynamic",
        is_yes(cli_text_at(definition, "dhcp4")) ||
            cli_json_lists(json_object_get(definition, "link-local"), "ipv4"));
    JSON_EACH (device, devices)
        if (applies_to(id, definition, device))
            json_array_append(json_object_get(profile, "devices"), json_object_get(device, "name"));
    /* An address with options is a mapping of one member. */
    JSON_EACH (address, json_object_get(definition, "addresses")) {
        const char *text = json_is_object(address) ? json_object_iter_key(json_object_iter(address))
                                                   : json_string_value(address);
        if (text && subnet_parse(text).prefix)
            json_array_append_new(json_object_get(profile, "addresses"),
                                  json_string(subnet_text(subnet_parse(text))));
    }
    JSON_EACH (route, json_object_get(definition, "routes"))
        json_array_append_new(json_object_get(profile, "routes"),
                              json_string(subnet_text(subnet_parse(cli_text_at(route, "to")))));
    return profile;
}

const char *node_netplan_profiles(const json_t *devices, json_t *profiles) {
    json_t *definitions = cli_json_keep(json_object());
    const char *id;
    json_t *definition;
    NODE_TRY(read_definitions(definitions));
    json_object_foreach (definitions, id, definition)
        json_array_append_new(profiles, profile_of(id, definition, devices));
    return NULL;
}

/* How many of the devices that a definition applies to are in the plan, and how many are not. */
static void count_devices(const char *id, const json_t *definition, const json_t *devices,
                          const json_t *plan, uint32_t counts[2]) {
    counts[0] = counts[1] = 0;
    JSON_EACH (device, devices)
        if (applies_to(id, definition, device))
            counts[!json_object_get(plan, cli_text_at(device, "name"))]++;
}

/* Bonds, bridges and VLANs go with the devices that they are made of. */
static const char *add_dependents(json_t *definitions, json_t *ids) {
    const char *id;
    json_t *definition;
    for (size_t before = 0; before < json_array_size(ids);) {
        before = json_array_size(ids);
        json_object_foreach (definitions, id, definition) {
            const json_t *members = json_object_get(definition, "interfaces");
            size_t ours = 0;
            JSON_EACH (member, members)
                ours += json_is_string(member) && cli_json_lists(ids, json_string_value(member));
            if (ours && ours < json_array_size(members))
                return cli_format(
                    "%s:%jd: %s joins a cabled fabric port to another device; take the port out "
                    "of it",
                    json_string_value(json_array_get(json_object_get(definition, "files"), 0)),
                    (intmax_t)cli_number_at(definition, NODE_YAML_LINE), cli_printable(id));
            if ((ours || cli_json_lists(ids, cli_text_at(definition, "link"))) &&
                !cli_json_lists(ids, id))
                json_array_append_new(ids, cli_json_text(id));
        }
    }
    return NULL;
}

const char *node_netplan_retire(const json_t *devices, const json_t *plan, json_t *edits) {
    json_t *definitions = cli_json_keep(json_object());
    json_t *ids = cli_json_keep(json_array());
    const char *id;
    json_t *definition;
    uint32_t counts[2];
    NODE_TRY(read_definitions(definitions));
    json_object_foreach (definitions, id, definition) {
        count_devices(id, definition, devices, plan, counts);
        if (counts[0] && !counts[1])
            json_array_append_new(ids, cli_json_text(id));
        /* For node_netplan_text: a name that a retired definition gave, and a pattern that stays.
         */
        JSON_EACH (device, devices)
            if (applies_to(id, definition, device) &&
                (counts[1] || json_object_get(definition, "set-name")))
                json_object_set(device, counts[1] ? "contested" : "renamed", json_true());
    }
    NODE_TRY(add_dependents(definitions, ids));
    JSON_EACH (retired, ids) {
        definition = json_object_get(definitions, json_string_value(retired));
        JSON_EACH (file, json_object_get(definition, "files")) {
            const char *text;
            NODE_TRY(node_yaml_without(json_string_value(file), ids, &text));
            cli_set_text(edits, json_string_value(file), text);
        }
    }
    return NULL;
}

/* JSON's strings, lists and objects are YAML too, so jansson does the quoting. */
static const char *flow(json_t *value) {
    return cli_keep(json_dumps(cli_json_keep(value), JSON_ENCODE_ANY));
}

static const char *device_text(const json_t *device, const char *name, const json_t *state) {
    /* Of two definitions that match a device, networkd takes the first by name. */
    const char *id = cli_flag_at(device, "contested") ? cli_format("00-braid-%s", name) : name;
    const char *text = cli_format("    %s:\n", flow(cli_json_text(id)));
    if (cli_flag_at(device, "renamed"))
        text = cli_format("%s      match: {macaddress: \"%s\"}\n      set-name: %s\n", text,
                          cli_text_at(device, "mac"), flow(cli_json_text(name)));
    else if (id != name)
        text = cli_format("%s      match: {name: %s}\n", text, flow(cli_json_text(name)));
    text = cli_format("%s      renderer: networkd\n      optional: true\n      accept-ra: false\n"
                      "      mtu: %jd\n      addresses: %s\n",
                      text, (intmax_t)cli_number_at(state, "mtu"),
                      flow(json_incref(json_object_get(state, "addresses"))));
    JSON_EACH (route, json_object_get(state, "routes"))
        text = cli_format("%s%s        - {to: %s, via: %s, from: %s}\n", text,
                          route_at ? "" : "      routes:\n", cli_text_at(route, "to"),
                          cli_text_at(route, "via"), cli_text_at(route, "source"));
    return text;
}

const char *node_netplan_text(const json_t *devices, const json_t *plan) {
    const char *text = "";
    JSON_EACH (device, devices) {
        const char *name = cli_text_at(device, "name");
        if (json_array_size(json_object_get(json_object_get(plan, name), "addresses")))
            text = cli_join(text, "", device_text(device, name, json_object_get(plan, name)));
    }
    return *text ? cli_format("# Written by `braid up`, and removed by `braid down`.\n"
                              "network:\n  version: 2\n  ethernets:\n%s",
                              text)
                 : NULL;
}
