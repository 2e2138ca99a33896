/* What the transports decode: TCP's frames, and a queue pair's endpoint and completions. */
#include <arpa/inet.h>
#include <unistd.h>

#include "fuzz.h"
#include "transport/verbs/path.h"

#include "transport/tcp/record.h"

enum { DEPTH = 8, CTRL_MSG_TAG = 1 << TRANSPORT_TAG_BITS };

static uint32_t arrivals;

/* The place ends where the memory does, so a byte too many shows. Odd tags are dropped. */
static uint8_t *locate(void *owner, uint32_t tag, uint32_t length) {
    static uint8_t memory[TRANSPORT_PUT_MAX];
    FUZZ_CHECK(!owner && length <= sizeof memory);
    return tag % 2 ? NULL : memory + sizeof memory - length;
}

static void on_put(void *owner, uint32_t tag, uint32_t length) {
    FUZZ_CHECK(!owner && tag < CTRL_MSG_TAG && length >= 1 && length <= TRANSPORT_PUT_MAX);
    arrivals++;
}

static void on_ctrl_msg(void *owner, const uint8_t *ctrl_msg, uint32_t length) {
    static uint8_t copy[TRANSPORT_CTRL_MSG_MAX];
    FUZZ_CHECK(!owner && length >= 1 && length <= sizeof copy);
    memcpy(copy, ctrl_msg, length);
    arrivals++;
}

static const struct transport_sink sink = {locate, on_put, on_ctrl_msg, NULL};

/* Each piece is one write. */
bool fuzz_tcp(struct reader *input) {
    int fds[2];
    FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    struct transport_path *path = tcp_plain_open(fds[0]);
    arrivals = 0;
    for (struct reader piece; fuzz_get_piece(input, &piece) && !transport_is_broken(path);) {
        FUZZ_CHECK(write(fds[1], piece.bytes, piece.left) == (ssize_t)piece.left);
        while (path->ops->poll(path, &sink, true)) {
        }
    }
    bool good = arrivals && !transport_is_broken(path);
    close(fds[1]);
    path->ops->poll(path, &sink, true);
    FUZZ_CHECK(transport_is_broken(path));
    path->ops->close(path);
    return good;
}

void fuzz_tcp_seed(uint32_t number, struct writer *seed) {
    static const uint32_t tags[] = {CTRL_MSG_TAG, 2, 3};
    if (number >= COUNT_OF(tags))
        return;
    for (int i = 0; i < 2; i++) {
        FUZZ_PIECE (seed) {
            put_u32(seed, tags[number]);
            put_u32(seed, 12);
            put_u32(seed, 0);
        }
        FUZZ_PIECE (seed)
            put_u64(seed, 0);
    }
}

/* A sealed path. Each piece is a frame, which the peer seals unless the next byte is odd, and then
 * raw bytes. So the fuzzer gets past the cipher too. */
bool fuzz_records(struct reader *input) {
    static const struct transport_tcp_keys keys;
    static uint8_t zeros[TCP_PAD_BYTES * 2];
    static struct tcp_record record = {.key = keys.in, .source = zeros};
    int fds[2];
    FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    struct transport_path *path = transport_tcp_open_sealed(fds[0], &keys);
    arrivals = 0;
    record.number = 0;
    for (struct reader piece; fuzz_get_piece(input, &piece) && !transport_is_broken(path);) {
        get_bytes(&piece, &record.frame, sizeof record.frame);
        if (get_u8(&piece) % 2 == 0 && record.frame.length <= sizeof zeros) {
            FUZZ_CHECK(tcp_record_make_room(&record));
            tcp_record_start_sealing(&record);
            while (!tcp_cipher_task_finish(&record.task)) {
            }
            FUZZ_CHECK(write(fds[1], record.head, sizeof record.head) > 0);
            FUZZ_CHECK(write(fds[1], record.body, tcp_record_body_bytes(&record)) > 0);
            record.number++;
        }
        FUZZ_CHECK(write(fds[1], piece.bytes, piece.left) == (ssize_t)piece.left);
        while (path->ops->poll(path, &sink, true)) {
        }
    }
    bool good = arrivals && !transport_is_broken(path);
    close(fds[1]);
    while (!transport_is_broken(path))
        path->ops->poll(path, &sink, true);
    FUZZ_CHECK(arrivals <= record.number);
    path->ops->close(path);
    return good;
}

void fuzz_records_seed(uint32_t number, struct writer *seed) {
    static const uint32_t tags[] = {CTRL_MSG_TAG, 2, 3};
    for (int i = 0; i < 2 && number < COUNT_OF(tags); i++) {
        FUZZ_PIECE (seed) {
            put_u32(seed, tags[number]);
            put_u32(seed, 12);
            put_u8(seed, 0);
        }
    }
}

/* The device is a mock that agrees to everything, and completes a receive for each record of the
 * input. A peer chooses the opcode, the immediate and the length; a NIC holds a control message to
 * its buffer.
 */
static struct reader *records;

static int modify_queue_pair(struct ibv_qp *queue_pair, struct ibv_qp_attr *state, int mask) {
    FUZZ_CHECK(queue_pair);
    if (mask & IBV_QP_PATH_MTU)
        FUZZ_CHECK(state->path_mtu >= IBV_MTU_256 && state->path_mtu <= IBV_MTU_4096 &&
                   state->dest_qp_num < 1U << 24 && state->rq_psn < 1U << 24);
    return 0;
}

static int complete(struct ibv_cq *queue, int most, struct ibv_wc *completion) {
    uint8_t kind = get_u8(records);
    *completion = (struct ibv_wc){.wr_id = 1ULL << 63 | kind / 4 % DEPTH,
                                  .opcode = kind & 1 ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                                  .wc_flags = kind & 2 ? 0 : IBV_WC_WITH_IMM,
                                  .imm_data = get_u32(records)};
    completion->byte_len = get_u32(records) % (kind & 1 ? UINT32_MAX : TRANSPORT_CTRL_MSG_MAX + 1);
    return queue && most && !records->failed;
}

static int post_receive(struct ibv_qp *pair, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    return !pair || !first || !bad;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    return !pair || !first || !bad;
}

bool fuzz_verbs(struct reader *input) {
    static uint8_t ctrl_msgs[2 * DEPTH * VERBS_CTRL_MSG_STRIDE];
    static uint8_t stage[VERBS_STAGE_BYTES];
    struct ibv_context context = {
        .ops = {.poll_cq = complete, .post_recv = post_receive, .post_send = post_send}};
    struct verbs_path path = {.base.ops = &verbs_ops,
                              .domain = &(struct verbs_domain){0},
                              .own = {.depth = DEPTH, .mtu = IBV_MTU_4096},
                              .infiniband = get_u8(input) & 1,
                              .completions = &(struct ibv_cq){.context = &context},
                              .queue_pair = &(struct ibv_qp){.context = &context},
                              .ctrl_msgs = ctrl_msgs,
                              .stage.in = stage,
                              .confirmed_by = (uint64_t[DEPTH]){0},
                              .ctrl_msgs_registration = &(struct ibv_mr){0}};
    verbs.modify_qp = modify_queue_pair;
    transport_verbs_connect(&path.base, input);
    FUZZ_CHECK(transport_is_broken(&path.base) || path.peer.domain < TRANSPORT_DOMAINS_MAX);
    records = input;
    arrivals = 0;
    while (!transport_is_broken(&path.base) && verbs_ops.poll(&path.base, &sink, true)) {
        verbs_ops.ctrl_msg(&path.base, (const uint8_t *)"?", 1);
        verbs_ops.flush(&path.base);
    }
    return arrivals && !transport_is_broken(&path.base);
}

void fuzz_verbs_seed(uint32_t number, struct writer *seed) {
    if (number > 1)
        return;
    put_u8(seed, (uint8_t)number);
    put_bytes(seed, (uint32_t[]){17, 1, 0, DEPTH, IBV_MTU_1024}, 5 * sizeof(uint32_t));
    put_u16(seed, 1);
    put_u8(seed, false);
    put_bytes(seed, &(union ibv_gid){0}, sizeof(union ibv_gid));
    put_u64(seed, 0);
    put_u32(seed, 0);
    for (uint8_t kind = 0; kind < (uint8_t)(4 * DEPTH); kind += 4) {
        put_u8(seed, (uint8_t)(kind + number));
        /* Every other put has landed in the stage. */
        put_u32(seed, number && kind % 8 ? htonl(1 << TRANSPORT_TAG_BITS) : 0);
        put_u32(seed, 40);
    }
}
