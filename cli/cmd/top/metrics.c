/* The view in Prometheus's text format. The labels Hostname, gpu and UUID are spelt as DCGM's
 * exporter spells them, so that queries can join the two. */
#include "cmd/top/top.h"

enum subject { NODES, HALVES, GPUS, RANKS };

struct metric {
    enum subject subject;
    const char *name, *key, *help;
    double scale;
};

static const struct metric metrics[] = {
    {NODES, "node_up", NULL, "Whether the node answers.", 1},
    {HALVES, "half_up", NULL, "Whether the half has carrier and no lost path.", 1},
    {HALVES, "half_transmit_bytes_total", "tx_bytes", "Bytes sent, by RDMA and TCP.", 1},
    {HALVES, "half_receive_bytes_total", "rx_bytes", "Bytes received, by RDMA and TCP.", 1},
    {HALVES, "half_errors_total", "errors", "Damaged, lost and reordered packets.", 1},
    {HALVES, "half_failovers_total", "failovers", "Times that running ranks have lost the half.",
     1},
    {GPUS, "gpu_temperature_celsius", "celsius", "The GPU's temperature.", 1},
    {GPUS, "gpu_power_watts", "watts", "The GPU's power draw.", 1},
    {GPUS, "gpu_clock_hertz", "megahertz", "The clock of the GPU's multiprocessors.", 1e6},
    {GPUS, "gpu_throttled", NULL, "Whether heat or power holds the GPU's clock down.", 1},
    {RANKS, "rank_up", NULL, "Whether the rank has neither failed nor frozen.", 1},
    {RANKS, "rank_calls_total", "calls", "Calls started. A group counts once.", 1},
    {RANKS, "rank_busy_seconds_total", "busy_seconds", "Time spent in calls.", 1},
    {RANKS, "rank_waiting_seconds", NULL, "How long a call that waits has run, or 0.", 1},
    {RANKS, "rank_straggler", NULL, "Whether the other ranks mostly wait for this one.", 1},
};

static void print_label(FILE *file, const char *start, const char *value) {
    fprintf(file, "%s=\"", start);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            fputc('\\', file);
        fputc(*value == '\n' ? 'n' : *value, file);
    }
    fputc('"', file);
}

/* For the metrics with no key. */
static double derive(const struct metric *metric, const json_t *owner, const json_t *part) {
    const char *state = cli_text_at(part, "state");
    if (metric->subject == NODES)
        return !*cli_text_at(part, "error");
    if (metric->subject == HALVES)
        return cli_flag_at(part, "carrier") && !cli_flag_at(part, "out");
    if (metric->subject == GPUS)
        return json_array_size(json_object_get(part, "throttled")) > 0;
    if (strcmp(metric->name, "rank_up") == 0)
        return strcmp(state, "failed") != 0 && strcmp(state, "frozen") != 0;
    if (strcmp(metric->name, "rank_straggler") == 0)
        return json_equal(json_object_get(owner, "straggler"), json_object_get(part, "rank"));
    return strcmp(state, "waiting") == 0 ? top_real_at(part, "seconds") : 0;
}

static void print_sample(FILE *file, const struct metric *metric, const json_t *owner,
                         const json_t *part) {
    if (metric->key && !json_is_number(json_object_get(part, metric->key)))
        return;
    fprintf(file, "braid_%s", metric->name);
    print_label(file, "{Hostname",
                metric->subject == RANKS ? cli_text_at(part, "node") : cli_text_at(owner, "name"));
    if (metric->subject == HALVES) {
        print_label(file, ",device", cli_text_at(part, "device"));
    } else if (metric->subject == GPUS) {
        fprintf(file, ",gpu=\"%jd\"", (intmax_t)cli_number_at(part, "gpu"));
        print_label(file, ",UUID", cli_text_at(part, "uuid"));
    } else if (metric->subject == RANKS) {
        /* Not "job", which Prometheus keeps for itself. */
        print_label(file, ",braid_job", cli_text_at(owner, "job"));
        fprintf(file, ",communicator=\"%.8s\",rank=\"%jd\"", cli_text_at(owner, "id"),
                (intmax_t)cli_number_at(part, "rank"));
    }
    fprintf(file, "} %.15g\n",
            metric->key ? top_real_at(part, metric->key) * metric->scale
                        : derive(metric, owner, part));
}

void top_metrics_print(FILE *file, const json_t *view) {
    static const char *const lists[] = {[HALVES] = "halves", [GPUS] = "gpus", [RANKS] = "ranks"};
    fprintf(file,
            "# HELP braid_degraded Whether braid top sees a problem.\n"
            "# TYPE braid_degraded gauge\nbraid_degraded %d\n",
            cli_flag_at(view, "degraded"));
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        fprintf(file, "# HELP braid_%s %s\n# TYPE braid_%s %s\n", metric->name, metric->help,
                metric->name, cli_ends_with(metric->name, "_total") ? "counter" : "gauge");
        JSON_EACH (owner,
                   json_object_get(view, metric->subject == RANKS ? "communicators" : "nodes")) {
            if (metric->subject == NODES)
                print_sample(file, metric, owner, owner);
            JSON_EACH (part, metric->subject == NODES
                                 ? NULL
                                 : json_object_get(owner, lists[metric->subject]))
                print_sample(file, metric, owner, part);
        }
    }
}
