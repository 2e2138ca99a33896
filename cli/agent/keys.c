/* The user's own files: the cluster key, ssh between the nodes, and the remembered cluster. */
#include "agent/change.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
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
    NODE_TRY(node_journal_write_file(NODE_USER, path, secret + 1, 0600));
    return node_journal_write_file(NODE_USER, cli_format("%s.pub", path),
                                   cli_format("%.*s\n", (int)(secret - task.out), task.out), 0644);
}

static const char *ssh_path(const char *name) {
    return NODE_PATH("%s/.ssh/%s", cli_getenv("HOME"), name);
}

/* Gives the file's text, and the block that Braid last wrote in it. */
static const char *read_shared(const char *path, const char **text, const char **block) {
    struct journal *journal;
    size_t size = 0;
    NODE_TRY(node_journal_read(NODE_USER, &journal));
    char *real = realpath(path, NULL);
    *block = node_block_of(journal, real ? cli_keep(real) : path);
    *text = cli_file_read(path, NODE_FILE_MAX, &size);
    if (!*text && errno != ENOENT)
        return cli_format("cannot read %s: %m", path);
    if (!*text)
        *text = "";
    if (!*block)
        *block = node_block_found(*text);
    return strlen(*text) == size ? NULL
                                 : cli_format("%s has a zero byte in it; take that out", path);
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
        reply->host_keys = identity_of_this_machine().host_keys;
        const char *text;
        const char *block;
        NODE_TRY(read_shared(ssh_path("authorized_keys"), &text, &block));
        ARRAY_EACH (line, texts_split_at(block, "\r\n"))
            if (**line)
                *ARRAY_ADD(reply->trusted) = *line;
    }
    return NULL;
}

/* Returns whether the file must change, and lists it if so. */
static bool list_change(const char *path, const char *text, struct pairs *files) {
    if (strcmp(text, text_of(path)) == 0)
        return false;
    ARRAY_PUT(*files, path)->value = access(path, F_OK) == 0 ? "edit" : "write";
    return true;
}

static const char *update_block(const char *path, const char *block, bool dry,
                                struct pairs *files) {
    const char *text;
    const char *old_block;
    NODE_TRY(read_shared(path, &text, &old_block));
    text = node_block_replace(text, old_block, block);
    return list_change(path, text, files) && !dry ? node_journal_write_shared(path, text, block)
                                                  : NULL;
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
    if (list_change(cluster_key_path(), request->cluster_key, &reply->files) && !request->dry)
        NODE_TRY(
            node_journal_write_file(NODE_USER, cluster_key_path(), request->cluster_key, 0600));
    ARRAY_EACH (peer, request->peers) {
        const char *line = cli_format("%s braid\n", cli_printable(peer->public_key));
        if (!strstr(blocks[AUTHORIZED_KEYS], line))
            blocks[AUTHORIZED_KEYS] = cli_join(blocks[AUTHORIZED_KEYS], "", line);
        if (!peer->names.count)
            continue;
        blocks[KNOWN_HOSTS] = cli_join(blocks[KNOWN_HOSTS], "", known_host_lines(peer));
        blocks[CONFIG] = cli_join(blocks[CONFIG], "", host_section(peer));
    }
    for (size_t i = 0; i < COUNT_OF(files) && request->peers.count; i++)
        NODE_TRY(update_block(ssh_path(files[i]), blocks[i], request->dry, &reply->files));
    return NULL;
}

const char *node_recall(const struct nothing *request, struct cluster_text *reply) {
    (void)request;
    reply->text = cluster_file_text();
    reply->path = cluster_file_path();
    return NULL;
}

const char *node_remember(const struct cluster_text *request, struct nothing *reply) {
    (void)reply;
    return cluster_file_store(request->text);
}
