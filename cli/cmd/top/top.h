/* `braid top`. The command asks each node's agent for a sample at each interval, joins the samples
 * into a view, and prints that. The view's members are those of --json, which docs/top.md lists. */
#pragma once

#include "agent/sample.h"

/* A node's last two samples, or why there are none. */
struct top_report {
    const char *name, *error;
    struct sample now, before;
};
struct top_reports ARRAY_OF(struct top_report);

enum top_state { TOP_IDLE, TOP_ACTIVE, TOP_WAITING, TOP_FROZEN, TOP_FAILED };

struct top_rank {
    struct sample_rank sample; /* with `waits_for` changed to the ranks that are the cause */
    const char *node;
    int64_t pid;
    enum top_state state;
    const char *state_name;
    /* NULL until the rank has been in two samples. `busy` is the share of time spent in calls. */
    const double *calls_per_second, *busy;
};

struct top_comm {
    const char *id, *name, *job;
    int64_t size;
    struct ARRAY_OF(struct top_rank) ranks; /* in order */
    const int64_t *straggler;               /* a rank, or NULL */
};

struct top_half {
    struct sample_device sample;
    double tx_rate, rx_rate; /* bytes a second */
    int64_t new_errors, failovers;
    bool out;
};

struct top_node {
    const char *name;
    const char *error; /* or NULL */
    struct ARRAY_OF(struct top_half) halves;
    struct sample_gpus gpus;
    int64_t hidden_processes;
};

struct top_view {
    bool degraded;
    struct texts problems;
    struct ARRAY_OF(struct top_comm) communicators;
    struct ARRAY_OF(struct top_node) nodes;
};

/* view.c. A collective that has run for `stuck_seconds` is a problem. */
struct top_view top_view_make(struct top_reports reports, double stuck_seconds);
bool top_is_straggler(const struct top_comm *comm, const struct top_rank *rank);

/* json.c, table.c and metrics.c */
json_t *top_json_make(const struct top_view *view);
void top_table_print(FILE *file, const struct top_view *view, bool coloured);
void top_metrics_print(FILE *file, const struct top_view *view);

/* serve.c */
int top_listen(const char *place);
/* Answers one client that waits. */
void top_serve(int listener, const struct top_view *view);

static inline double top_or_zero(const double *figure) {
    return figure ? *figure : 0;
}
