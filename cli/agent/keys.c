/* The user's own files: the cluster key, ssh between the nodes, and the remembered cluster. */
#include "agent/node.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define IDENTITY "/.ssh/braid_ed25519"

static const char *cluster_key_path(void) {
    const char *chosen = getenv("BRAID_KEY_FILE");
    return chosen && *chosen ? chosen : node_path("%s/.config/braid/cluster.key", node_home());
}

static const char *text_of(const char *path) {
    const char *text = cli_file_read(path, NODE_FILE_MAX, NULL);
    return text ? text : "";
}

/* Its type and its key, without the comment. */
static const char *public_key_in(const char *path) {
    const char *text = text_of(path);
    size_t type = strcspn(text, " \n");
    return text[type] == ' '
               ? cli_format("%.*s", (int)(type + 1 + strcspn(text + type + 1, " \r\n")), text)
               : NULL;
}

static const char *make_identity(const char *path) {
    struct remote_task task =
        node_run("set -e; t=$(mktemp -d); trap 'rm -rf \"$t\"' EXIT; "
                 "ssh-keygen -q -t ed25519 -N '' -C braid -f \"$t/k\"; cat \"$t/k.pub\" \"$t/k\"",
                 60 * SECOND);
    const char *secret = strchr(task.out, '\n');
    if (task.status != 0 || !secret)
        return cli_format("cannot make an ssh key: %s", remote_task_complaint(&task));
    NODE_TRY(node_journal_put(NODE_USER, path, secret + 1, 0600, false));
    return node_journal_put(NODE_USER, cli_format("%s.pub", path),
                            cli_format("%.*s\n", (int)(secret - task.out), task.out), 0644, false);
}

/* {ssh, dry}: the keys that are here. With `ssh` it makes the user's, if there is none. */
const char *node_keys(const json_t *request, json_t *reply) {
    const char *identity = node_path("%s" IDENTITY, node_home());
    const char *public = cli_format("%s.pub", identity);
    json_t *hosts = json_array();
    json_object_set_new(reply, "host_keys", hosts);
    cli_set_text(reply, "cluster_key", text_of(cluster_key_path()));
    if (!cli_flag_at(request, "ssh"))
        return NULL;
    if (!cli_flag_at(request, "dry") && (access(identity, F_OK) != 0 || !public_key_in(public)))
        NODE_TRY(make_identity(identity));
    cli_set_text(reply, "public", access(identity, F_OK) == 0 ? public_key_in(public) : NULL);
    JSON_EACH (entry, node_list("/etc/ssh")) {
        const char *name = json_string_value(entry);
        const char *key = cli_starts_with(name, "ssh_host_") && cli_ends_with(name, "_key.pub")
                              ? public_key_in(node_path("/etc/ssh/%s", name))
                              : NULL;
        if (key)
            json_array_append_new(hosts, cli_json_text(cli_printable(key)));
    }
    return NULL;
}

static const char *put(const json_t *request, json_t *reply, const char *path, const char *text,
                       bool block) {
    text = block ? node_block_replace(text_of(path), text) : text;
    if (strcmp(text, text_of(path)) == 0)
        return NULL;
    cli_set_text(json_object_get(reply, "files"), path, access(path, F_OK) ? "write" : "edit");
    return cli_flag_at(request, "dry") ? NULL
                                       : node_journal_put(NODE_USER, path, text, 0600, block);
}

static bool resolves(const char *name) {
    struct addrinfo *found;
    if (getaddrinfo(name, NULL, NULL, &found) != 0)
        return false;
    freeaddrinfo(found);
    return true;
}

static const char *host_section(const json_t *peer) {
    static const char *const usual[] = {"id_ed25519", "id_ecdsa", "id_rsa"};
    const char *name = cli_text_at(peer, "name");
    const char *names = "";
    JSON_EACH (one, json_object_get(peer, "names"))
        names = cli_format("%s %s", names, json_string_value(one));
    const char *text = cli_format("Host%s\n    IdentityFile ~" IDENTITY "\n", names);
    /* To name one key would otherwise switch these off. */
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (node_has(cli_format("%s/.ssh/%s", node_home(), usual[i])))
            text = cli_format("%s    IdentityFile ~/.ssh/%s\n", text, usual[i]);
    if (cli_number_at(peer, "port") != 22)
        text = cli_format("%s    Port %jd\n", text, (intmax_t)cli_number_at(peer, "port"));
    /* The name may be one that only the laptop knows. */
    if (*name && *cli_text_at(peer, "address") && !resolves(name))
        text = cli_format("%sHost %s\n    HostName %s\n", text, name, cli_text_at(peer, "address"));
    return text;
}

static const char *known_host_lines(const json_t *peer) {
    const char *names = "";
    const char *lines = "";
    intmax_t port = cli_number_at(peer, "port");
    JSON_EACH (one, json_object_get(peer, "names"))
        names = cli_join(names, ",",
                         port == 22 ? json_string_value(one)
                                    : cli_format("[%s]:%jd", json_string_value(one), port));
    JSON_EACH (key, json_object_get(peer, "host_keys"))
        lines = cli_format("%s%s %s\n", lines, names, json_string_value(key));
    return lines;
}

/* {cluster_key, peers: [{name, address, port, names, public, host_keys}], dry} */
const char *node_trust(const json_t *request, json_t *reply) {
    static const char *const files[] = {"authorized_keys", "known_hosts", "config"};
    const char *blocks[COUNT_OF(files)] = {"", "", ""};
    json_object_set_new(reply, "files", json_object());
    NODE_TRY(put(request, reply, cluster_key_path(), cli_text_at(request, "cluster_key"), false));
    JSON_EACH (peer, json_object_get(request, "peers")) {
        const char *line = cli_format("%s braid\n", cli_printable(cli_text_at(peer, "public")));
        if (!strstr(blocks[0], line))
            blocks[0] = cli_join(blocks[0], "", line);
        if (!json_array_size(json_object_get(peer, "names")))
            continue;
        blocks[1] = cli_join(blocks[1], "", known_host_lines(peer));
        blocks[2] = cli_join(blocks[2], "", host_section(peer));
    }
    for (size_t i = 0; i < COUNT_OF(files) && *blocks[0]; i++)
        NODE_TRY(
            put(request, reply, node_path("%s/.ssh/%s", node_home(), files[i]), blocks[i], true));
    return NULL;
}

const char *node_recall(const json_t *request, json_t *reply) {
    (void)request;
    json_object_set(reply, "cluster", remote_cluster_load());
    return NULL;
}

/* {cluster}, or nothing to forget it. */
const char *node_remember(const json_t *request, json_t *reply) {
    (void)reply;
    return remote_cluster_store(json_object_get(request, "cluster"));
}
