/* `braid top`. The command asks each node's agent for a sample at each interval, joins the samples
 * into a view, and prints that. The view's members are those of --json, which docs/top.md lists. */
#pragma once

#include "agent/sample.h"
#include "cluster/file.h"

/* A node's last two samples, or why there are none. */
struct top_report {
    const char *name, *error;
    struct sample now, before;
    const struct cluster *cluster;
    const struct cluster_node *known; /* as `braid up` left it; or NULL */
};
struct top_reports ARRAY_OF(struct top_report);

enum top_state { TOP_IDLE, TOP_ACTIVE, TOP_WAITING, TOP_FROZEN, TOP_FAILED };

struct top_rank {
    struct sample_rank sample; /* with `waits_for` changed to the ranks that are the cause */
    const struct sample_process *process;
    double sampled_at; /* by its node's clock */
    const char *node;
    int64_t pid;
    enum top_state state;
    const char *state_name;
    /* NULL until the rank has been in two samples. `busy` is the share of time spent in calls. */
    const double *calls_per_second, *busy;
    /* Shares of the time, or NULL if they are not known. The first two are spent in collectives.
     * For the last, the others wait in theirs because of this rank's own work. */
    const double *waiting, *moving, *delay;
    bool is_slow; /* its delay is a tenth or more, and lasts */
};

struct top_comm {
    const char *id, *name, *job;
    int64_t size;
    struct ARRAY_OF(struct top_rank) ranks; /* in order */
    const int64_t *straggler; /* the slowest rank, or one that holds all the others up; or NULL */
};

struct top_half {
    struct sample_device sample;
    double tx_rate, rx_rate; /* bytes a second */
    int64_t new_errors, failovers;
    double loss; /* the share of packets that its worst lossy path loses */
    bool out;
    bool up;             /* it has a link to where it should, and no path through it is lost */
    const char *far_end; /* where `braid up` saw its cable lead, or NULL */
};

/* A field that is a member of the struct's `sample`. */
#define SCHEMA_AS_SAMPLED(kind, member) SCHEMA_AS_##kind(sample.member, NAMED(#member))

static const struct schema top_rank_schema = SCHEMA_OF(
    top_rank, TEXT(node), TEXT(state_name, NAMED("state")), NUMBER(pid), SAMPLED(NUMBER, rank),
    SAMPLED(TEXT, call), SAMPLED(FLAG, is_message), SAMPLED(REAL, seconds), SAMPLED(NUMBER, calls),
    SAMPLED(NUMBER, collectives), REAL_OR_NULL(calls_per_second), REAL_OR_NULL(busy),
    SAMPLED(REAL, busy_seconds), REAL_OR_NULL(waiting), REAL_OR_NULL(moving), REAL_OR_NULL(delay),
    FIELD(, sample.waits_for, SCHEMA_ARRAY(&number_schema), NAMED("waits_for")),
    SAMPLED(TEXT, error));
static const struct schema top_comm_schema =
    SCHEMA_OF(top_comm, ARRAY(top_rank, ranks), NUMBER_OR_NULL(straggler), TEXT(id), TEXT(name),
              NUMBER(size), TEXT(job));
static const struct schema top_half_schema =
    SCHEMA_OF(top_half, SAMPLED(TEXT, device), SAMPLED(TEXT, port), SAMPLED(FLAG, rdma),
              SAMPLED(FLAG, carrier), SAMPLED(NUMBER, tx_bytes), SAMPLED(NUMBER, rx_bytes),
              SAMPLED(NUMBER, errors), REAL(tx_rate), REAL(rx_rate), NUMBER(new_errors), FLAG(out),
              NUMBER(failovers), REAL(loss), FLAG(up), TEXT(far_end));

SCHEMA(top_node, TEXT(name), ARRAY(top_half, halves),
       FIELD(struct sample_gpus, gpus, SCHEMA_ARRAY(&sample_gpu_schema)), NUMBER(hidden_processes),
       TEXT(error)); /* or NULL */
/* A node with a slow rank, and the worst of those. */
SCHEMA(top_slow_node, TEXT(node), TEXT(job), TEXT(communicator), NUMBER(rank), REAL(delay),
       FIELD(struct sample_gpus, gpus, SCHEMA_ARRAY(&sample_gpu_schema)));
SCHEMA(top_view, FLAG(degraded), TEXTS(problems), ARRAY(top_slow_node, slow_nodes),
       ARRAY(top_comm, communicators), ARRAY(top_node, nodes));

/* view.c. A collective that has run for `stuck_seconds` is a problem. */
struct top_view top_view_make(struct top_reports reports, double stuck_seconds);
void top_add_problem(struct top_view *view, const char *text);

/* halves.c */
/* What to ask of a node's agent. `known` may be NULL. */
struct sample_request top_request_for(const struct cluster *cluster,
                                      const struct cluster_node *known);
void top_add_halves(struct top_view *view, struct top_node *node, const struct top_report *report);

/* stragglers.c */
bool top_is_straggler(const struct top_comm *comm, const struct top_rank *rank);
/* Sets `straggler`, and gives the ranks `waiting` and what follows it. */
void top_find_stragglers(struct top_comm *comm);

/* table.c and metrics.c */
void top_table_print(FILE *file, const struct top_view *view, bool coloured);
void top_metrics_print(FILE *file, const struct top_view *view);

/* serve.c */
int top_listen(const char *place);
/* Scrapes get this view from now on, from a thread that the first call starts. False, with a
 * message, if that fails. */
bool top_serve(int listener, const struct top_view *view);

static inline double top_or_zero(const double *figure) {
    return figure ? *figure : 0;
}
