/* The view, for people. What is wrong comes first, so that a short screen shows it. */
#include "cmd/top/top.h"

#define BOLD "\033[1m"
#define RED "\033[31m"
#define GREEN "\033[32m"
#define YELLOW "\033[33m"
#define FAINT "\033[2m"

struct pen {
    FILE *file;
    bool coloured;
    int name_width;
};

static void paint(const struct pen *pen, const char *colour, int width, const char *text) {
    bool coloured = pen->coloured && *colour;
    fprintf(pen->file, "%s%-*s%s", coloured ? colour : "", width, text, coloured ? "\033[0m" : "");
}

static void print_heading(const struct pen *pen, const char *before, const char *after) {
    fputc('\n', pen->file);
    paint(pen, FAINT, 0, cli_format("%s%-*s  %s", before, pen->name_width, "NODE", after));
    fputc('\n', pen->file);
}

static const char *percentage(const double *share) {
    return share ? cli_format("%.0f%%", 100 * *share) : "-";
}

static void print_rank(const struct pen *pen, const struct top_comm *comm,
                       const struct top_rank *rank) {
    static const char *const colours[] = {[TOP_IDLE] = "",
                                          [TOP_ACTIVE] = GREEN,
                                          [TOP_WAITING] = YELLOW,
                                          [TOP_FROZEN] = RED,
                                          [TOP_FAILED] = RED};
    const struct sample_rank *sample = &rank->sample;
    char remark[BASE_TEXT_MAX] = "";
    fprintf(pen->file, "%4jd  %-*s  %7jd  ", sample->rank, pen->name_width, rank->node, rank->pid);
    paint(pen, colours[rank->state], 7, rank->state_name);
    fprintf(pen->file, " %10jd %8.0f %7.0f%% %7s %6s  %s", sample->calls,
            top_or_zero(rank->calls_per_second), 100 * top_or_zero(rank->busy),
            percentage(rank->waiting), percentage(rank->moving), sample->call);
    if (rank->state == TOP_WAITING)
        base_format(remark, sizeof remark, "  waits %.0f s", sample->seconds);
    for (uint32_t i = 0; i < sample->waits_for.count; i++)
        base_append(remark, sizeof remark, "%s%jd", i ? "," : " for rank ",
                    sample->waits_for.items[i]);
    if (top_is_straggler(comm, rank))
        base_append(remark, sizeof remark, "  straggler");
    paint(pen, remark[0] ? YELLOW : "", 0, remark);
    fputc('\n', pen->file);
}

static void print_comm(const struct pen *pen, const struct top_comm *comm) {
    fputc('\n', pen->file);
    paint(pen, BOLD, 0, comm->job);
    fprintf(pen->file, ", communicator %.8s%s%s, %jd ranks", comm->id, *comm->name ? " " : "",
            comm->name, comm->size);
    if (comm->ranks.count < comm->size)
        fprintf(pen->file, " (%u in sight)", comm->ranks.count);
    print_heading(pen, "RANK  ",
                  "    PID  STATE        CALLS  CALLS/S IN CALLS WAITING MOVING  CALL");
    ARRAY_EACH (rank, comm->ranks)
        print_rank(pen, comm, rank);
}

static void print_half(const struct pen *pen, const char *node, const struct top_half *half) {
    const struct sample_device *sample = &half->sample;
    fprintf(pen->file, "%-*s  %-15s %-4s  ", pen->name_width, node, sample->device, sample->port);
    if (half->out)
        paint(pen, RED, 5, "out");
    else if (half->loss > 0)
        paint(pen, RED, 5, "lossy");
    else
        paint(pen, half->up ? GREEN : RED, 5, half->up ? "up" : "down");
    fprintf(pen->file, " %9.2f %9.2f %7jd %10jd\n", half->tx_rate * 8e-9, half->rx_rate * 8e-9,
            sample->errors, half->failovers);
}

static void print_gpu(const struct pen *pen, const char *node, const struct sample_gpu *gpu) {
    fprintf(pen->file, "%-*s  %3jd %7s %7s %7s  ", pen->name_width, node, gpu->gpu,
            gpu->celsius ? cli_format("%jd", *gpu->celsius) : "-",
            gpu->watts ? cli_format("%.0f", *gpu->watts) : "-",
            gpu->megahertz ? cli_format("%jd", *gpu->megahertz) : "-");
    const char *reasons = texts_join(gpu->throttled, ", ");
    paint(pen, *reasons ? YELLOW : "", 0, *reasons ? reasons : "no");
    fputc('\n', pen->file);
}

static void print_hardware(const struct pen *pen, const struct top_view *view) {
    uint32_t halves = 0;
    uint32_t gpus = 0;
    ARRAY_EACH (node, view->nodes) {
        halves += node->halves.count;
        gpus += node->gpus.count;
    }
    if (halves)
        print_heading(pen, "",
                      "HALF            PORT  STATE  OUT Gb/s   IN Gb/s  ERRORS  FAILOVERS");
    ARRAY_EACH (node, view->nodes)
        ARRAY_EACH (half, node->halves)
            print_half(pen, half == node->halves.items ? node->name : "", half);
    if (gpus)
        print_heading(pen, "", "GPU CELSIUS   WATTS     MHz  THROTTLED");
    ARRAY_EACH (node, view->nodes)
        ARRAY_EACH (gpu, node->gpus)
            print_gpu(pen, gpu == node->gpus.items ? node->name : "", gpu);
}

/* Such as "611 MHz, 12 W, 71 C". */
static const char *describe_gpus(struct sample_gpus gpus) {
    const char *all = "";
    ARRAY_EACH (gpu, gpus) {
        struct texts figures = {0};
        if (gpu->megahertz)
            *ARRAY_ADD(figures) = cli_format("%jd MHz", *gpu->megahertz);
        if (gpu->watts)
            *ARRAY_ADD(figures) = cli_format("%.0f W", *gpu->watts);
        if (gpu->celsius)
            *ARRAY_ADD(figures) = cli_format("%jd C", *gpu->celsius);
        if (gpu->throttled.count)
            *ARRAY_ADD(figures) = cli_format("throttled (%s)", texts_join(gpu->throttled, ", "));
        all = cli_join(all, " and ", texts_join(figures, ", "));
    }
    return all;
}

/* Its GPU's figures mean little without those of a node that keeps up. */
static void print_slow_node(const struct pen *pen, const struct top_view *view,
                            const struct top_slow_node *slow) {
    const struct top_comm *comm = ARRAY_FIND(view->communicators, slow->communicator);
    paint(pen, YELLOW, 2, "*");
    fprintf(pen->file, "%s is slow: its rank %jd of %s keeps the others waiting for %s of a step\n",
            slow->node, slow->rank, slow->job, percentage(&slow->delay));
    if (!*describe_gpus(slow->gpus))
        return;
    fprintf(pen->file, "  Its GPU: %s", describe_gpus(slow->gpus));
    ARRAY_EACH (rank, comm->ranks) {
        const struct top_node *other = ARRAY_FIND(view->nodes, rank->node);
        if (other && !ARRAY_FIND(view->slow_nodes, rank->node) && *describe_gpus(other->gpus)) {
            fprintf(pen->file, ". That of %s: %s", other->name, describe_gpus(other->gpus));
            break;
        }
    }
    fputc('\n', pen->file);
}

void top_table_print(FILE *file, const struct top_view *view, bool coloured) {
    struct pen pen = {file, coloured, 5};
    uint32_t nodes = view->nodes.count;
    uint32_t comms = view->communicators.count;
    fprintf(file, "%u node%s, %u communicator%s: ", nodes, nodes == 1 ? "" : "s", comms,
            comms == 1 ? "" : "s");
    paint(&pen, view->degraded ? RED : GREEN, 0, view->degraded ? "degraded" : "healthy");
    fputc('\n', file);
    ARRAY_EACH (problem, view->problems) {
        paint(&pen, RED, 2, "!");
        fprintf(file, "%s\n", *problem);
    }
    ARRAY_EACH (slow, view->slow_nodes)
        print_slow_node(&pen, view, slow);
    ARRAY_EACH (node, view->nodes) {
        pen.name_width = MAX(pen.name_width, (int)strlen(node->name));
        if (node->hidden_processes)
            fprintf(file,
                    "  %s has %jd processes on Braid that are another user's; --sudo shows them\n",
                    node->name, node->hidden_processes);
    }
    ARRAY_EACH (comm, view->communicators)
        print_comm(&pen, comm);
    print_hardware(&pen, view);
}
