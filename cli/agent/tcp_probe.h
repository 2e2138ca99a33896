/* The TCP probe, by which the doctor and `braid run` prove that one node reaches another. A node
 * listens, and streams zeros to a client that sends its token. So a probe can tell the right node
 * from another with the same address, and the doctor can measure bandwidth. */
#pragma once

#include <jansson.h>
#include <stdint.h>

enum { NODE_TOKEN = 16 };

/* Listens on every address, within BRAID_PORTS, in a thread of its own. Returns NULL, or what went
 * wrong. */
const char *node_tcp_listen(const char *token, uint16_t *port);
/* Frees the port, if there is one. */
void node_tcp_close(void);

/* A socket that does not block, aimed at a numeric address. It is tied to `device` unless that is
 * empty. Returns -1, with errno, on failure. */
int node_connect(const char *to, const char *device, uint16_t port, int type, int protocol);

/* The request "dial": {targets: [{to, tcp}], milliseconds}. A target may also have
 *
 *     device   to send by
 *     source   the address to send from
 *     token    which the far end must accept
 *     fabric   true if routing must choose a fabric device
 *
 * The reply is {results: [{failure}]}, in which "" means success. */
const char *node_dial(const json_t *request, json_t *reply);
