/* The view in Prometheus's text format. The labels Hostname, gpu and UUID are spelt as DCGM's
 * exporter spells them, so that queries can join the two. */
#include "cmd/top/top.h"

#include <math.h>

enum { METRICS_MAX = 8 };

/* A group of them shares its labels. */
struct metric {
    const char *name, *help;
};

/* One node, half, GPU or rank: its values in the order of the group's metrics, or NAN for none. */
struct row {
    const char *labels;
    double values[METRICS_MAX];
};
struct rows ARRAY_OF(struct row);

static double or_none(const double *figure) {
    return figure ? *figure : (double)NAN;
}

static const char *label(const char *name, const char *value) {
    char *escaped = cli_new(2 * strlen(value) + 1, 1);
    for (char *at = escaped; *value; value++) {
        if (strchr("\\\"\n", *value))
            *at++ = '\\';
        *at++ = (char)(*value == '\n' ? 'n' : *value);
    }
    return cli_format("%s=\"%s\"", name, escaped);
}

static void print_group(FILE *file, const struct metric group[METRICS_MAX], struct rows rows) {
    for (size_t i = 0; i < METRICS_MAX && group[i].name; i++) {
        const char *name = group[i].name;
        fprintf(file, "# HELP braid_%s %s\n# TYPE braid_%s %s\n", name, group[i].help, name,
                cli_ends_with(name, "_total") ? "counter" : "gauge");
        ARRAY_EACH (row, rows)
            if (!isnan(row->values[i]))
                fprintf(file, "braid_%s{%s} %.15g\n", name, row->labels, row->values[i]);
    }
}

static void print_nodes(FILE *file, const struct top_view *view) {
    static const struct metric group[METRICS_MAX] = {
        {"node_up", "Whether the node answers."},
        {"node_slow", "Whether a rank of the node keeps the others waiting for a tenth of a step."},
    };
    struct rows rows = {0};
    ARRAY_EACH (node, view->nodes)
        *ARRAY_ADD(rows) =
            (struct row){label("Hostname", node->name),
                         {!node->error, ARRAY_FIND(view->slow_nodes, node->name) != NULL}};
    print_group(file, group, rows);
}

static void print_halves(FILE *file, const struct top_view *view) {
    static const struct metric group[METRICS_MAX] = {
        {"half_up", "Whether the half has a link to where it should, and no lost path."},
        {"half_transmit_bytes_total", "Bytes sent, by RDMA and TCP."},
        {"half_receive_bytes_total", "Bytes received, by RDMA and TCP."},
        {"half_errors_total", "Damaged, lost and reordered packets."},
        {"half_failovers_total", "Times that running ranks have lost the half."},
        {"half_loss_ratio",
         "The share of packets that the worst lossy path through the half loses."},
    };
    struct rows rows = {0};
    ARRAY_EACH (node, view->nodes) {
        ARRAY_EACH (half, node->halves) {
            const struct sample_device *sample = &half->sample;
            *ARRAY_ADD(rows) = (struct row){
                cli_format("%s,%s", label("Hostname", node->name), label("device", sample->device)),
                {half->up, (double)sample->tx_bytes, (double)sample->rx_bytes,
                 (double)sample->errors, (double)half->failovers, half->loss}};
        }
    }
    print_group(file, group, rows);
}

static void print_gpus(FILE *file, const struct top_view *view) {
    static const struct metric group[METRICS_MAX] = {
        {"gpu_temperature_celsius", "The GPU's temperature."},
        {"gpu_power_watts", "The GPU's power draw."},
        {"gpu_clock_hertz", "The clock of the GPU's multiprocessors."},
        {"gpu_throttled", "Whether heat or power holds the GPU's clock down."},
    };
    struct rows rows = {0};
    ARRAY_EACH (node, view->nodes)
        ARRAY_EACH (gpu, node->gpus)
            *ARRAY_ADD(rows) = (struct row){
                cli_format("%s,gpu=\"%jd\",%s", label("Hostname", node->name), gpu->gpu,
                           label("UUID", gpu->uuid)),
                {gpu->celsius ? (double)*gpu->celsius : (double)NAN, or_none(gpu->watts),
                 gpu->megahertz ? (double)*gpu->megahertz * 1e6 : (double)NAN,
                 gpu->throttled.count > 0}};
    print_group(file, group, rows);
}

static void print_ranks(FILE *file, const struct top_view *view) {
    static const struct metric group[METRICS_MAX] = {
        {"rank_up", "Whether the rank has neither failed nor frozen."},
        {"rank_calls_total", "Calls started. A group counts once."},
        {"rank_busy_seconds_total", "Time spent in calls."},
        {"rank_waiting_seconds", "How long a call that waits has run, or 0."},
        {"rank_straggler",
         "Whether the other ranks wait for this one, for a tenth of a step or more."},
        {"rank_waiting_ratio", "The share of time spent in collectives, waiting for a peer."},
        {"rank_moving_ratio", "The share of time spent in collectives, moving data."},
        {"rank_delay_ratio", "The share of a step for which the rank keeps the others waiting."},
    };
    struct rows rows = {0};
    ARRAY_EACH (comm, view->communicators) {
        ARRAY_EACH (rank, comm->ranks) {
            const struct sample_rank *sample = &rank->sample;
            /* Not "job", which Prometheus keeps for itself. */
            *ARRAY_ADD(rows) = (struct row){
                cli_format("%s,%s,communicator=\"%.8s\",rank=\"%jd\"",
                           label("Hostname", rank->node), label("braid_job", comm->job), comm->id,
                           sample->rank),
                {rank->state != TOP_FAILED && rank->state != TOP_FROZEN, (double)sample->calls,
                 sample->busy_seconds, rank->state == TOP_WAITING ? sample->seconds : 0,
                 top_is_straggler(comm, rank), or_none(rank->waiting), or_none(rank->moving),
                 or_none(rank->delay)}};
        }
    }
    print_group(file, group, rows);
}

void top_metrics_print(FILE *file, const struct top_view *view) {
    uint32_t mark = cli_keep_mark();
    fprintf(file,
            "# HELP braid_degraded Whether braid top sees a problem.\n"
            "# TYPE braid_degraded gauge\nbraid_degraded %d\n",
            view->degraded);
    print_nodes(file, view);
    print_halves(file, view);
    print_gpus(file, view);
    print_ranks(file, view);
    cli_keep_release(mark);
}
