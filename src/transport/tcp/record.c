#include "transport/tcp/record.h"

#include <sodium.h>
#include <sys/mman.h>

enum part { HEAD, BODY };
enum { LARGE_STEP = 136 << 10 }; /* holds any slot, so that a record is mapped only once */

struct nonce {
    uint8_t bytes[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
};

_Static_assert(TCP_MAC_BYTES == crypto_aead_chacha20poly1305_ietf_ABYTES, "a MAC");
_Static_assert(TRANSPORT_KEY_BYTES == crypto_aead_chacha20poly1305_ietf_KEYBYTES, "a key");
_Static_assert(offsetof(struct tcp_record, task) == 0, "a task is its record");

static struct nonce nonce_of(const struct tcp_record *record, enum part part) {
    struct nonce nonce;
    struct writer writer = writer_on(nonce.bytes, sizeof nonce.bytes);
    put_u32(&writer, part);
    put_u64(&writer, record->number);
    return nonce;
}

static void seal_part(const struct tcp_record *record, enum part part, const void *plain,
                      size_t length, uint8_t *sealed) {
    struct nonce nonce = nonce_of(record, part);
    crypto_aead_chacha20poly1305_ietf_encrypt_detached(sealed, sealed + length, NULL, plain, length,
                                                       NULL, 0, NULL, nonce.bytes, record->key);
}

static bool open_part(const struct tcp_record *record, enum part part, const uint8_t *sealed,
                      size_t length, void *plain) {
    struct nonce nonce = nonce_of(record, part);
    return crypto_aead_chacha20poly1305_ietf_decrypt_detached(plain, NULL, sealed, length,
                                                              sealed + length, NULL, 0, nonce.bytes,
                                                              record->key) == 0;
}

bool tcp_record_make_room(struct tcp_record *record) {
    size_t needed = tcp_record_body_bytes(record);
    if (needed > MAX(sizeof record->small, record->large_bytes)) {
        size_t size = ROUND_UP(needed, (size_t)LARGE_STEP);
        void *large = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (large == MAP_FAILED)
            return false;
        tcp_record_free(record);
        record->large = large;
        record->large_bytes = size;
    }
    record->body = needed <= sizeof record->small ? record->small : record->large;
    return true;
}

void tcp_record_free(struct tcp_record *record) {
    if (record->large)
        munmap(record->large, record->large_bytes);
}

static void seal(struct tcp_cipher_task *task) {
    struct tcp_record *record = (struct tcp_record *)task;
    seal_part(record, HEAD, &record->frame, sizeof record->frame, record->head);
    seal_part(record, BODY, record->source, record->frame.length, record->body);
}

void tcp_record_start_sealing(struct tcp_record *record) {
    record->task.run = seal;
    tcp_cipher_task_start(&record->task, record->frame.length);
}

bool tcp_record_open_head(struct tcp_record *record, const uint8_t head[TCP_HEAD_BYTES]) {
    return open_part(record, HEAD, head, sizeof record->frame, &record->frame);
}

static void open_body(struct tcp_cipher_task *task) {
    struct tcp_record *record = (struct tcp_record *)task;
    record->is_authentic =
        open_part(record, BODY, record->body, record->frame.length, record->body);
}

void tcp_record_start_opening(struct tcp_record *record) {
    record->task.run = open_body;
    tcp_cipher_task_start(&record->task, record->frame.length);
}
