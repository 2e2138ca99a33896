/* What precedes each message on a TCP path. Private to this folder. */
#pragma once

#include <sys/uio.h>

#include "transport/admit.h"
#include "transport/tcp/tcp.h"

enum { TCP_CTRL_MSG_TAG = 1 << TRANSPORT_TAG_BITS, TCP_PAD_TAG };

struct tcp_frame {
    uint32_t tag, length;
};

static inline bool tcp_frame_is_well_formed(struct tcp_frame frame) {
    if (frame.tag == TCP_PAD_TAG)
        return frame.length == TCP_PAD_BYTES;
    return frame.tag == TCP_CTRL_MSG_TAG ? transport_ctrl_msg_fits(frame.length)
                                         : transport_put_fits(frame.tag, frame.length);
}

/* Describes what lies beyond the first `skip` bytes, and takes those that it has passed over from
 * `skip`. Returns how many pieces that made: 0 or 1. */
static inline size_t tcp_add_piece(struct iovec *piece, const void *bytes, size_t length,
                                   size_t *skip) {
    size_t skipped = MIN(*skip, length);
    *skip -= skipped;
    *piece = (struct iovec){(uint8_t *)bytes + skipped, length - skipped};
    return piece->iov_len > 0;
}
