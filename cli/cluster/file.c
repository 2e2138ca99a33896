#include "cluster/file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static const char *parse(const char *text, struct cluster *cluster) {
    json_error_t error;
    const json_t *json = cli_json_keep(json_loads(text, 0, &error));
    if (!json)
        return cli_format("line %d: %s", error.line, error.text);
    const json_t *format = json_object_get(json, "format");
    if (json_is_integer(format) && json_integer_value(format) != FORMAT)
        return cli_format("it has format %jd, and this braid reads format %d",
                          (intmax_t)json_integer_value(format), FORMAT);
    const char *why = schema_unpack(&cluster_schema, json, cluster);
    if (why)
        return why;
    ARRAY_EACH (node, cluster->nodes)
        if (node->port < 0 || node->port > UINT16_MAX)
            return cli_format("nodes[%td].port is not from 0 to 65535",
                              node - cluster->nodes.items);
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
    const char *at = strrchr(node->host, '@');
    return at ? at + 1 : node->host;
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
