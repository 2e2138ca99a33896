/* The TCP probe, by which the doctor and `braid run` prove that one node reaches another. A node
 * listens, and streams zeros to a client that sends its token. So a probe can tell the right node
 * from another with the same address, and the doctor can measure bandwidth. */
#pragma once

#include "util/schema.h"

enum { NODE_TOKEN = 16 };

/* Listens on every address, within BRAID_PORTS, in a thread of its own. Returns NULL, or what went
 * wrong. */
const char *node_tcp_listen(const char *token, uint16_t *port);
/* Frees the port, if there is one. */
void node_tcp_close(void);

/* A socket that does not block, aimed at a numeric address. It is tied to `device` unless that is
 * NULL or empty. Returns -1, with errno, on failure. */
int node_connect(const char *to, const char *device, uint16_t port, int type, int protocol);

struct tcp_target {
    const char *to;
    int64_t tcp; /* the port */
    /* Each may be NULL: the device and the address to send from, and a token that the far end must
     * accept. */
    const char *device, *source, *token;
    bool fabric; /* routing must choose a fabric device */
};

/* The request "dial", and its reply. */
struct tcp_dial {
    struct ARRAY_OF(struct tcp_target) targets;
    int64_t milliseconds;
};
struct tcp_result {
    const char *failure; /* or "" */
};
struct tcp_dialled {
    struct ARRAY_OF(struct tcp_result) results;
};
extern const struct schema tcp_dial_schema, tcp_dialled_schema;
const char *node_dial(const json_t *request, json_t *reply);
