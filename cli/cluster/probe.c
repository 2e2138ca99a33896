#include "cluster/probe.h"

const char *const probe_names[PROBE_KINDS] = {
    [PROBE_PING] = "ping",           [PROBE_DIAL] = "dial",           [PROBE_ARP] = "arp",
    [PROBE_RDMA_OPEN] = "rdma-open", [PROBE_RDMA_JOIN] = "rdma-join", [PROBE_FLOW] = "flow"};

#define TARGET(member, kind) SCHEMA_FIELD(probe_target, member, &kind##_schema)

static const struct schema target_schema = SCHEMA_STRUCT(
    probe_target, TARGET(device, text), TARGET(to, text), TARGET(udp, number), TARGET(tcp, number),
    TARGET(mtu, number), TARGET(streams, number), TARGET(queue_pair, number), TARGET(offer, text),
    TARGET(buffer, text), TARGET(sends, flag), TARGET(write_bytes, number));

const struct schema probe_request_schema =
    SCHEMA_STRUCT(probe_request, SCHEMA_FIELD(probe_request, token, &text_schema),
                  SCHEMA_FIELD(probe_request, milliseconds, &number_schema),
                  SCHEMA_FIELD(probe_request, targets, SCHEMA_ARRAY(&target_schema)));

#define RESULT(member, kind) SCHEMA_FIELD(probe_result, member, &kind##_schema)
#define REPLY(...)                                                                                 \
    SCHEMA_STRUCT(probe_reply, SCHEMA_FIELD(probe_reply, results,                                  \
                                            SCHEMA_ARRAY(&(const struct schema)SCHEMA_STRUCT(      \
                                                probe_result, __VA_ARGS__))))

const struct schema probe_reply_schemas[PROBE_KINDS] = {
    [PROBE_PING] = REPLY(RESULT(largest, number), RESULT(round_trip, real)),
    [PROBE_DIAL] = REPLY(RESULT(failure, text)),
    [PROBE_ARP] = REPLY(RESULT(mac, text)),
    [PROBE_RDMA_OPEN] = REPLY(RESULT(failure, text), RESULT(queue_pair, number),
                              RESULT(offer, text), RESULT(buffer, text)),
    [PROBE_RDMA_JOIN] = REPLY(RESULT(failure, text)),
    [PROBE_FLOW] = REPLY(RESULT(failure, text), RESULT(gbps, real), RESULT(round_trip, real))};

const struct schema probe_ports_schema =
    SCHEMA_STRUCT(probe_ports, SCHEMA_FIELD(probe_ports, udp, &number_schema),
                  SCHEMA_FIELD(probe_ports, tcp, &number_schema));

static const struct schema peer_schema =
    SCHEMA_STRUCT(beacon_peer, SCHEMA_FIELD(beacon_peer, name, &text_schema),
                  SCHEMA_FIELD(beacon_peer, by_lldp, &flag_schema));

static const struct schema switch_schema =
    SCHEMA_STRUCT(beacon_switch, SCHEMA_FIELD(beacon_switch, mac, &text_schema),
                  SCHEMA_FIELD(beacon_switch, name, &text_schema),
                  SCHEMA_FIELD(beacon_switch, port, &text_schema));

static const struct schema half_schema =
    SCHEMA_STRUCT(beacon_half, SCHEMA_FIELD(beacon_half, name, &text_schema),
                  SCHEMA_FIELD(beacon_half, peers, SCHEMA_ARRAY(&peer_schema)),
                  SCHEMA_FIELD(beacon_half, switches, SCHEMA_ARRAY(&switch_schema)));

const struct schema beacon_report_schema =
    SCHEMA_STRUCT(beacon_report, SCHEMA_FIELD(beacon_report, raw, &flag_schema),
                  SCHEMA_FIELD(beacon_report, halves, SCHEMA_ARRAY(&half_schema)));

const struct schema neighbour_report_schema =
    SCHEMA_STRUCT(neighbour_report, SCHEMA_FIELD(neighbour_report, found, &pairs_schema));

#define ENDING(...) SCHEMA_FIELD(rank_ending, __VA_ARGS__)

static const struct schema ending_schema =
    SCHEMA_STRUCT(rank_ending, ENDING(status, &number_schema), ENDING(stopped, &flag_schema),
                  ENDING(lines, &texts_schema), ENDING(log, &texts_schema),
                  ENDING(complaint, &text_schema, SCHEMA_OPTIONAL));

const struct schema rank_progress_schema = SCHEMA_STRUCT(
    rank_progress, SCHEMA_FIELD(rank_progress, id, &text_schema, SCHEMA_OPTIONAL),
    SCHEMA_FIELD(rank_progress, ending, SCHEMA_POINTER(&ending_schema), SCHEMA_OPTIONAL));
