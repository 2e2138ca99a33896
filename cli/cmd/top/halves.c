/* A node's halves, held against the cabling that `braid up` saw. */
#include "cmd/top/top.h"

enum { NEIGHBOURS_MAX = 4 }; /* of a half on a switch. One that answers is enough */

/* The nodes that follow it come first, so that on a switch not all ask for the same few. */
static struct texts list_neighbours(const struct cluster *cluster, const struct cluster_node *known,
                                    const struct cluster_half *half) {
    struct texts addresses = {0};
    for (uint32_t step = 1; step < cluster->nodes.count; step++) {
        size_t index = ((size_t)(known - cluster->nodes.items) + step) % cluster->nodes.count;
        ARRAY_EACH (other, cluster->nodes.items[index].halves)
            if (other->segment == half->segment && other->addresses.count &&
                !strchr(other->addresses.items[0], ':') && addresses.count < NEIGHBOURS_MAX &&
                other->half == half->half)
                *ARRAY_ADD(addresses) = other->addresses.items[0];
    }
    return addresses;
}

struct sample_request top_request_for(const struct cluster *cluster,
                                      const struct cluster_node *known) {
    struct sample_request request = {0};
    if (!known)
        return request;
    ARRAY_EACH (half, known->halves)
        if (half->segment)
            *ARRAY_ADD(request.halves) =
                (struct sample_neighbours){half->name, list_neighbours(cluster, known, half)};
    return request;
}

static const char *far_end_of(const struct top_report *report, const char *device) {
    const struct cluster_node *known = report->known;
    const struct cluster_half *half = known ? ARRAY_FIND(known->halves, device) : NULL;
    return half ? cluster_far_end(report->cluster, known, half) : NULL;
}

/* Where no cabling is remembered, the kernel still knows that a port has had a link. NetworkManager
 * takes the address from one that loses it, so a node of the cluster needs none. */
static bool was_in_use(const struct top_report *report, const struct sample_device *device) {
    const struct cluster_node *known = report->known;
    return (device->rdma || *device->port) && device->had_carrier &&
           (known ? !known->halves.count : device->has_address);
}

/* Returns whether any process sends data by it. */
static bool add_uses(struct top_half *half, const struct top_report *report) {
    bool for_data = false;
    ARRAY_EACH (process, report->now.processes) {
        const struct sample_use *use = ARRAY_FIND(process->devices, half->sample.device);
        if (!use || strcmp(process->namespace, report->now.namespace) != 0)
            continue;
        for_data |= use->for_data;
        half->out |= use->out;
        half->failovers += use->failovers;
        half->loss = MAX(half->loss, use->loss);
    }
    return for_data;
}

static void add_rates(struct top_half *half, const struct sample_device *before, double seconds) {
    const struct sample_device *now = &half->sample;
    if (!before || seconds <= 0)
        return;
    half->tx_rate = (double)MAX(now->tx_bytes - before->tx_bytes, 0) / seconds;
    half->rx_rate = (double)MAX(now->rx_bytes - before->rx_bytes, 0) / seconds;
    half->new_errors = MAX(now->errors - before->errors, 0);
}

/* Why it is not up, or NULL. */
static const char *find_trouble(const struct top_report *report, const struct top_half *half,
                                const struct sample_device *before) {
    const struct sample_device *now = &half->sample;
    if (half->out)
        return cli_format("is out, %s; traffic goes another way",
                          now->carrier ? "though it has carrier" : "with no carrier");
    if (!now->carrier && half->far_end)
        return cli_format("has no link; `braid up` saw it cabled to %s", half->far_end);
    if (!now->carrier && was_in_use(report, now))
        return "has lost its link; if that is meant, run `braid up`";
    if (half->far_end && now->unanswered && before && before->unanswered)
        return cli_format("has a link, but no answer from %s, to which `braid up` saw it cabled; "
                          "run `braid doctor`",
                          half->far_end);
    return NULL;
}

static void add_half(struct top_view *view, struct top_node *node, const struct top_report *report,
                     const struct sample_device *now) {
    const struct sample_device *before = ARRAY_FIND(report->before.devices, now->device);
    struct top_half half = {.sample = *now, .far_end = far_end_of(report, now->device)};
    bool is_used = add_uses(&half, report);
    const char *trouble = find_trouble(report, &half, before);
    half.up = now->carrier && !trouble;
    if (half.loss > 0)
        top_add_problem(view, cli_format("%s: a path through %s loses %.1f%% of its packets",
                                         node->name, now->device, 100 * half.loss));
    if (trouble)
        top_add_problem(view, cli_format("%s: %s %s", node->name, now->device, trouble));
    if (!is_used && !half.far_end && !was_in_use(report, now) &&
        !(now->carrier && (now->rdma || *now->port)))
        return;
    add_rates(&half, before, report->now.at - report->before.at);
    *ARRAY_ADD(node->halves) = half;
    if (half.new_errors)
        top_add_problem(view, cli_format("%s: %s has had %jd new errors", node->name, now->device,
                                         half.new_errors));
}

void top_add_halves(struct top_view *view, struct top_node *node, const struct top_report *report) {
    ARRAY_EACH (device, report->now.devices)
        add_half(view, node, report, device);
    if (!report->known)
        return;
    /* With its last cable, a ConnectX leaves the PCI bus. */
    ARRAY_EACH (half, report->known->halves) {
        const char *far_end = far_end_of(report, half->name);
        if (!far_end || ARRAY_FIND(report->now.devices, half->name))
            continue;
        *ARRAY_ADD(node->halves) = (struct top_half){
            .sample = {.device = half->name, .port = cli_format("p%jd", half->port)},
            .far_end = far_end};
        top_add_problem(view, cli_format("%s: %s is gone; `braid up` saw it cabled to %s",
                                         node->name, half->name, far_end));
    }
}
