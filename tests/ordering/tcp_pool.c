/* A pooled path and its pool, which play the part of a NIC. The system under them is a mock that
 * orders nothing, so their own atomics have to. Time jumps at random, so that the owner and the
 * worker often take each other for absent. */
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>

#include "model.h"
#include "transport/tcp/tcp.h"
#include "transport/transport.h"

static struct transport_path *open_socket(void);
static int64_t mock_time;
static unsigned rings;

/* One of the model's threads takes its place. */
static result start_no_thread(void) {
    return OK;
}

static int await_ring(void) {
    do
        model_yield();
    while (!rings);
    rings--;
    return 0;
}

#define aligned_alloc(alignment, size) model_allocate(size, 0)
#define free(memory) (void)(memory)
#define pthread_join(...) (void)0
#define sched_yield model_yield
#define sem_post(wakeup) rings++
#define sem_wait(wakeup) await_ring()
#define base_thread_start(name, run, argument, thread) ((void)(argument), start_no_thread())
#define base_now() (mock_time += model_below(2) ? 0 : 400 * MICROSECOND)
#define base_spin(spinner, ...) ((void)(spinner), model_yield())
#define tcp_plain_open(fd) ((void)(fd), open_socket())
#include "transport/tcp/pool.c"   /* NOLINT(bugprone-suspicious-include): the code under test */
#include "transport/tcp/pooled.c" /* NOLINT(bugprone-suspicious-include) */

enum { CTRL_MSGS = QUEUE_DEPTH + 4, PACKETS_MAX = 1024, PACKET_BYTES = TRANSPORT_CTRL_MSG_MAX };

struct packet {
    bool is_ctrl_msg;
    uint32_t tag, length;
    uint8_t bytes[PACKET_BYTES];
};

static struct packet packets[PACKETS_MAX];
static uint32_t sent, received;
static bool loops;   /* what is sent comes back */
static bool hung_up; /* by the far end, after the last packet */

static bool is_readable(void) {
    return hung_up || (loops && received < sent);
}

static bool send_packet(bool is_ctrl_msg, uint32_t tag, const uint8_t *bytes, uint32_t length) {
    struct packet *packet = &packets[sent++];
    model_assert(sent < PACKETS_MAX && length <= PACKET_BYTES);
    packet->is_ctrl_msg = is_ctrl_msg;
    packet->tag = tag;
    packet->length = length;
    memcpy(packet->bytes, bytes, length);
    return true;
}

static bool socket_put(struct transport_path *socket, const struct transport_put *put) {
    return socket && send_packet(false, put->tag, put->bytes, put->length);
}

static bool socket_ctrl_msg(struct transport_path *socket, const uint8_t *ctrl_msg,
                            uint32_t length) {
    return socket && send_packet(true, 0, ctrl_msg, length);
}

static bool socket_flush(struct transport_path *socket) {
    return socket;
}

static bool socket_poll(struct transport_path *socket, const struct transport_sink *sink,
                        bool thorough) {
    if (hung_up && received == sent)
        socket->fault[0] = '!';
    for (; is_readable() && received < sent; received++) {
        const struct packet *packet = &packets[received];
        if (packet->is_ctrl_msg) {
            sink->on_ctrl_msg(sink->owner, packet->bytes, packet->length);
            continue;
        }
        memcpy(sink->locate(sink->owner, packet->tag, packet->length), packet->bytes,
               packet->length);
        sink->on_put(sink->owner, packet->tag, packet->length);
    }
    return thorough;
}

static void socket_close(struct transport_path *socket) {
    socket->ops = NULL;
}

static struct transport_path *open_socket(void) {
    static const struct transport_ops ops = {"mock",       socket_put,  socket_ctrl_msg,
                                             socket_flush, socket_poll, socket_close,
                                             NULL,         NULL,        NULL};
    struct transport_path *socket = model_allocate(sizeof *socket, sizeof *socket);
    socket->ops = &ops;
    return socket;
}

static struct transport_path *transport;

#define NAME(word, name) model_name(&(word), sizeof(word), name)

static void open_worker(void) {
    pool.count = 0;
    sent = received = rings = 0;
    pool.look_at = mock_time = 0;
    loops = hung_up = false;
    transport = tcp_pooled_open(-1, 1, true);
    struct pooled_path *path = (struct pooled_path *)transport;
    NAME(path->out.written, "out.written");
    NAME(path->out.read, "out.read");
    NAME(path->in.written, "in.written");
    NAME(path->in.read, "in.read");
    NAME(path->has_sink, "has_sink");
    NAME(path->failed, "failed");
    NAME(path->job->held, "held");
}

struct transport_path *pool_open_loop(void) {
    open_worker();
    loops = true;
    return transport;
}

void pool_run(void) {
    run((void *)1);
}

void pool_work(void) {
    transport_progress_sends(base_now());
    transport_progress_receives(base_now());
}

static void close_worker(void) {
    pooled_close(transport);
    transport_stop();
}

static uint8_t heard;

static uint8_t *give_place(void *place, uint32_t tag, uint32_t length) {
    model_assert(tag == 0 && length == 1);
    return place;
}

static void take_put(void *place, uint32_t tag, uint32_t length) {
    model_assert(*give_place(place, tag, length) == heard++);
}

static void take_ctrl_msg(void *place, const uint8_t *ctrl_msg, uint32_t length) {
    model_assert(place && length == 1 && *ctrl_msg == heard++);
}

/* It waits for some control messages, so that the worker falls asleep, and asks after the rest only
 * at the end.
 */
static void send_ctrl_msgs(void) {
    bool waits = model_below(2);
    pooled_poll(transport, &(struct transport_sink){give_place, take_put, take_ctrl_msg, NULL},
                false);
    for (uint8_t number = 0; number < (uint8_t)CTRL_MSGS; number++) {
        while (!pooled_ctrl_msg(transport, &number, 1)) {
            pooled_flush(transport);
            pool_work();
            model_yield();
        }
        for (; (waits || number == CTRL_MSGS - 1) && !pooled_flush(transport); model_yield())
            pool_work();
    }
    close_worker();
    model_assert(sent == CTRL_MSGS);
    for (uint8_t number = 0; number < (uint8_t)CTRL_MSGS; number++)
        model_assert(packets[number].bytes[0] == number);
}

const struct model_scenario a_worker_sends_and_sleeps = {
    open_worker, NULL, {send_ctrl_msgs, pool_run}};

static void open_worker_with_arrivals(void) {
    open_worker();
    for (uint8_t number = 0; number < (uint8_t)CTRL_MSGS; number++)
        send_packet(number > 0, 0, &number, 1);
    hung_up = true;
    heard = 0;
}

static void receive_until_broken(void) {
    struct transport_sink sink = {give_place, take_put, take_ctrl_msg, model_allocate(1, 1)};
    for (; !transport_is_broken(transport); model_yield()) {
        pooled_poll(transport, &sink, false);
        if (!model_below(8))
            pool_work();
    }
    /* The poll has read the cause as well, but in the C library, where the model cannot see. */
    model_assert(heard == CTRL_MSGS &&
                 transport_is_broken(((struct pooled_path *)transport)->inner));
    close_worker();
}

const struct model_scenario a_worker_receives = {
    open_worker_with_arrivals, NULL, {receive_until_broken, pool_run}};
