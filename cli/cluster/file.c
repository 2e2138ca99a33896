#include "cluster/file.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util/subnet.h"

enum { FORMAT = 1, FILE_MAX = 1 << 20 };

const char *cluster_file_path(void) {
    const char *state = setting_text(SETTING_STATE_DIR);
    const char *configuration = getenv("XDG_CONFIG_HOME");
    if (state)
        return cli_format("%s/cluster.json", state);
    if (configuration && *configuration == '/')
        return cli_format("%s/braid/cluster.json", configuration);
    return cli_format("%s/.config/braid/cluster.json", cli_getenv("HOME"));
}

const char *cluster_file_text(void) {
    return cli_file_read(cluster_file_path(), FILE_MAX, NULL);
}

static const char *without_user(const char *host) {
    return strrchr(host, '@') ? strrchr(host, '@') + 1 : host;
}

/* A field that is misspelt is an error. Any other unknown one may be a remark of the user's, or
 * be from a later release. */
static const char *check_spelling(const struct schema *schema, const json_t *object,
                                  struct texts *ignored) {
    struct texts names = {0};
    const char *key;
    const json_t *member;
    for (const struct schema_field *field = schema->fields; field->key; field++)
        if (field->schema)
            *ARRAY_ADD(names) = field->key;
    json_object_foreach ((json_t *)object, key, member) {
        char *lower = cli_format("%s", key);
        for (char *at = lower; *at; at++)
            *at = (char)tolower((unsigned char)*at);
        const char *meant = cli_suggest(lower, names.items, names.count);
        if (ARRAY_FIND(names, key))
            continue;
        if (meant)
            return cli_format("%s is no field; did you mean %s?", cli_printable(key), meant);
        (void)ARRAY_PUT(*ignored, cli_printable(cli_format("%s", key)));
    }
    return NULL;
}

static bool are_addresses(struct texts texts) {
    struct fabric_address ignored;
    ARRAY_EACH (text, texts)
        if (!address_parse(*text, &ignored))
            return false;
    return true;
}

static const char *check_node(const struct cluster *cluster, const struct cluster_node *node) {
    if (ARRAY_FIND(cluster->nodes, node->host) != node)
        return "host is listed twice";
    if (node->port < 0 || node->port > UINT16_MAX)
        return "port is not from 0 to 65535";
    if (node->ssh_port < 0 || node->ssh_port > UINT16_MAX)
        return "ssh_port is not from 0 to 65535";
    if (node->address && !are_addresses(TEXTS_OF(node->address)))
        return "address is not an address";
    if (!are_addresses(node->addresses))
        return "addresses has one that is not an address";
    ARRAY_EACH (half, node->halves)
        if (!are_addresses(half->addresses))
            return "halves has an address that is none";
    ARRAY_EACH (key, node->identity.host_keys)
        if (texts_split_at(*key, " \r\n").count != 2)
            return "identity.host_keys has one that is not a type and a key";
    return NULL;
}

/* Nodes that were installed from one image may all have one name. */
static const char *choose_name(const struct cluster *cluster, const struct cluster_node *node) {
    const char *name = without_user(node->host);
    const char *own = node->identity.hostname;
    if (!own || !node->addresses.count || strcmp(name, node->addresses.items[0]) != 0)
        return name;
    ARRAY_EACH (other, cluster->nodes)
        if (other != node &&
            (strcmp(without_user(other->host), own) == 0 ||
             (other->identity.hostname && strcmp(other->identity.hostname, own) == 0)))
            return name;
    return cluster_is_loopback(own) ? name : cli_printable(own);
}

static const char *parse(const char *text, struct cluster *cluster) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    json_error_t error;
    text += cli_starts_with(text, byte_order_mark) ? strlen(byte_order_mark) : 0;
    const json_t *json = cli_json_keep(json_loads(text, JSON_REJECT_DUPLICATES, &error));
    if (!json)
        return cli_format("line %d: %s", error.line, error.text);
    const json_t *format = json_object_get(json, "format");
    if (json_is_integer(format) && json_integer_value(format) != FORMAT)
        return cli_format("it has format %jd, and this braid reads format %d",
                          (intmax_t)json_integer_value(format), FORMAT);
    const char *why = schema_unpack(&cluster_schema, json, cluster);
    if (why || (why = check_spelling(&cluster_schema, json, &cluster->ignored)))
        return why;
    if (cluster->rsh && !cluster->rsh[strspn(cluster->rsh, " \t")])
        return "rsh names no command; null means ssh";
    for (uint32_t i = 0; i < cluster->nodes.count; i++) {
        struct cluster_node *node = &cluster->nodes.items[i];
        const json_t *object = json_array_get(json_object_get(json, "nodes"), i);
        why = check_spelling(&cluster_node_schema, object, &cluster->ignored);
        if (why || (why = check_node(cluster, node)))
            return cli_format("nodes[%u].%s", i, why);
        node->name = choose_name(cluster, node);
    }
    return cluster->nodes.count ? NULL : "it names no node";
}

const char *cluster_file_load(struct cluster *cluster) {
    const char *text = cluster_file_text();
    const char *why = NULL;
    if (text)
        why = parse(text, cluster);
    else if (errno != ENOENT)
        why = cli_format("%m");
    if (why || !text)
        *cluster = (struct cluster){0};
    return why;
}

const char *cluster_leaf_of(const struct cluster *cluster, const char *host) {
    const struct cluster_node *node = host ? ARRAY_FIND(cluster->nodes, host) : NULL;
    return node && node->leaf && *node->leaf ? node->leaf : NULL;
}

struct cluster_node *cluster_find(const struct cluster *cluster, const struct identity *identity) {
    struct cluster_node *found = NULL;
    uint32_t best = 0;
    ARRAY_EACH (node, cluster->nodes) {
        uint32_t likeness = identity_likeness(&node->identity, identity);
        if (likeness > best)
            found = node;
        best = MAX(best, likeness);
    }
    return found;
}

const struct cluster_half *cluster_half_on(const struct cluster_node *node, int64_t segment) {
    ARRAY_EACH (half, node->halves)
        if (segment && half->segment == segment)
            return half;
    return NULL;
}

const char *cluster_far_end(const struct cluster *cluster, const struct cluster_node *node,
                            const struct cluster_half *half) {
    const char *end = NULL;
    ARRAY_EACH (other, cluster->nodes) {
        const struct cluster_half *far = cluster_half_on(other, half->segment);
        if (far && other != node)
            end = end ? "the switch" : cli_format("%s port %jd", cluster_name_of(other), far->port);
    }
    return end;
}

const char *cluster_name_of(const struct cluster_node *node) {
    return node->name ? node->name : without_user(node->host);
}

bool cluster_is_loopback(const char *name) {
    static const char *const names[] = {"localhost",     "localhost.localdomain", "localhost6",
                                        "ip6-localhost", "ip6-loopback",          "::1"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcasecmp(name, names[i]) == 0)
            return true;
    return cli_ends_with(name, ".localhost") ||
           (cli_starts_with(name, "127.") && !name[strspn(name, "0123456789.")]);
}

const char *cluster_to_text(struct cluster cluster) {
    cluster.format = FORMAT;
    const json_t *json = cli_json_keep(schema_pack(&cluster_schema, &cluster));
    return cli_format("%s\n", (char *)cli_keep(json_dumps(json, JSON_INDENT(2))));
}

const char *cluster_file_store(const char *text) {
    const char *path = cluster_file_path();
    if (!text) {
        bool gone = unlink(path) == 0 || errno == ENOENT || errno == ENOTDIR;
        return gone ? NULL : cli_format("cannot remove %s: %m", path);
    }
    const char *old = cluster_file_text();
    if (old && strcmp(old, text) == 0)
        return NULL;
    return cli_file_write(path, text, strlen(text), 0600) ? NULL
                                                          : cli_format("cannot write %s: %m", path);
}
