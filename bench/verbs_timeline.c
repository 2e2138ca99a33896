/* Records when RDMA writes pass through verbs, for bench/figures_timeline.py. Preload it.
 *
 * As a process exits, it writes its events to the file $VERBS_TIMELINE/$RANK. Each is a line with
 * its kind, the time in nanoseconds, the device, the queue pair, the request's id and the bytes. */
#include <err.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "verbs_tap.h"

enum { EVENTS_MAX = 1 << 19 };

struct event {
    const char *kind;
    int64_t time;
    char device[16];
    uint64_t id;
    uint32_t queue_pair, bytes;
};

static struct event events[EVENTS_MAX];
static atomic_size_t count;

static void record(const char *kind, const struct ibv_context *context, struct event event) {
    struct timespec now;
    size_t index = count++;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event.kind = kind;
    event.time = now.tv_sec * 1000000000 + now.tv_nsec;
    memcpy(event.device, context->device->name, sizeof event.device - 1);
    if (index < EVENTS_MAX)
        events[index] = event;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    for (const struct ibv_send_wr *request = first; request; request = request->next)
        if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
            record("posted", pair->context,
                   (struct event){.id = request->wr_id,
                                  .queue_pair = pair->qp_num,
                                  .bytes = request->sg_list->length});
    return tap_real.post_send(pair, first, bad);
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *completions) {
    int found = tap_real.poll_cq(queue, most, completions);
    for (const struct ibv_wc *each = completions; each < completions + found; each++)
        if (each->status == IBV_WC_SUCCESS && each->opcode != IBV_WC_RECV)
            record(each->opcode & IBV_WC_RECV ? "arrived" : "completed", queue->context,
                   (struct event){
                       .id = each->wr_id, .queue_pair = each->qp_num, .bytes = each->byte_len});
    return found;
}

void tap_wrap(struct ibv_context_ops *ops) {
    if (!count)
        memset(events, 0, sizeof events); /* Or the page faults would be in the times. */
    ops->post_send = post_send;
    ops->poll_cq = poll_cq;
}

__attribute__((destructor)) static void write_events(void) {
    char path[PATH_MAX];
    const char *folder = getenv("VERBS_TIMELINE");
    const char *rank = getenv("RANK");
    if (!count || !folder || !rank)
        return;
    if (count > EVENTS_MAX) {
        warnx("no timeline is written: it has %zu events, and the limit is %d", count, EVENTS_MAX);
        return;
    }
    snprintf(path, sizeof path, "%s/%s", folder, rank);
    FILE *file = fopen(path, "we");
    for (const struct event *each = events; file && each < events + count; each++)
        (void)fprintf(file, "%s %" PRId64 " %s %u %" PRIu64 " %u\n", each->kind, each->time,
                      each->device, each->queue_pair, each->id, each->bytes);
    if (!file || fclose(file) != 0)
        warn("cannot write %s", path);
}
