/* The requests that a node's agent answers. To add one, write its handler and give it a row. */
#pragma once

#include "agent/job.h"
#include "agent/sample.h"
#include "agent/serving.h"
#include "cluster/health.h"
#include "cluster/inventory.h"
#include "cluster/probe.h"
#include "service/record.h"

/* The name, the handler, and the structs of the request and of the reply. */
#define AGENT_REQUESTS(X)                                                                          \
    X("job-open", job_open, job_request, job_facts)                                                \
    X("job-keep", job_keep, keep_request, keep_reply)                                              \
    X("job-list", job_list, nothing, list_reply)                                                   \
    X("job-log", job_log, log_cursor, log_reply)                                                   \
    X("job-stop", job_stop, stop_request, stop_reply)                                              \
    X("sample", sample_node, sample_request, sample)                                               \
    X("inventory", node_inventory, nothing, inventory)                                             \
    X("setup", node_setup, nothing, setup)                                                         \
    X("health", node_health, health_request, health)                                               \
    X("firewall", node_firewall, nothing, firewall)                                                \
    X("counters", node_counters, nothing, loss_counters)                                           \
    X("serving", node_serving, serving_request, serving_node)                                      \
    X("holding", node_holding, holding_request, holding_reply)                                     \
    X("drop-caches", node_drop_caches, nothing, nothing)                                           \
    X("find-nccl", node_find_nccl, nothing, nccl_location)                                         \
    X("listen", node_listen, listen_request, nothing)                                              \
    X("announce", node_announce, announce_request, nothing)                                        \
    X("heard", node_heard, nothing, beacon_report)                                                 \
    X("neighbours", node_neighbours, neighbour_request, neighbour_report)                          \
    X("serve", node_serve, serve_request, probe_ports)                                             \
    X("ping", node_ping, probe_request, probe_reply)                                               \
    X("dial", node_dial, probe_request, probe_reply)                                               \
    X("arp", node_arp, probe_request, probe_reply)                                                 \
    X("rdma-open", node_rdma_open, probe_request, probe_reply)                                     \
    X("rdma-join", node_rdma_join, probe_request, probe_reply)                                     \
    X("flow", node_flow, probe_request, probe_reply)                                               \
    X("rank-start", node_rank_start, rank_start, nothing)                                          \
    X("rank-wait", node_rank_wait, rank_wait, rank_progress)                                       \
    X("keys", node_keys, keys_request, keys_reply)                                                 \
    X("trust", node_trust, trust_request, trust_reply)                                             \
    X("apply", node_apply, apply_request, apply_reply)                                             \
    X("survey", node_survey, nothing, survey)                                                      \
    X("extras", node_extras, extras_request, change_list)                                          \
    X("settle", node_settle, settle_request, nothing)                                              \
    X("recall", node_recall, nothing, cluster_text)                                                \
    X("remember", node_remember, cluster_text, nothing)                                            \
    X("commit", node_commit, nothing, nothing)                                                     \
    X("undo", node_undo, nothing, nothing)                                                         \
    X("roll-back", node_roll_back, rollback_request, rollback_reply)

/* A handler fills in a reply that is all zeros. It returns NULL, or what went wrong. */
#define AGENT_HANDLER(name, handler, takes, gives)                                                 \
    const char *handler(const struct takes *request, struct gives *reply);
AGENT_REQUESTS(AGENT_HANDLER)
