/* Rates. A burst needs time on four meters: the sender's PCIe link and half, and the receiver's.
 *
 * A meter is a calendar of short buckets, each with the time that is booked in it. A burst takes
 * the earliest free time since it was ready, even if that is past. So a thread that runs late
 * catches up, no meter stands idle while a burst waits for it, and none exceeds its rate. */
#include "nic.h"

enum {
    WIRE_HEADERS = 82, /* a packet: Ethernet with its preamble and gap, IPv4, UDP, BTH and ICRC */
    PCIE_HEADERS = 64, /* a burst */
    BURST_MIN = 4 << 10,
    BURST_MAX = 64 << 10,
    BUCKETS_A_BURST = 4,
    BOOKED_BITS = 28, /* of a bucket. The others say which lap of the calendar it is on */
};

/* What the rate carries in a millisecond, within limits, and in whole packets of any MTU. */
static uint32_t burst_at(uint64_t rate) {
    uint64_t bytes = rate / 8 / 1000 / BURST_MIN * BURST_MIN;
    return (uint32_t)MIN(MAX(bytes, BURST_MIN), BURST_MAX);
}

static int64_t time_for(uint64_t bytes, uint64_t rate) {
    return (int64_t)howmany(bytes * 8 * CX_SECOND, rate);
}

/* Books up to `wanted`. Returns how much, and sets `booked` to the bucket's new total. */
static int64_t take_from(struct cx_meter *meter, int64_t number, int64_t width, int64_t wanted,
                         int64_t *booked) {
    _Atomic uint64_t *bucket = &meter->buckets[number % CX_BUCKETS];
    uint64_t lap = (uint64_t)number / CX_BUCKETS;
    for (uint64_t seen = *bucket; seen >> BOOKED_BITS <= lap;) {
        int64_t before = seen >> BOOKED_BITS == lap ? (int64_t)(seen % (1 << BOOKED_BITS)) : 0;
        int64_t taken = MIN(wanted, width - before);
        *booked = before + taken;
        if (!taken ||
            atomic_compare_exchange_weak(bucket, &seen, lap << BOOKED_BITS | (uint64_t)*booked))
            return taken;
    }
    return 0;
}

/* Returns when the last of that time ends. The calendar of a fast meter reaches back only
 * milliseconds. An older burst is booked at its edge, and is delayed by what it waits there. */
static int64_t book_time(struct cx_meter *meter, int64_t duration, int64_t ready, int64_t now) {
    int64_t width = time_for(burst_at(meter->rate) / BUCKETS_A_BURST, meter->rate);
    int64_t start = MAX(ready, now - width * CX_BUCKETS / 2) - cx_lab->started_at;
    for (int64_t number = start / width;; number++) {
        int64_t booked = 0;
        int64_t wanted = MIN(duration, (number + 1) * width - start);
        duration -= take_from(meter, number, width, wanted, &booked);
        if (duration == 0)
            return ready + number * width + booked - start;
    }
}

struct cx_burst cx_book(const struct cx_queue_pair *from, const struct cx_queue_pair *to,
                        uint32_t left, int64_t ready, int64_t previous, int64_t now) {
    enum { LINKS = 2, METERS = 4 };
    struct cx_meter *meters[METERS] = {&cx_lab->nodes[from->node].out[from->half % CX_LINKS],
                                       &cx_lab->nodes[to->node].in[to->half % CX_LINKS],
                                       &cx_half_of(from)->out, &cx_half_of(to)->in};
    /* What a half sends to itself stays off the wire. */
    uint32_t count = cx_half_of(from) == cx_half_of(to) ? LINKS : METERS;
    uint64_t slowest = UINT64_MAX;
    for (uint32_t i = 0; i < count; i++)
        slowest = MIN(slowest, meters[i]->rate);

    struct cx_burst burst = {MIN(left, burst_at(slowest)), 0};
    uint32_t wire_headers = cx_packets(burst.bytes, from->route.mtu) * WIRE_HEADERS;
    /* The NIC works a burst ahead, so waiting at one meter does not starve the others. */
    int64_t fetched = MAX(ready, previous - time_for(burst_at(slowest), slowest));
    for (uint32_t i = 0; i < count; i++) {
        int64_t duration =
            time_for(burst.bytes + (i < LINKS ? PCIE_HEADERS : wire_headers), meters[i]->rate);
        int64_t end = book_time(meters[i], duration, fetched, now);
        burst.lands_at = MAX(burst.lands_at, MAX(end, MAX(ready, previous) + duration));
    }
    return burst;
}
