/* The remembered cluster: {"format": 1, "rsh": null, "nodes": [{"host": "me@a", "port": 0}]}.
 * A node may also have an "address" and a "leaf". */
#include "ssh/private.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FORMAT = 1, FILE_MAX = 1 << 20 };

const char *remote_cluster_path(void) {
    const char *state = setting_text(SETTING_STATE_DIR);
    const char *configuration = getenv("XDG_CONFIG_HOME");
    if (state)
        return cli_format("%s/cluster.json", state);
    if (configuration && *configuration == '/')
        return cli_format("%s/braid/cluster.json", configuration);
    return cli_format("%s/.config/braid/cluster.json", getenv("HOME") ? getenv("HOME") : "");
}

static const char *take(struct remote *remote, const char *text) {
    json_error_t error;
    json_t *cluster = cli_json_keep(json_loads(text, 0, &error));
    if (!cluster)
        return cli_format("line %d: %s", error.line, error.text);
    if (cli_number_at(cluster, "format") != FORMAT)
        return cli_format("it has format %jd, and this braid reads format %d",
                          (intmax_t)cli_number_at(cluster, "format"), FORMAT);
    JSON_EACH (entry, json_object_get(cluster, "nodes")) {
        const char *why;
        struct remote_node *node = remote_add(remote, cli_text_at(entry, "host"), &why);
        if (!node)
            return why;
        node->slots = 1;
        node->port = (uint16_t)cli_number_at(entry, "port");
    }
    if (!remote->rsh)
        remote->rsh = json_string_value(json_object_get(cluster, "rsh"));
    remote->remembered = cluster;
    return remote->count ? NULL : "it names no node";
}

bool remote_cluster_recall(struct remote *remote) {
    const char *path = remote_cluster_path();
    const char *text = cli_file_read(path, FILE_MAX, NULL);
    if (!text && errno == ENOENT)
        return true;
    const char *why = text ? take(remote, text) : cli_format("%m");
    return !why || CLI_FAIL(false,
                            "cannot use %s: %s; give --hosts, and `braid up` will write it "
                            "again",
                            path, why);
}

json_t *remote_cluster_describe(const struct remote *remote) {
    json_t *cluster = cli_json_keep(json_pack("{si}", "format", FORMAT));
    json_t *nodes = json_array();
    cli_set_text(cluster, "rsh", remote->rsh);
    for (uint32_t i = 0; i < remote->count; i++)
        json_array_append_new(nodes,
                              json_pack("{so si}", "host", cli_json_text(remote->nodes[i].host),
                                        "port", remote->nodes[i].port));
    json_object_set_new(cluster, "nodes", nodes);
    return cluster;
}

json_t *remote_cluster_load(void) {
    const char *text = cli_file_read(remote_cluster_path(), FILE_MAX, NULL);
    return text ? cli_json_keep(json_loads(text, 0, NULL)) : NULL;
}

const char *remote_cluster_leaf(const json_t *cluster, const char *host) {
    JSON_EACH (entry, json_object_get(cluster, "nodes"))
        if (host && strcmp(cli_text_at(entry, "host"), host) == 0)
            return cli_text_at(entry, "leaf");
    return "";
}

const char *remote_cluster_store(const json_t *cluster) {
    const char *path = remote_cluster_path();
    if (!json_is_object(cluster))
        return unlink(path) == 0 || errno == ENOENT || errno == ENOTDIR
                   ? NULL
                   : cli_format("cannot remove %s: %m", path);
    const char *text = cli_format("%s\n", (char *)cli_keep(json_dumps(cluster, JSON_INDENT(2))));
    const char *old = cli_file_read(path, FILE_MAX, NULL);
    return (old && strcmp(old, text) == 0) || cli_file_write(path, text, strlen(text), 0600)
               ? NULL
               : cli_format("cannot write %s: %m", path);
}
