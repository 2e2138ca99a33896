/* What the files of cli/ssh share. */
#pragma once

#include "ssh/remote.h"

/* What follows any "user@". */
const char *remote_without_user(const char *host);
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
