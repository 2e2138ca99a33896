/* The layout of a ring of slots. Both C and CUDA compile this.
 *
 * A ring carries one stream from one writer to one reader. Slot number `sequence` has the place
 * sequence % slots and the lap sequence / slots, and two words say whose turn it is:
 *
 *   freed[place] == lap        the writer may fill it; it then stores ready[place] = lap + 1
 *   ready[place] == lap + 1    the reader may read it; it then stores freed[place] = lap + 1
 *
 * Stores release and loads acquire, and each word has one writer. As every slot has its own words,
 * several workers may fill or empty a ring at once. Each has a line to itself, since a GPU's
 * accesses to one line of host memory wait for each other. Between hosts, each end has a copy of
 * the ring, and the link plays reader to the one and writer to the other; no NIC ever writes these
 * words. A slot that the link forwards has a third word, on the line that the link writes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define BOTH_SIDES __host__ __device__ static inline
#else
#define BOTH_SIDES static inline
#endif

/* A pair of ranks has one stream each way on each channel. Small rings keep communicators cheap. */
enum link_channel {
    LINK_COLLECTIVE_SMALL = 0,
    LINK_COLLECTIVE_BULK = 1,
    LINK_MESSAGE_SMALL = 2, /* send and receive */
    LINK_MESSAGE_BULK = 3,
    LINK_CHANNELS = 4, /* that executors use */
    LINK_TRANSIT = 4,  /* what a process relays for others */
    LINK_STREAMS = 5,
};

enum {
    LINK_SMALL_SLOTS_LOG2 = 4,
    LINK_SMALL_PAYLOAD = 16 << 10,
    LINK_BULK_SLOTS_LOG2 = 5,
    LINK_BULK_PAYLOAD = 128 << 10,
    LINK_TRANSIT_PAYLOAD = LINK_BULK_PAYLOAD + 384, /* a whole slot, and its envelope */
    LINK_SLOTS_MAX = 1 << LINK_BULK_SLOTS_LOG2,
    LINK_LINE = 128, /* a GPU's cache line */
    LINK_PAYLOAD_ALIGNMENT = 128,
    LINK_RING_HEAD = 2 * LINK_SLOTS_MAX * LINK_LINE, /* the freed words, then the ready ones */
};

/* Identifies a call. Ranks whose calls match have equal signatures. */
struct link_signature {
    uint64_t words[2];
};

enum link_encoding {
    LINK_PLAIN,
    /* These payloads begin with their plain length, as a u32. */
    LINK_PACKED,
    LINK_QUANTISED,
    /* These never leave the process. The link makes them plain, as link/forward.c says. */
    LINK_TO_COPY,
    LINK_TO_ADD,
};

/* Lies right before a slot's payload, and travels with it. */
struct link_header {
    struct link_signature signature;
    uint32_t sequence;
    uint32_t length;
    uint16_t encoding; /* an enum link_encoding */
    /* The link fills in the first of each as it sends the slot. Until then, the second names the
     * slot to copy or to add. */
    union {
        uint16_t generation, source_rank;
    };
    union {
        uint32_t credit; /* slots that the sender has consumed of the opposite stream */
        uint32_t source_sequence;
    };
};

BOTH_SIDES uint32_t link_slots_log2(uint32_t channel) {
    return channel & 1 ? LINK_BULK_SLOTS_LOG2 : LINK_SMALL_SLOTS_LOG2;
}

BOTH_SIDES uint32_t link_slots(uint32_t channel) {
    return 1U << link_slots_log2(channel);
}

BOTH_SIDES uint32_t link_payload_max(uint32_t channel) {
    return channel & 1               ? LINK_BULK_PAYLOAD
           : channel == LINK_TRANSIT ? LINK_TRANSIT_PAYLOAD
                                     : LINK_SMALL_PAYLOAD;
}

BOTH_SIDES uint32_t link_place(uint32_t channel, uint64_t sequence) {
    return (uint32_t)sequence & (link_slots(channel) - 1);
}

BOTH_SIDES uint32_t link_lap(uint32_t channel, uint64_t sequence) {
    return (uint32_t)(sequence >> link_slots_log2(channel));
}

BOTH_SIDES uint32_t link_ring_bytes(uint32_t channel) {
    return LINK_RING_HEAD +
           link_slots(channel) * (LINK_PAYLOAD_ALIGNMENT + link_payload_max(channel));
}

/* Offsets from the start of the ring. */

BOTH_SIDES uint32_t link_freed_at(uint32_t place) {
    return place * LINK_LINE;
}

/* The link stores lap + 1 here once it is done with the slot that this one was to copy or add. */
BOTH_SIDES uint32_t link_forwarded_at(uint32_t place) {
    return link_freed_at(place) + (uint32_t)sizeof(uint32_t);
}

BOTH_SIDES uint32_t link_ready_at(uint32_t place) {
    return link_freed_at(LINK_SLOTS_MAX) + place * LINK_LINE;
}

BOTH_SIDES uint32_t link_payload_at(uint32_t channel, uint32_t place) {
    return LINK_RING_HEAD + LINK_PAYLOAD_ALIGNMENT +
           place * (LINK_PAYLOAD_ALIGNMENT + link_payload_max(channel));
}

BOTH_SIDES uint32_t link_header_at(uint32_t channel, uint32_t place) {
    return link_payload_at(channel, place) - (uint32_t)sizeof(struct link_header);
}

/* A place will do for `sequence`. */
BOTH_SIDES struct link_header *link_header_in(uint8_t *ring, uint32_t channel, uint64_t sequence) {
    return (struct link_header *)(ring + link_header_at(channel, link_place(channel, sequence)));
}
