/* The id, and what a call reads: a stranger's handshake, and sealed messages after a good one. */
#include <unistd.h>

#include "bootstrap/id.h"
#include "fuzz.h"

bool fuzz_id(struct reader *input) {
    struct bootstrap_id id = {0};
    struct bootstrap_id_fields fields;
    char host[BOOTSTRAP_COMM_ID_ENV_MAX];
    get_bytes(input, id.bytes, MIN(input->left, sizeof id.bytes));
    if (bootstrap_id_decode(&id, &fields) != OK)
        return false;
    FUZZ_CHECK(fields.address_count <= BOOTSTRAP_ADDRESSES_MAX);
    return !fields.comm_id_env[0] ||
           bootstrap_comm_id_env_parse(fields.comm_id_env, host, &fields.port) == OK;
}

void fuzz_id_seed(uint32_t number, struct writer *seed) {
    static const char *const places[] = {"", "localhost:1", "[::1]:65535", "127.0.0.1:80"};
    struct bootstrap_id_fields fields = {
        .port = 1, .address_count = 2, .addresses = {fabric_loopback, {.bytes[15] = 1}}};
    struct bootstrap_id id;
    if (number >= COUNT_OF(places))
        return;
    base_format(fields.comm_id_env, sizeof fields.comm_id_env, "%s", places[number]);
    bootstrap_id_encode(&fields, &id);
    put_bytes(seed, &id, sizeof id);
}

static uint32_t messages;

static void on_message(struct bootstrap_conn *call, struct reader *message) {
    FUZZ_CHECK(call->state == BOOTSTRAP_PROVEN && message->left <= BOOTSTRAP_MESSAGE_MAX);
    messages++;
}

/* By role. */
static void connect_calls(struct bootstrap_conn calls[2]) {
    static const struct bootstrap_handler handler = {.message = on_message};
    static const uint8_t key[BOOTSTRAP_KEY_BYTES] = "a key that the fuzzer lacks";
    int fds[2];
    FUZZ_CHECK(bootstrap_cipher_init() == OK);
    FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    for (enum bootstrap_role role = BOOTSTRAP_CALLER; role <= BOOTSTRAP_LISTENER; role++) {
        calls[role] = (struct bootstrap_conn){
            .handler = &handler, .fd = fds[role], .received_fd = -1, .fd_to_send = -1};
        bootstrap_cipher_start(&calls[role].cipher, role, key);
    }
    messages = 0;
}

static void close_calls(struct bootstrap_conn calls[2]) {
    for (int role = 0; role < 2; role++) {
        close(calls[role].fd);
        queue_free(&calls[role].in);
        queue_free(&calls[role].out);
    }
}

static void send_raw(const struct bootstrap_conn *from, const struct reader *piece) {
    FUZZ_CHECK(write(from->fd, piece->bytes, piece->left) == (ssize_t)piece->left);
}

bool fuzz_handshake(struct reader *input) {
    struct bootstrap_conn calls[2];
    char text[BASE_TEXT_MAX];
    int role = get_u8(input) & 1;
    struct bootstrap_conn *call = &calls[role];
    connect_calls(calls);
    bootstrap_conn_begin(call);
    for (struct reader piece; fuzz_get_piece(input, &piece) && call->state != BOOTSTRAP_OVER;) {
        send_raw(&calls[!role], &piece);
        bootstrap_conn_serve(call);
        FUZZ_CHECK(call->state != BOOTSTRAP_PROVEN && !messages);
    }
    (void)bootstrap_foreign_describe(call, text);
    close_calls(calls);
    return call->state == BOOTSTRAP_PROVING;
}

void fuzz_handshake_seed(uint32_t number, struct writer *seed) {
    struct bootstrap_cipher cipher;
    if (number > BOOTSTRAP_LISTENER || bootstrap_cipher_init() != OK)
        return;
    bootstrap_cipher_start(&cipher, !number, (uint8_t[BOOTSTRAP_KEY_BYTES]){0});
    put_u8(seed, (uint8_t)number);
    FUZZ_PIECE (seed)
        put_bytes(seed, cipher.hellos[!number], BOOTSTRAP_HELLO_BYTES);
    FUZZ_PIECE (seed)
        put_bytes(seed, cipher.key, BOOTSTRAP_PROOF_BYTES - 1);
}

/* A piece that begins with an odd byte is sealed, and any other goes as it is. */
bool fuzz_sealed(struct reader *input) {
    struct bootstrap_conn calls[2];
    struct bootstrap_conn *listener = &calls[BOOTSTRAP_LISTENER];
    uint32_t sealed = 0;
    connect_calls(calls);
    bootstrap_conn_begin(listener);
    bootstrap_conn_begin(&calls[BOOTSTRAP_CALLER]);
    for (int step = 1; step < 4; step++)
        bootstrap_conn_serve(&calls[step % 2]);
    FUZZ_CHECK(listener->state == BOOTSTRAP_PROVEN);
    for (struct reader piece; fuzz_get_piece(input, &piece) && listener->state != BOOTSTRAP_OVER;) {
        if (get_u8(&piece) & 1) {
            struct writer message = {.bytes = (uint8_t *)piece.bytes, .used = piece.left};
            bootstrap_conn_send(&calls[BOOTSTRAP_CALLER], &message, -1);
            sealed++;
        } else {
            send_raw(&calls[BOOTSTRAP_CALLER], &piece);
        }
        bootstrap_conn_serve(listener);
        FUZZ_CHECK(messages <= sealed);
    }
    close_calls(calls);
    return messages > 0;
}

void fuzz_sealed_seed(uint32_t number, struct writer *seed) {
    for (uint32_t i = 0; number == 0 && i < 3; i++) {
        FUZZ_PIECE (seed) {
            put_u8(seed, i < 2);
            put_blob(seed, "as long as a seal is", 20);
        }
    }
}
