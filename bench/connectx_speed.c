/* How fast the lab's emulated ConnectX is on this machine, in plain verbs:
 *
 *     braid lab switch:4 --rdma --pcie-rate 40G -- build/bench/connectx_speed
 *
 * It runs on pair, switch:N and ring:N. First ranks 0 and 1, 2 and 3 and so on play ping-pong, all
 * at once. Then each rank streams to the next on both halves, so that every PCIe link is busy both
 * ways. Rank 0 prints the slowest pair's median times, and the slowest and fastest streams. */
#include <arpa/inet.h>
#include <err.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "verbs_end.h"

#define PING_PONG_SECONDS 0.15
#define WARM_UP_SECONDS 0.25
#define STREAM_SECONDS 1.0

enum {
    RANKS_MAX = 64,
    HALVES = 2,
    SLOT = 256 << 10,
    SLOTS = 16,
    SIZES = 3,
    TRIPS_MAX = 100000,
    PAGE_WORDS = 512,
    WHOLE_EVERY = 17,
    PATIENCE_SECONDS = 20,
};

static const struct {
    const char *name;
    uint32_t bytes;
    unsigned flags;
} sizes[SIZES] = {{"8_inline", 8, IBV_SEND_INLINE}, {"1024", 1024, 0}, {"8192", 8192, 0}};

static struct board {
    _Atomic uint32_t arrivals;
    _Atomic uint64_t wrong;
    struct entry {
        struct end_card out[HALVES], in[HALVES];
        double one_way[SIZES], rates[HALVES];
    } ranks[RANKS_MAX];
} * board;

static uint32_t rank, rank_count;

static void barrier(void) {
    static uint32_t passed;
    passed++;
    board->arrivals++;
    while (board->arrivals < passed * rank_count)
        usleep(100);
}

static uint64_t word_of(uint64_t message, uint32_t index) {
    return (message + 1) * 0x9e3779b97f4a7c15 + index;
}

static void fill(const struct end *end, uint32_t offset, uint32_t bytes, uint32_t step,
                 uint64_t message) {
    uint64_t *words = (uint64_t *)(end->memory + offset);
    for (uint32_t i = step - 1; i < bytes / sizeof *words; i += step)
        words[i] = word_of(message, i);
}

static void check(const struct end *end, uint32_t offset, uint32_t bytes, uint32_t step,
                  uint64_t message) {
    const uint64_t *words = (const uint64_t *)(end->memory + offset);
    uint64_t wrong = 0;
    for (uint32_t i = step - 1; i < bytes / sizeof *words; i += step)
        wrong += words[i] != word_of(message, i);
    if (wrong)
        board->wrong += wrong;
}

static void must(int error, const char *what) {
    if (error)
        errx(1, "rank %u: %s: %s", rank, what, strerror(error));
}

/* Whether something has arrived, with which immediate. Send completions are passed over. */
static bool take(const struct end *end, uint32_t *immediate) {
    struct ibv_wc completion;
    while (ibv_poll_cq(end->cq, 1, &completion) == 1) {
        if (completion.status != IBV_WC_SUCCESS)
            errx(1, "rank %u: %s", rank, ibv_wc_status_str(completion.status));
        if (completion.opcode & IBV_WC_RECV) {
            *immediate = ntohl(completion.imm_data);
            return true;
        }
    }
    return false;
}

static void put(const struct end *end, uint32_t offset, uint32_t bytes, unsigned flags) {
    must(end_post(end, IBV_WR_RDMA_WRITE_WITH_IMM, offset, bytes, flags | IBV_SEND_SIGNALED),
         "ibv_post_send");
}

static void restock(const struct end *end) {
    must(end_receive(end, 0, 0), "ibv_post_recv");
}

/* Ping-pong. Each direction has two slots, so that data is made and checked outside the time. */

enum { PING, PONG, OVER = 4 * SLOT };

static uint32_t slot_of(uint32_t message) {
    return message % 4 * SLOT;
}

static uint32_t await(const struct end *end) {
    uint32_t immediate;
    for (uint32_t tries = 1; !take(end, &immediate); tries++)
        if (tries % 1024 == 0)
            sched_yield();
    return immediate;
}

static int by_value(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static double ping(const struct end *end, uint32_t bytes, unsigned flags) {
    static double trips[TRIPS_MAX];
    double deadline = end_seconds() + PING_PONG_SECONDS;
    uint32_t count = 0;
    do {
        uint32_t message = 2 * count + PING;
        fill(end, slot_of(message), bytes, 1, message);
        double start = end_seconds();
        put(end, slot_of(message), bytes, flags);
        await(end);
        trips[count] = end_seconds() - start;
        check(end, slot_of(message + 1), bytes, 1, message + 1);
        restock(end);
    } while (++count < TRIPS_MAX && end_seconds() < deadline);
    put(end, OVER, 0, 0);
    qsort(trips, count, sizeof trips[0], by_value);
    return trips[count / 2] / 2;
}

static void pong(const struct end *end, uint32_t bytes, unsigned flags) {
    for (uint32_t message = PONG;; message += 2) {
        restock(end);
        fill(end, slot_of(message), bytes, 1, message);
        if (await(end) == OVER)
            return;
        put(end, slot_of(message), bytes, flags);
        check(end, slot_of(message - 1), bytes, 1, message - 1);
    }
}

/* Streams. The receiver hands each slot back with an empty write. */

struct stream {
    struct end out, in;
    uint64_t sent, returned, received, timed;
    double first, last;
};

/* One thread cannot touch every byte at these rates. So most messages change a word in each page,
 * and some change all. */
static uint32_t step_of(uint64_t message) {
    return message % WHOLE_EVERY ? PAGE_WORDS : 1;
}

static bool pump(struct stream *stream, double timed_from) {
    uint32_t offset;
    bool moved = false;
    for (; take(&stream->out, &offset); stream->returned++)
        restock(&stream->out);
    if (stream->sent - stream->returned < SLOTS) {
        offset = stream->sent % SLOTS * SLOT;
        fill(&stream->out, offset, SLOT, step_of(stream->sent), stream->sent);
        put(&stream->out, offset, SLOT, 0);
        stream->sent++;
        moved = true;
    }
    if (!take(&stream->in, &offset))
        return moved;
    stream->last = end_seconds();
    if (stream->last < timed_from || stream->first == 0)
        stream->first = stream->last;
    else
        stream->timed++;
    check(&stream->in, offset, SLOT, step_of(stream->received), stream->received);
    stream->received++;
    restock(&stream->in);
    put(&stream->in, offset, 0, 0);
    return true;
}

static void run_streams(struct stream streams[HALVES]) {
    double timed_from = end_seconds() + WARM_UP_SECONDS;
    while (end_seconds() < timed_from + STREAM_SECONDS) {
        bool moved = false;
        for (uint32_t half = 0; half < HALVES; half++)
            moved |= pump(&streams[half], timed_from);
        if (!moved)
            usleep(20);
    }
    for (uint32_t half = 0; half < HALVES; half++) {
        const struct stream *stream = &streams[half];
        if (stream->timed)
            board->ranks[rank].rates[half] =
                (double)stream->timed * SLOT / (stream->last - stream->first);
    }
}

static void open_end(struct end *end, const char *device, struct end_card *card) {
    end_open(end, device, aligned_alloc(SLOT, SLOTS * SLOT), SLOTS * SLOT);
    for (uint32_t i = 0; i < 2 * SLOTS; i++)
        restock(end);
    *card = end_card(end);
}

/* In a ring the previous rank is on port 1. */
static void connect_streams(struct stream streams[HALVES]) {
    static const char *const names[][HALVES] = {{"rocep1s0f0", "roceP2p1s0f0"},
                                                {"rocep1s0f1", "roceP2p1s0f1"}};
    struct ibv_port_attr port;
    struct ibv_context *second = end_open_device(names[1][0]);
    bool is_ring = ibv_query_port(second, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE;
    ibv_close_device(second);
    for (uint32_t half = 0; half < HALVES; half++) {
        open_end(&streams[half].out, names[0][half], &board->ranks[rank].out[half]);
        open_end(&streams[half].in, names[is_ring][half], &board->ranks[rank].in[half]);
    }
    barrier();
    const struct entry *next = &board->ranks[(rank + 1) % rank_count];
    const struct entry *previous = &board->ranks[(rank + rank_count - 1) % rank_count];
    for (uint32_t half = 0; half < HALVES; half++) {
        must(end_connect(&streams[half].out, next->in[half]), "cannot connect");
        must(end_connect(&streams[half].in, previous->out[half]), "cannot connect");
    }
}

static void print_report(void) {
    double least = board->ranks[0].rates[0];
    double most = least;
    printf("{\"ranks\": %u, \"one_way_us\": {", rank_count);
    for (uint32_t size = 0; size < SIZES; size++) {
        double slowest = 0;
        for (uint32_t other = 0; other < rank_count; other++)
            slowest = MAX(slowest, board->ranks[other].one_way[size]);
        printf("%s\"%s\": %.2f", size ? ", " : "", sizes[size].name, slowest * 1e6);
    }
    for (uint32_t i = 0; i < rank_count * HALVES; i++) {
        least = MIN(least, board->ranks[i / HALVES].rates[i % HALVES]);
        most = MAX(most, board->ranks[i / HALVES].rates[i % HALVES]);
    }
    printf("}, \"half_gbit_per_second\": {\"least\": %.4g, \"most\": %.4g}, \"wrong\": %ju}\n",
           least * 8e-9, most * 8e-9, (uintmax_t)board->wrong);
}

static uint32_t setting(const char *name) {
    const char *text = getenv(name);
    return text ? (uint32_t)strtoul(text, NULL, 10) : 0;
}

int main(void) {
    static struct stream streams[HALVES];
    rank = setting("RANK");
    rank_count = setting("WORLD_SIZE");
    if (rank_count < 2 || rank_count > RANKS_MAX || rank >= rank_count)
        errx(2, "run this under `braid lab --rdma`, with 2 to %d ranks", RANKS_MAX);
    alarm(PATIENCE_SECONDS);
    board = end_share("connectx_speed", sizeof *board);
    connect_streams(streams);
    for (uint32_t size = 0; size < SIZES; size++) {
        barrier();
        if (rank % 2)
            pong(&streams[0].in, sizes[size].bytes, sizes[size].flags);
        else if (rank + 1 < rank_count)
            board->ranks[rank].one_way[size] =
                ping(&streams[0].out, sizes[size].bytes, sizes[size].flags);
    }
    barrier();
    run_streams(streams);
    barrier();
    if (rank == 0)
        print_report();
    return board->wrong ? 1 : 0;
}
