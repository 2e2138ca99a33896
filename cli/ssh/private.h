/* What the files of cli/ssh share. */
#pragma once

#include "ssh/remote.h"

/* What follows any "user@". */
const char *remote_without_user(const char *host);
/* Returns the node, which may be one that was there, or NULL and says `why`. */
struct remote_node *remote_add(struct remote *remote, const char *host, const char **why);
static inline int64_t remote_agent_grace(const struct remote *remote) {
    return remote->agent_grace ? remote->agent_grace : 90 * SECOND;
}
/* That of a node's shared connection. */
static inline const char *remote_socket(const struct remote *remote,
                                        const struct remote_node *node) {
    return cli_format("%s/%td", remote->folder, node - remote->nodes);
}
/* Ends a node's shared connection. */
void remote_hang_up(const struct remote *remote, const struct remote_node *node);

void remote_prompt_listen(struct remote *remote);
/* In a child that is about to become ssh. */
void remote_prompt_direct(const struct remote *remote, const struct remote_node *node);
void remote_prompt_answer(struct remote *remote);
