/* Measures halves: over RDMA with the library's own transport, or over TCP. The receiver does the
 * counting, with a thread for each stream. */
#include "agent/node.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "transport/transport.h"

enum { PUT_BYTES = 1 << 16, PATHS_MAX = 64, STREAMS_MAX = 64, ROUND_TRIPS = 200 };
#define WARM_UP (50 * MILLISECOND)
#define WINDOW (200 * MILLISECOND)
#define PATIENCE (20 * SECOND)

static struct path {
    struct transport_path *transport;
    struct transport_target target;
} paths[PATHS_MAX];
static uint32_t path_count;
static struct transport_region region;

/* The control messages, of one byte. The receiver sends the first three. */
enum { PING = 1, GO, STOP, STOPPED };

struct stream {
    pthread_t thread;
    size_t flow;
    int fd;
    struct path *path;
    char token[NODE_TOKEN];
    uint8_t message; /* the latest that came, or 0 */
    int64_t first, start, last, round_trip, deadline;
    uint64_t bytes;
    uint32_t write_bytes; /* the size of the writes to time, in place of a flow; or 0 */
    uint32_t landed;      /* the length of a write that has yet to be answered */
};

static void count(struct stream *stream, size_t size) {
    int64_t now = base_now();
    stream->first = stream->first ? stream->first : now;
    if (stream->start)
        stream->bytes += size;
    else if (now - stream->first > WARM_UP)
        stream->start = now;
    stream->last = now;
}

static bool has_enough(const struct stream *stream) {
    return stream->start && stream->last - stream->start > WINDOW;
}

static void *pull_tcp(void *argument) {
    struct stream *stream = argument;
    struct pollfd event = {stream->fd, POLLOUT, 0};
    if (poll(&event, 1, 3000) <= 0 || send(stream->fd, stream->token, NODE_TOKEN, MSG_NOSIGNAL) < 0)
        return NULL;
    uint8_t *block = cli_allocate(1, 4 * PUT_BYTES);
    event.events = POLLIN;
    for (ssize_t size; !has_enough(stream) && poll(&event, 1, 3000) > 0 &&
                       (size = recv(stream->fd, block, 4 * PUT_BYTES, 0)) > 0;)
        count(stream, (size_t)size);
    free(block);
    return NULL;
}

static void on_put(void *owner, uint32_t tag, uint32_t length) {
    (void)tag;
    ((struct stream *)owner)->landed = length;
    if (!has_enough(owner))
        count(owner, length);
}

static void on_ctrl_msg(void *owner, const uint8_t *message, uint32_t length) {
    (void)length;
    ((struct stream *)owner)->message = message[0];
}

/* Returns whether to go on. */
static bool progress(struct stream *stream) {
    struct transport_path *transport = stream->path->transport;
    struct transport_sink sink = {.on_put = on_put, .on_ctrl_msg = on_ctrl_msg, .owner = stream};
    transport->ops->flush(transport);
    if (!transport->ops->poll(transport, &sink, false))
        sched_yield();
    if (base_now() > stream->deadline)
        transport_break(transport, "nothing came for %d s", (int)(PATIENCE / SECOND));
    return !transport_is_broken(transport);
}

static void send_message(struct stream *stream, uint8_t message) {
    struct transport_path *transport = stream->path->transport;
    stream->message = 0;
    while (!transport->ops->ctrl_msg(transport, &message, 1) && progress(stream)) {
    }
    transport->ops->flush(transport);
}

static void exchange(struct stream *stream, uint8_t request, uint8_t answer) {
    send_message(stream, request);
    while (stream->message != answer && progress(stream)) {
    }
}

static void *pull_rdma(void *argument) {
    struct stream *stream = argument;
    int64_t until = 0;
    for (int i = 0; i < ROUND_TRIPS && (i < 3 || base_now() < until); i++) {
        int64_t start = base_now();
        exchange(stream, PING, PING);
        until = i ? until : base_now() + WARM_UP;
        stream->round_trip = i ? MIN(stream->round_trip, base_now() - start) : PATIENCE;
    }
    send_message(stream, GO);
    while (!has_enough(stream) && progress(stream)) {
    }
    exchange(stream, STOP, STOPPED);
    return NULL;
}

static struct transport_put put_of(const struct stream *stream, uint32_t length) {
    return (struct transport_put){.bytes = region.base,
                                  .length = length,
                                  .region = &region,
                                  .target = &stream->path->target,
                                  .offset = PUT_BYTES};
}

static void write_once(struct stream *stream, uint32_t length) {
    struct transport_path *transport = stream->path->transport;
    struct transport_put put = put_of(stream, length);
    stream->landed = 0;
    while (!transport->ops->put(transport, &put) && progress(stream)) {
    }
    transport->ops->flush(transport);
}

static int by_time(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left;
    int64_t b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The median round trip of a write that the other end answers with one of the same size. */
static void *time_writes(void *argument) {
    struct stream *stream = argument;
    int64_t times[ROUND_TRIPS];
    size_t done = 0;
    int64_t until = base_now() + WINDOW;
    while (done < ROUND_TRIPS && (done < 5 || base_now() < until)) {
        int64_t start = base_now();
        write_once(stream, stream->write_bytes);
        while (!stream->landed && progress(stream)) {
        }
        times[done++] = base_now() - start;
    }
    qsort(times, done, sizeof *times, by_time);
    stream->round_trip = times[done / 2];
    exchange(stream, STOP, STOPPED);
    return NULL;
}

static void *push_rdma(void *argument) {
    struct stream *stream = argument;
    struct transport_path *transport = stream->path->transport;
    struct transport_put put = put_of(stream, PUT_BYTES);
    while (stream->message != STOP && progress(stream)) {
        if (stream->message == PING)
            send_message(stream, PING);
        if (stream->landed)
            write_once(stream, stream->landed);
        for (int i = 0; i < 8 && stream->message == GO && transport->ops->put(transport, &put);
             i++) {
        }
    }
    send_message(stream, STOPPED);
    while (!transport->ops->flush(transport) && progress(stream)) {
    }
    return NULL;
}

static struct fabric_address own_address(const struct fabric_nic *nic,
                                         const struct probe_target *end) {
    if (end->roce_v1)
        return fabric_mac_address(nic);
    for (uint32_t i = 0; i < nic->address_count; i++)
        if (strcmp(address_text(&nic->addresses[i]), end->to) == 0)
            return nic->addresses[i];
    return (struct fabric_address){.gid_index = FABRIC_NO_GID};
}

static const char *open_path(const struct probe_target *end, const struct fabric *fabric,
                             struct probe_result *outcome) {
    char why[BASE_TEXT_MAX] = "it has no RoCE v2 GID for its address";
    uint8_t bytes[BASE_TEXT_MAX];
    struct writer offer = writer_on(bytes, sizeof bytes);
    struct transport_verbs_options options = transport_verbs_options_from_settings();
    struct transport_path *transport = NULL;
    options.depth = 32;
    options.roce_v1 = end->roce_v1;
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++) {
        struct fabric_address address = own_address(nic, end);
        if (end->device && !strcmp(nic->name, end->device) && path_count < PATHS_MAX &&
            address.gid_index != FABRIC_NO_GID)
            transport = transport_verbs_open(nic, &address, &options, &offer, why);
    }
    if (!transport)
        return cli_format("%s", why);
    if (!transport_region_register(&region, transport_verbs_device(transport), why))
        return cli_format("%s", why);
    struct transport_target target = transport_region_target(&region, region.base);
    outcome->offer = base64_encode(bytes, offer.used);
    outcome->buffer = base64_encode(&target, sizeof target);
    paths[path_count++].transport = transport;
    outcome->queue_pair = path_count;
    return "";
}

const char *node_rdma_open(const struct probe_request *request, struct probe_reply *reply) {
    static struct fabric fabric;
    if (!region.base)
        region = (struct transport_region){
            .base = cli_keep(aligned_alloc(PUT_BYTES, 2 * PUT_BYTES)), .size = 2 * PUT_BYTES};
    memset(region.base, 0, region.size);
    NODE_TRY(node_cause(fabric_scan(&fabric)));
    ARRAY_EACH (end, request->targets) {
        struct probe_result *outcome = ARRAY_ADD(reply->results);
        outcome->failure = open_path(end, &fabric, outcome);
    }
    return NULL;
}

static struct path *path_of(const struct probe_target *target) {
    return target->queue_pair > 0 && target->queue_pair <= path_count
               ? &paths[target->queue_pair - 1]
               : NULL;
}

const char *node_rdma_join(const struct probe_request *request, struct probe_reply *reply) {
    ARRAY_EACH (end, request->targets) {
        size_t sizes[2];
        struct path *path = path_of(end);
        const char *bytes = base64_decode(end->offer, &sizes[0]);
        const char *target = base64_decode(end->buffer, &sizes[1]);
        if (!path || !bytes || !target || sizes[1] != sizeof path->target)
            return "the other end's offer is damaged";
        struct reader offer = reader_on(bytes, sizes[0]);
        memcpy(&path->target, target, sizeof path->target);
        transport_verbs_connect(path->transport, &offer);
        ARRAY_ADD(reply->results)->failure = path->transport->fault;
    }
    return NULL;
}

static bool start_stream(struct stream *stream, const struct probe_target *target,
                         const char *token) {
    void *(*body)(void *) = pull_tcp;
    stream->path = path_of(target);
    stream->deadline = base_now() + PATIENCE;
    stream->write_bytes = (uint32_t)MIN(target->write_bytes, PUT_BYTES);
    memcpy(stream->token, cli_format("%-16s", token ? token : ""), NODE_TOKEN);
    if (!stream->path)
        stream->fd = node_connect(target, target->tcp, SOCK_STREAM, 0);
    else if (stream->write_bytes)
        body = time_writes;
    else
        body = target->sends ? push_rdma : pull_rdma;
    return base_thread_start("braid-flow", body, stream, &stream->thread) == OK;
}

static void finish_stream(struct stream *stream, struct probe_result *outcome) {
    pthread_join(stream->thread, NULL);
    double seconds = (double)(stream->last - stream->start) / SECOND;
    outcome->gbps += stream->bytes ? (double)stream->bytes * 8e-9 / seconds : 0;
    if (stream->path) {
        outcome->failure = stream->path->transport->fault;
        outcome->round_trip = (double)stream->round_trip / MICROSECOND;
    } else {
        close(stream->fd);
    }
}

/* All targets run at once. */
const char *node_flow(const struct probe_request *request, struct probe_reply *reply) {
    struct stream streams[STREAMS_MAX];
    uint32_t started = 0;
    ARRAY_EACH (target, request->targets) {
        for (int64_t i = 0; i < MAX(target->streams, 1) && started < STREAMS_MAX; i++) {
            streams[started] = (struct stream){.flow = reply->results.count};
            started += start_stream(&streams[started], target, request->token);
        }
        ARRAY_ADD(reply->results)->failure = "";
    }
    for (uint32_t i = 0; i < started; i++)
        finish_stream(&streams[i], &reply->results.items[streams[i].flow]);
    return NULL;
}
