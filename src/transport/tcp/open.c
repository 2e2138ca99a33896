/* How many threads share a peer's TCP streams, and which of them serves each stream. */
#include "transport/tcp/tcp.h"

enum {
    THREADS_MAX = 8,          /* unless BRAID_TCP_THREADS says otherwise */
    ONE_STREAM_SPEED = 12000, /* Mbit/s: what one stream has been seen to carry on a GB10 */
    POOLED_PEERS_MAX = 16,    /* with more, one stream to each keeps the cores busy */
};

bool transport_tcp_suits_streams(uint32_t peers) {
    return peers <= POOLED_PEERS_MAX;
}

bool transport_tcp_outruns_a_stream(uint32_t speed) {
    return speed > ONE_STREAM_SPEED;
}

/* At most half the cores, and not those that each process needs for its own thread and its progress
 * thread. */
uint32_t transport_tcp_usual_threads(uint32_t cores, uint32_t processes, uint32_t speed) {
    uint32_t spare = MAX(cores / processes, 2) - 2;
    uint32_t threads = MIN(MIN(spare, cores / 2), THREADS_MAX);
    return threads >= 2 && transport_tcp_outruns_a_stream(speed) ? threads : 0;
}

/* Each peer's streams start at another thread, so that small messages to several leave together. */
struct transport_path *transport_tcp_open(int fd, struct transport_tcp_stream stream,
                                          struct transport_tcp_peer *peer) {
    static uint32_t pooled_peers;
    if (!stream.threads)
        return tcp_plain_open(fd);
    if (!peer->number)
        peer->number = ++pooled_peers;
    uint32_t worker = (peer->number - 1 + stream.number) % (stream.threads + 1U);
    return tcp_pooled_open(fd, worker, !stream.for_bulk);
}
