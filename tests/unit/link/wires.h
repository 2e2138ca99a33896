/* Nodes on a switch, each with two halves, whose sessions are joined by wires in memory. Wires
 * carry control messages at once; slots and pads are only counted. Time passes only when a test
 * says. */
#pragma once

#include "link/protocol/private.h"

enum { WIRES_NODES_MAX = 4, WIRES_HALVES = 2, WIRES_PAD_BYTES = 4096 };

struct wires_half {
    bool cut;
    bool deaf;                        /* its cable is cut towards it only */
    bool awaits_resend;               /* what RDMA brings it is held up */
    double loss;                      /* of the packets on their way to it */
    struct transport_packets packets; /* that it has sent over RDMA, to any peer */
};

struct wires_node {
    bool stopped;
    struct wires_half halves[WIRES_HALVES];
    struct link_bus buses[LINK_BUSES_MAX];
    struct link_session sessions[WIRES_NODES_MAX]; /* by peer */
};

extern struct wires {
    int64_t now;
    uint32_t count;
    uint64_t random, pads;
    struct wires_node nodes[WIRES_NODES_MAX];
} wires;

/* Every two nodes get a TCP path on each half, and with LINK_RDMA a queue pair too. */
void wires_make(uint32_t count, enum link_tier tier);
/* As a cmocka teardown. */
int wires_free(void **state);

/* NULL once it is fenced. */
struct link_path *wires_path(uint32_t own, uint32_t peer, uint32_t half, enum link_tier tier);
/* Counts one packet, which is also lost with a chance of `congestion`. */
void wires_send_packet(struct link_path *path, double congestion);
/* What the kernel or the device would say. */
struct transport_packets wires_packets(const struct link_path *path);

/* Gives each node that runs a tick every millisecond. */
void wires_run(int64_t length);
