/* One message of a sealed path, as it crosses the wire: its frame and then its body, each encrypted
 * and followed by its own MAC. So not even a length is believed before it is authenticated.
 *
 * The cipher is ChaCha20-Poly1305 (RFC 8439). Each direction has a key, and a nonce is the record's
 * number in that direction and the part. A record that is repeated, moved or left out thus fails
 * like one that is altered. No I/O. Private to this folder. */
#pragma once

#include "transport/tcp/cipher_pool.h"
#include "transport/tcp/frame.h"

enum { TCP_MAC_BYTES = 16, TCP_HEAD_BYTES = sizeof(struct tcp_frame) + TCP_MAC_BYTES };

struct tcp_record {
    struct tcp_cipher_task task;
    const uint8_t *key;
    uint64_t number;
    struct tcp_frame frame;
    const uint8_t *source; /* of the body, on the way out */
    bool is_authentic;     /* on the way in, once the task is finished */
    uint8_t head[TCP_HEAD_BYTES];
    uint8_t *body; /* and its MAC; one of the next two */
    uint8_t small[TRANSPORT_CTRL_MSG_MAX + TCP_MAC_BYTES];
    uint8_t *large; /* mapped on first use, so that a path which stands by has none */
    size_t large_bytes;
};

static inline size_t tcp_record_body_bytes(const struct tcp_record *record) {
    return (size_t)record->frame.length + TCP_MAC_BYTES;
}

/* Gives it a `body` that fits its frame. False if memory has run out. */
bool tcp_record_make_room(struct tcp_record *record);
void tcp_record_free(struct tcp_record *record);
/* Starts the task that fills `head` and `body`. */
void tcp_record_start_sealing(struct tcp_record *record);
/* Gives it its frame, unless the head is forged. */
bool tcp_record_open_head(struct tcp_record *record, const uint8_t head[TCP_HEAD_BYTES]);
/* Starts the task that opens `body` in place. */
void tcp_record_start_opening(struct tcp_record *record);
