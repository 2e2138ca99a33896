/* What netplan's files say of each device, and the file that `braid up` adds to them. */
#include "agent/change.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define OWN_FILE "/etc/netplan/90-braid.yaml"

/* All that the files say under one id. */
struct definition {
    const char *id;
    struct texts files;
    json_t *yaml;
    uint32_t planned, others; /* of the devices that it applies to: in the plan, and not */
};
struct definitions ARRAY_OF(struct definition);

/* Every key of netplan's is optional. */
static const char *scalar_at(const json_t *yaml, const char *key) {
    const char *text = json_string_value(json_object_get(yaml, key));
    return text ? text : "";
}

static struct texts scalars_at(const json_t *yaml, const char *key) {
    struct texts texts = {0};
    JSON_EACH (item, json_object_get(yaml, key))
        if (json_is_string(item))
            *ARRAY_ADD(texts) = json_string_value(item);
    return texts;
}

static int64_t line_of(const struct definition *definition) {
    return json_integer_value(json_object_get(definition->yaml, NODE_YAML_LINE));
}

/* Each name with its path, as netplan takes them: in order, and of one name only the first. */
static struct pairs list_files(void) {
    struct pairs files = {0};
    ARRAY_EACH (folder, TEXTS_OF("/run/netplan", "/etc/netplan", "/lib/netplan"))
        ARRAY_EACH (name, node_list(*folder, "*.yaml"))
            if (!ARRAY_FIND(files, *name))
                *ARRAY_ADD(files) = (struct pair){*name, NODE_PATH("%s/%s", *folder, *name)};
    ARRAY_SORT(files);
    return files;
}

/* A later file adds to a definition's lists, and replaces its other values. */
static void merge(struct definition *definition, json_t *more, const char *path) {
    const char *key;
    json_t *value;
    if (!definition->yaml)
        definition->yaml = cli_json_keep(json_object());
    *ARRAY_ADD(definition->files) = path;
    json_object_foreach (more, key, value)
        if (json_array_extend(json_object_get(definition->yaml, key), value) != 0)
            json_object_set_new(definition->yaml, key, json_deep_copy(value));
}

static const char *read_definitions(struct definitions *definitions) {
    static const char *const sections[] = {"ethernets", "bonds",   "bridges",      "vlans",
                                           "wifis",     "tunnels", "dummy-devices"};
    ARRAY_EACH (file, list_files()) {
        json_t *yaml;
        NODE_TRY(node_yaml_read(file->value, &yaml));
        for (size_t i = 0; i < COUNT_OF(sections); i++) {
            json_t *section = json_object_get(json_object_get(yaml, "network"), sections[i]);
            const char *id;
            json_t *value;
            json_object_foreach (section, id, value)
                if (json_is_object(value))
                    merge(ARRAY_PUT(*definitions, id), value, file->value);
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

static bool applies_to(const struct definition *definition, const struct inventory_device *device) {
    const json_t *match = json_object_get(definition->yaml, "match");
    if (!match)
        return strcmp(definition->id, device->name) == 0;
    if (strcmp(scalar_at(definition->yaml, "set-name"), device->name) == 0)
        return true;
    return device->driver && fits_pattern(json_object_get(match, "name"), device->name, 0) &&
           fits_pattern(json_object_get(match, "macaddress"), device->mac, FNM_CASEFOLD) &&
           fits_pattern(json_object_get(match, "driver"), device->driver, 0);
}

static bool is_yes(const char *word) {
    return !strcasecmp(word, "true") || !strcasecmp(word, "yes") || !strcasecmp(word, "on") ||
           !strcasecmp(word, "y");
}

static struct net_profile profile_of(const struct definition *definition,
                                     struct inventory_devices devices) {
    const json_t *yaml = definition->yaml;
    struct texts link_local = scalars_at(yaml, "link-local");
    struct net_profile profile = {.name = definition->id,
                                  .file = definition->files.items[definition->files.count - 1],
                                  .line = line_of(definition),
                                  .mtu = strtoll(scalar_at(yaml, "mtu"), NULL, 10),
                                  .dynamic = is_yes(scalar_at(yaml, "dhcp4")) ||
                                             ARRAY_FIND(link_local, "ipv4")};
    ARRAY_EACH (device, devices)
        if (applies_to(definition, device))
            *ARRAY_ADD(profile.devices) = device->name;
    /* An address with options is a mapping of one member. */
    JSON_EACH (address, json_object_get(yaml, "addresses")) {
        const char *text = json_is_object(address) ? json_object_iter_key(json_object_iter(address))
                                                   : json_string_value(address);
        if (text && subnet_parse(text).prefix)
            *ARRAY_ADD(profile.addresses) = subnet_text(subnet_parse(text));
    }
    JSON_EACH (route, json_object_get(yaml, "routes"))
        *ARRAY_ADD(profile.routes) = subnet_text(subnet_parse(scalar_at(route, "to")));
    return profile;
}

const char *node_netplan_profiles(struct inventory_devices devices, struct net_profiles *profiles) {
    struct definitions definitions = {0};
    NODE_TRY(read_definitions(&definitions));
    ARRAY_EACH (definition, definitions)
        *ARRAY_ADD(*profiles) = profile_of(definition, devices);
    return NULL;
}

/* Bonds, bridges and VLANs go with the devices that they are made of. */
static const char *add_dependents(struct definitions definitions, struct texts *ids) {
    for (uint32_t before = 0; before < ids->count;) {
        before = ids->count;
        ARRAY_EACH (definition, definitions) {
            struct texts members = scalars_at(definition->yaml, "interfaces");
            uint32_t ours = 0;
            ARRAY_EACH (member, members)
                ours += ARRAY_FIND(*ids, *member) != NULL;
            if (ours && ours < members.count)
                return cli_format(
                    "%s:%jd: %s joins a cabled fabric port to another device; take the port out "
                    "of it",
                    definition->files.items[0], line_of(definition), cli_printable(definition->id));
            if (ours || ARRAY_FIND(*ids, scalar_at(definition->yaml, "link")))
                (void)ARRAY_PUT(*ids, definition->id);
        }
    }
    return NULL;
}

/* JSON's strings and lists are YAML too, so jansson does the quoting. */
static const char *quoted(json_t *value) {
    return cli_keep(json_dumps(cli_json_keep(value), JSON_ENCODE_ANY));
}

static const char *device_text(struct definitions definitions,
                               const struct inventory_device *device,
                               const struct device_state *state) {
    bool contested = false; /* by a pattern that stays */
    bool renamed = false;   /* by a definition that goes */
    ARRAY_EACH (definition, definitions) {
        if (!applies_to(definition, device))
            continue;
        if (definition->others)
            contested = true;
        else if (json_object_get(definition->yaml, "set-name"))
            renamed = true;
    }
    /* Of two definitions that match a device, networkd takes the first by name. */
    const char *id = contested ? cli_format("00-braid-%s", device->name) : device->name;
    const char *name = quoted(cli_json_text(device->name));
    const char *text = cli_format("    %s:\n", quoted(cli_json_text(id)));
    if (renamed)
        text = cli_format("%s      match: {macaddress: \"%s\"}\n      set-name: %s\n", text,
                          device->mac, name);
    else if (contested)
        text = cli_format("%s      match: {name: %s}\n", text, name);
    text = cli_format("%s      renderer: networkd\n      optional: true\n      accept-ra: false\n"
                      "      mtu: %jd\n      addresses: %s\n%s",
                      text, state->mtu, quoted(schema_pack(&texts_schema, &state->addresses)),
                      state->routes.count ? "      routes:\n" : "");
    ARRAY_EACH (route, state->routes)
        text = cli_format("%s        - {to: %s, via: %s, from: %s}\n", text, route->to, route->via,
                          route->source);
    return text;
}

/* NULL if the plan gives no address. */
static const char *own_text(struct definitions definitions, struct inventory_devices devices,
                            struct device_states planned) {
    const char *text = "";
    ARRAY_EACH (device, devices) {
        const struct device_state *state = ARRAY_FIND(planned, device->name);
        if (state && state->addresses.count)
            text = cli_join(text, "", device_text(definitions, device, state));
    }
    return *text ? cli_format(WRITTEN_BY_UP "network:\n  version: 2\n  ethernets:\n%s", text)
                 : NULL;
}

static const char *find_retired(struct definitions definitions, struct inventory_devices devices,
                                struct device_states planned, struct texts *retired) {
    ARRAY_EACH (definition, definitions) {
        ARRAY_EACH (device, devices) {
            if (!applies_to(definition, device))
                continue;
            if (ARRAY_FIND(planned, device->name))
                definition->planned++;
            else
                definition->others++;
        }
        if (definition->planned && !definition->others)
            *ARRAY_ADD(*retired) = definition->id;
    }
    return add_dependents(definitions, retired);
}

const char *node_netplan_dependents(struct inventory_devices devices, struct device_states planned,
                                    struct pairs *actions) {
    struct definitions definitions = {0};
    struct texts retired = {0};
    NODE_TRY(read_definitions(&definitions));
    NODE_TRY(find_retired(definitions, devices, planned, &retired));
    ARRAY_EACH (id, retired)
        if (!ARRAY_FIND(definitions, *id)->planned)
            ARRAY_PUT(*actions, cli_format("retire  %s,", *id))->value =
                "which is made of the fabric's ports, with its addresses";
    return NULL;
}

const char *node_netplan_edit(struct inventory_devices devices, struct device_states planned,
                              bool ours, struct pairs *edits) {
    struct definitions definitions = {0};
    struct texts retired = {0};
    NODE_TRY(read_definitions(&definitions));
    NODE_TRY(find_retired(definitions, devices, planned, &retired));
    ARRAY_EACH (id, retired) {
        const struct definition *definition = ARRAY_FIND(definitions, *id);
        ARRAY_EACH (path, definition->files)
            NODE_TRY(node_yaml_without(*path, retired, &ARRAY_PUT(*edits, *path)->value));
    }
    ARRAY_PUT(*edits, NODE_PATH(OWN_FILE))->value =
        ours ? own_text(definitions, devices, planned) : NULL;
    return NULL;
}
