/* The limits of wire.h, which every wire holds both its owner and its peer to. Private to this
 * folder. */
#pragma once

#include "wire/wire.h"

static inline bool wire_put_fits(uint32_t tag, uint32_t length) {
    return tag < 1U << WIRE_TAG_BITS && length >= 1 && length <= WIRE_PUT_MAX;
}

static inline bool wire_note_fits(uint32_t length) {
    return length >= 1 && length <= WIRE_NOTE_MAX;
}

/* These two say whether a path may send the message. One that is out of limits breaks it. */

static inline bool wire_admit_put(struct wire_path *path, const struct wire_put *put) {
    if (!wire_put_fits(put->tag, put->length))
        wire_break(path, "a put of %u bytes with tag %#x is out of limits", put->length, put->tag);
    return !wire_is_broken(path);
}

static inline bool wire_admit_note(struct wire_path *path, uint32_t length) {
    if (!wire_note_fits(length))
        wire_break(path, "a note of %u bytes is out of limits", length);
    return !wire_is_broken(path);
}
