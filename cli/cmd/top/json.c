/* The view, for --json. */
#include "cmd/top/top.h"

/* A member of the struct's `sample`. */
#define SAMPLED(type, member, of)                                                                  \
    { .key = #member, .offset = offsetof(struct type, sample.member), .schema = (of) }

static const struct schema rank_schema = SCHEMA_STRUCT(
    top_rank, SCHEMA_FIELD(top_rank, node, &text_schema),
    {.key = "state", .offset = offsetof(struct top_rank, state_name), .schema = &text_schema},
    SCHEMA_FIELD(top_rank, pid, &number_schema), SAMPLED(top_rank, rank, &number_schema),
    SAMPLED(top_rank, call, &text_schema), SAMPLED(top_rank, is_message, &flag_schema),
    SAMPLED(top_rank, seconds, &real_schema), SAMPLED(top_rank, calls, &number_schema),
    SAMPLED(top_rank, collectives, &number_schema),
    SCHEMA_FIELD(top_rank, calls_per_second, SCHEMA_POINTER(&real_schema)),
    SCHEMA_FIELD(top_rank, busy, SCHEMA_POINTER(&real_schema)),
    SAMPLED(top_rank, busy_seconds, &real_schema),
    SAMPLED(top_rank, waits_for, SCHEMA_ARRAY(&number_schema)),
    SAMPLED(top_rank, error, &text_schema));

static const struct schema comm_schema = SCHEMA_STRUCT(
    top_comm, SCHEMA_FIELD(top_comm, ranks, SCHEMA_ARRAY(&rank_schema)),
    SCHEMA_FIELD(top_comm, straggler, SCHEMA_POINTER(&number_schema)),
    SCHEMA_FIELD(top_comm, id, &text_schema), SCHEMA_FIELD(top_comm, name, &text_schema),
    SCHEMA_FIELD(top_comm, size, &number_schema), SCHEMA_FIELD(top_comm, job, &text_schema));

static const struct schema half_schema = SCHEMA_STRUCT(
    top_half, SAMPLED(top_half, device, &text_schema), SAMPLED(top_half, port, &text_schema),
    SAMPLED(top_half, rdma, &flag_schema), SAMPLED(top_half, carrier, &flag_schema),
    SAMPLED(top_half, tx_bytes, &number_schema), SAMPLED(top_half, rx_bytes, &number_schema),
    SAMPLED(top_half, errors, &number_schema), SCHEMA_FIELD(top_half, tx_rate, &real_schema),
    SCHEMA_FIELD(top_half, rx_rate, &real_schema),
    SCHEMA_FIELD(top_half, new_errors, &number_schema), SCHEMA_FIELD(top_half, out, &flag_schema),
    SCHEMA_FIELD(top_half, failovers, &number_schema));

static const struct schema node_schema =
    SCHEMA_STRUCT(top_node, SCHEMA_FIELD(top_node, name, &text_schema),
                  SCHEMA_FIELD(top_node, halves, SCHEMA_ARRAY(&half_schema)),
                  SCHEMA_FIELD(top_node, gpus, SCHEMA_ARRAY(&sample_gpu_schema)),
                  SCHEMA_FIELD(top_node, hidden_processes, &number_schema),
                  SCHEMA_FIELD(top_node, error, &text_schema));

static const struct schema view_schema =
    SCHEMA_STRUCT(top_view, SCHEMA_FIELD(top_view, degraded, &flag_schema),
                  SCHEMA_FIELD(top_view, problems, &texts_schema),
                  SCHEMA_FIELD(top_view, communicators, SCHEMA_ARRAY(&comm_schema)),
                  SCHEMA_FIELD(top_view, nodes, SCHEMA_ARRAY(&node_schema)));

json_t *top_json_make(const struct top_view *view) {
    return schema_pack(&view_schema, view);
}
