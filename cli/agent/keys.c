/* The user's own files: the cluster key, ssh between the nodes, and the remembered cluster. */
#include "agent/change.h"

#include <netdb.h>
#include <string.h>
#include <unistd.h>

#include "cluster/file.h"

#define IDENTITY "/.ssh/braid_ed25519"

static const char *cluster_key_path(void) {
    const char *chosen = cli_getenv("BRAID_KEY_FILE");
    return *chosen ? chosen : NODE_PATH("%s/.config/braid/cluster.key", cli_getenv("HOME"));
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
    NODE_TRY(node_journal_write_file(NODE_USER, path, secret + 1, 0600, false));
    return node_journal_write_file(NODE_USER, cli_format("%s.pub", path),
                                   cli_format("%.*s\n", (int)(secret - task.out), task.out), 0644,
                                   false);
}

static struct texts list_host_keys(void) {
    struct texts keys = {0};
    ARRAY_EACH (name, node_list("/etc/ssh", "ssh_host_*_key.pub")) {
        const char *key = public_key_in(NODE_PATH("/etc/ssh/%s", *name));
        if (key)
            *ARRAY_ADD(keys) = cli_printable(key);
    }
    return keys;
}

const char *node_keys(const struct keys_request *request, struct keys_reply *reply) {
    const char *identity = NODE_PATH("%s" IDENTITY, cli_getenv("HOME"));
    const char *public = cli_format("%s.pub", identity);
    *reply = (struct keys_reply){.cluster_key = text_of(cluster_key_path()), .public_key = ""};
    if (request->ssh) {
        if (!request->dry && (access(identity, F_OK) != 0 || !public_key_in(public)))
            NODE_TRY(make_identity(identity));
        if (access(identity, F_OK) == 0 && public_key_in(public))
            reply->public_key = public_key_in(public);
        reply->host_keys = list_host_keys();
    }
    return NULL;
}

/* With `block`, the text is only our part of the file. */
static const char *update_file(const char *path, const char *text, bool block, bool dry,
                               struct pairs *files) {
    if (block)
        text = node_block_replace(text_of(path), text);
    if (strcmp(text, text_of(path)) == 0)
        return NULL;
    ARRAY_PUT(*files, path)->value = access(path, F_OK) == 0 ? "edit" : "write";
    return dry ? NULL : node_journal_write_file(NODE_USER, path, text, 0600, block);
}

static bool resolves(const char *name) {
    struct addrinfo *found;
    if (getaddrinfo(name, NULL, NULL, &found) != 0)
        return false;
    freeaddrinfo(found);
    return true;
}

static const char *host_section(const struct ssh_peer *peer) {
    static const char *const usual[] = {"id_ed25519", "id_ecdsa", "id_rsa"};
    const char *text =
        cli_format("Host %s\n    IdentityFile ~" IDENTITY "\n", texts_join(peer->names, " "));
    /* To name one key would otherwise switch these off. */
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (node_has(cli_format("%s/.ssh/%s", cli_getenv("HOME"), usual[i])))
            text = cli_format("%s    IdentityFile ~/.ssh/%s\n", text, usual[i]);
    if (peer->port != 22)
        text = cli_format("%s    Port %jd\n", text, peer->port);
    /* The name may be one that only the laptop knows. */
    if (*peer->name && *peer->address && !resolves(peer->name))
        text = cli_format("%sHost %s\n    HostName %s\n", text, peer->name, peer->address);
    return text;
}

static const char *known_host_lines(const struct ssh_peer *peer) {
    const char *names = "";
    const char *lines = "";
    ARRAY_EACH (name, peer->names)
        names = cli_join(names, ",",
                         peer->port == 22 ? *name : cli_format("[%s]:%jd", *name, peer->port));
    ARRAY_EACH (key, peer->host_keys)
        lines = cli_format("%s%s %s\n", lines, names, *key);
    return lines;
}

const char *node_trust(const struct trust_request *request, struct trust_reply *reply) {
    enum { AUTHORIZED_KEYS, KNOWN_HOSTS, CONFIG };
    static const char *const files[] = {"authorized_keys", "known_hosts", "config"};
    const char *blocks[COUNT_OF(files)] = {"", "", ""};
    NODE_TRY(
        update_file(cluster_key_path(), request->cluster_key, false, request->dry, &reply->files));
    ARRAY_EACH (peer, request->peers) {
        const char *line = cli_format("%s braid\n", cli_printable(peer->public_key));
        if (!strstr(blocks[AUTHORIZED_KEYS], line))
            blocks[AUTHORIZED_KEYS] = cli_join(blocks[AUTHORIZED_KEYS], "", line);
        if (!peer->names.count)
            continue;
        blocks[KNOWN_HOSTS] = cli_join(blocks[KNOWN_HOSTS], "", known_host_lines(peer));
        blocks[CONFIG] = cli_join(blocks[CONFIG], "", host_section(peer));
    }
    for (size_t i = 0; i < COUNT_OF(files) && request->peers.count; i++) {
        const char *path = NODE_PATH("%s/.ssh/%s", cli_getenv("HOME"), files[i]);
        NODE_TRY(update_file(path, blocks[i], true, request->dry, &reply->files));
    }
    return NULL;
}

const char *node_recall(const struct nothing *request, struct cluster_text *reply) {
    (void)request;
    reply->text = cluster_file_text();
    return NULL;
}

const char *node_remember(const struct cluster_text *request, struct nothing *reply) {
    (void)reply;
    return cluster_file_store(request->text);
}
