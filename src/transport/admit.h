/* The limits of transport.h, which every transport holds both its owner and its peer to. Private to
 * this folder. */
#pragma once

#include "transport/transport.h"

static inline bool transport_put_fits(uint32_t tag, uint32_t length) {
    return tag < 1U << TRANSPORT_TAG_BITS && length >= 1 && length <= TRANSPORT_PUT_MAX;
}

static inline bool transport_ctrl_msg_fits(uint32_t length) {
    return length >= 1 && length <= TRANSPORT_CTRL_MSG_MAX;
}

/* These two say whether a path may send the message. One that is out of limits breaks it. */

static inline bool transport_admit_put(struct transport_path *path,
                                       const struct transport_put *put) {
    if (!transport_put_fits(put->tag, put->length))
        transport_break(path, "a put of %u bytes with tag %#x is out of limits", put->length,
                        put->tag);
    return !transport_is_broken(path);
}

static inline bool transport_admit_ctrl_msg(struct transport_path *path, uint32_t length) {
    if (!transport_ctrl_msg_fits(length))
        transport_break(path, "a control message of %u bytes is out of limits", length);
    return !transport_is_broken(path);
}
