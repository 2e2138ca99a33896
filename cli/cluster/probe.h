/* The probes that nodes send one another at the command's request, and what comes of them. */
#pragma once

#include "util/schema.h"

/* With the members of the target that each uses, and those of the result that it gives. */
enum probe_kind {
    PROBE_PING,      /* device, to, udp, mtu: largest, round_trip */
    PROBE_DIAL,      /* device, source, to, tcp, token, fabric: failure */
    PROBE_ARP,       /* device, to: mac */
    PROBE_RDMA_OPEN, /* device, and its own address as `to` or roce_v1: failure, queue_pair, offer,
                        buffer */
    PROBE_RDMA_JOIN, /* queue_pair, and the other end's offer and buffer: failure */
    PROBE_FLOW,      /* queue_pair with sends or write_bytes, or else device, to, tcp, streams:
                        failure, gbps, round_trip */
};

/* An unused member is NULL or 0, but for `to`, which is "". */
SCHEMA(probe_target,
    TEXT(to), NUMBER(tcp), NUMBER(udp),             /* the far end's address and ports */
    TEXT(device, OPTIONAL), TEXT(source, OPTIONAL), /* to send from */
    TEXT(token, OPTIONAL),                          /* that the far end must accept */
    FLAG(fabric),                                   /* routing must choose a fabric device */
    NUMBER(mtu), NUMBER(streams), FLAG(roce_v1),
    NUMBER(queue_pair), /* the node's number for it, from 1 */
    TEXT(offer, OPTIONAL), TEXT(buffer, OPTIONAL), FLAG(sends),
    /* The size of the writes to time, in place of a flow. */
    NUMBER(write_bytes));

SCHEMA(probe_result,
    TEXT(failure),    /* or "" */
    NUMBER(largest),  /* IP packet that came back whole */
    REAL(round_trip), /* microseconds */
    REAL(gbps), TEXT(mac, OPTIONAL),
    NUMBER(queue_pair), TEXT(offer, OPTIONAL), TEXT(buffer, OPTIONAL));

struct probe {
    struct probe_target target;
    struct probe_result result;
};

/* The reply has a result for each target. */
SCHEMA(probe_request, TEXT(token, OPTIONAL), NUMBER(milliseconds), ARRAY(probe_target, targets));
SCHEMA(probe_reply, ARRAY(probe_result, results));

/* The request "serve", and the ports at which the node then answers probes. */
SCHEMA(serve_request, TEXT(token));
SCHEMA(probe_ports, NUMBER(udp), NUMBER(tcp));

/* Beacons, by which halves find one another. With `raise`, ports that are down are brought up. */

SCHEMA(listen_request, TEXT(token), NUMBER(port), FLAG(raise));
SCHEMA(announce_request, NUMBER(node), NUMBER(milliseconds));

/* A peer's name is its node's number, a space and its device. */
SCHEMA(beacon_peer, TEXT(name), FLAG(by_lldp));
SCHEMA(beacon_switch, TEXT(mac), TEXT(name), TEXT(port));
SCHEMA(beacon_half, TEXT(name), ARRAY(beacon_peer, peers), ARRAY(beacon_switch, switches));
/* The reply to "heard". It is `raw` if the node could use raw frames, which no firewall hides. */
SCHEMA(beacon_report, FLAG(raw), ARRAY(beacon_half, halves));

SCHEMA(neighbour_request, FLAG(raise));
/* Link-local addresses, each with the device that reaches it. */
SCHEMA(neighbour_report, PAIRS(found));

/* The doctor's ranks */

SCHEMA(rank_start,
    TEXT(arguments), TEXT(settings), /* text for the shell */
    NUMBER(rank), NUMBER(ranks),
    TEXT(id)); /* of the job, in base64; "" for rank 0 */
SCHEMA(rank_wait, NUMBER(milliseconds), FLAG(wants_id), FLAG(stop));

SCHEMA(rank_ending,
    NUMBER(status),
    FLAG(stopped),              /* by the agent */
    TEXTS(lines),               /* those of its output that are JSON */
    TEXTS(log),                 /* what the command and the libraries said */
    TEXT(complaint, OPTIONAL)); /* the first thing that the command said */

/* The reply to "rank-wait": the job's id once it is made, or the rank's ending. */
SCHEMA(rank_progress, TEXT(id, OPTIONAL), POINTER(rank_ending, ending, OPTIONAL));
