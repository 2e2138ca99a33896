/* The probes that nodes send one another at the command's request, and what comes of them. */
#pragma once

#include "util/schema.h"

/* With the members of the target that each uses, and those of the result that it gives. */
enum probe_kind {
    PROBE_PING,      /* device, to, udp, mtu: largest, round_trip */
    PROBE_DIAL,      /* device, to, tcp: failure */
    PROBE_ARP,       /* device, to: mac */
    PROBE_RDMA_OPEN, /* device, and its own address as `to`: failure, queue_pair, offer, buffer */
    PROBE_RDMA_JOIN, /* queue_pair, and the other end's offer and buffer: failure */
    PROBE_FLOW,      /* queue_pair with sends or write_bytes, or else device, to, tcp, streams:
                        failure, gbps, round_trip */
    PROBE_KINDS,
};

/* An unused member is "" or 0. */
struct probe_target {
    const char *device, *to;
    int64_t udp, tcp; /* the far end's ports */
    int64_t mtu, streams;
    int64_t queue_pair; /* the node's number for it, from 1 */
    const char *offer, *buffer;
    bool sends;
    int64_t write_bytes; /* the size of the writes to time, in place of a flow */
};

struct probe_result {
    const char *failure; /* or "" */
    int64_t largest;     /* IP packet that came back whole */
    double round_trip;   /* microseconds */
    double gbps;
    const char *mac; /* or "" */
    int64_t queue_pair;
    const char *offer, *buffer;
};

struct probe {
    struct probe_target target;
    struct probe_result result;
};

struct probe_request {
    const char *token;
    int64_t milliseconds;
    struct ARRAY_OF(struct probe_target) targets;
};

struct probe_reply {
    struct ARRAY_OF(struct probe_result) results; /* one for each target */
};

/* The reply to "serve": the ports at which a node answers probes. */
struct probe_ports {
    int64_t udp, tcp;
};

extern const char *const probe_names[PROBE_KINDS];
extern const struct schema probe_request_schema, probe_reply_schemas[PROBE_KINDS];
extern const struct schema probe_ports_schema;

/* Beacons, by which halves find one another */

struct beacon_peer {
    const char *name; /* its node's number, a space and its device */
    bool by_lldp;
};

struct beacon_switch {
    const char *mac, *name, *port;
};

struct beacon_half {
    const char *name;
    struct ARRAY_OF(struct beacon_peer) peers;
    struct ARRAY_OF(struct beacon_switch) switches;
};

/* The reply to "heard". */
struct beacon_report {
    bool raw; /* the node could use raw frames, which no firewall hides */
    struct ARRAY_OF(struct beacon_half) halves;
};

/* The reply to "neighbours". */
struct neighbour_report {
    struct pairs found; /* link-local addresses, each with the device that reaches it */
};

extern const struct schema beacon_report_schema, neighbour_report_schema;

/* The doctor's ranks */

struct rank_ending {
    int64_t status;
    bool stopped;          /* by the agent */
    struct texts lines;    /* those of its output that are JSON */
    struct texts log;      /* what the command and the libraries said */
    const char *complaint; /* the first thing that the command said, or NULL */
};

/* The reply to "rank-wait". */
struct rank_progress {
    const char *id;             /* of the job, in base64, or NULL */
    struct rank_ending *ending; /* NULL while it runs */
};

extern const struct schema rank_progress_schema;
