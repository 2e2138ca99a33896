/* The list of nodes, and their faults. */
#include "ssh/private.h"

#include <limits.h>
#include <unistd.h>

#include "util/subnet.h"

const char *remote_without_user(const char *host) {
    return strrchr(host, '@') ? strrchr(host, '@') + 1 : host;
}

bool remote_is_address(const char *name) {
    struct fabric_address ignored;
    return address_parse(cli_format("%.*s", (int)strcspn(name, "%"), name), &ignored);
}

struct remote_node *remote_add(struct remote *remote, const char *host, const char **why) {
    const char *name = remote_without_user(host);
    *why = NULL;
    if (!*name || *host == '@')
        *why = cli_format("'%s' lacks a host or a user", host);
    else if (*host == '-' || *name == '-')
        *why = cli_format("'%s' begins with '-', and would be taken for an option", host);
    else if (strlen(host) > REMOTE_HOST_MAX || strcmp(host, cli_printable(host)) != 0)
        *why = cli_format("a host's name has at most %d bytes, and no control characters",
                          REMOTE_HOST_MAX);
    REMOTE_EACH (node, remote) {
        if (strcmp(node->host, host) == 0)
            return node;
        if (strcmp(node->name, name) == 0)
            *why = cli_format("'%s' was listed before as '%s'; choose one user", host, node->host);
    }
    if (!*why && remote->count == REMOTE_NODES_MAX)
        *why = cli_format("there are more than %d hosts", REMOTE_NODES_MAX);
    if (*why)
        return NULL;
    remote->nodes[remote->count] = (struct remote_node){.host = host, .name = name};
    return &remote->nodes[remote->count++];
}

struct remote_node *remote_find_double(struct remote *remote, const struct remote_node *node) {
    REMOTE_EACH (other, remote)
        if (other < node && node->identity.hostname &&
            schema_equal(&identity_schema, &other->identity, &node->identity))
            return other;
    return NULL;
}

struct remote *remote_here(void) {
    static struct remote here;
    here.count = 1;
    here.prompts = -1;
    here.nodes[0] = (struct remote_node){.name = "this node", .local = true};
    return &here;
}

bool remote_add_local(struct remote *remote, uint32_t slots) {
    char name[HOST_NAME_MAX + 1] = "localhost";
    if (remote->count == REMOTE_NODES_MAX)
        return CLI_FAIL(false, "with this machine there are more than %d nodes", REMOTE_NODES_MAX);
    gethostname(name, sizeof name - 1);
    memmove(remote->nodes + 1, remote->nodes, remote->count++ * sizeof *remote->nodes);
    remote->nodes[0] = (struct remote_node){.host = "localhost",
                                            .name = cli_format("%s", name),
                                            .slots = slots,
                                            .local = true,
                                            .logged_in = true,
                                            .identity = identity_of_this_machine(),
                                            .command = remote_own_command(),
                                            .library = remote_own_library()};
    return true;
}

void remote_fail_for(struct remote *remote, struct remote_node *node, const char *why) {
    if (node->fault)
        return;
    node->fault = cli_format("%.*s", BASE_MESSAGE_MAX - 1, why);
    if (!remote->hushed)
        cli_say("%s: %s%s%s", node->name, node->fault, node->cure ? "; " : "",
                node->cure ? node->cure : "");
}

uint32_t remote_count_faults(const struct remote *remote) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < remote->count; i++)
        count += remote->nodes[i].fault != NULL;
    return count;
}
