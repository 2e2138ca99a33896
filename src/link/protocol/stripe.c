/* Which path a slot takes. A large one waits until some path has room, so each path draws slots at
 * the rate at which it sends them. Among those with room it takes the one that will have delivered
 * it soonest, going by the backlog and the measured rate. Streams on one NIC pair differ only in
 * their load, so there it takes the one with the least.
 *
 * A path over TCP has room until its socket is full. A NIC would take any amount and send it at
 * full speed, so a path over RDMA has room until its window is full. */
#include "link/protocol/private.h"

#include <math.h>

/* A rate is measured over about this many of the latest bytes. */
#define MEMORY_BYTES (4.0 * 1024 * 1024)
/* No path counts as slower than this share of its fastest sibling, so that it goes on being
 * measured, and can recover. */
#define LEAST_SHARE (1.0 / 24)

/* A path that has room gets the slot unless it is expected to take this many times as long as one
 * that has none. Acknowledgements queue behind data going the other way, so estimates are rough. */
#define DOUBT 3

/* What may be on its way to one PCIe link over RDMA, from all senders together. It keeps the link
 * busy for 50 us, and is a small part of a switch's buffer. */
#define WINDOW_BYTES (6 * (uint64_t)LINK_BULK_PAYLOAD)
/* However many they are, a path may send one slot while another is being acknowledged. */
#define WINDOW_LEAST (2 * (uint64_t)LINK_BULK_PAYLOAD)

/* A delivery counts as taking at most this many times what the rate so far would give. So one
 * stall, for a lost packet or a thread off its core, says little, and a lasting change still shows.
 */
#define SURPRISE_MAX 4

/* The others' backlogs may always be short, so a path that seems slow might never be used again.
 * It is tried once the others have taken this many slots. One stall can make it seem slow, so the
 * wait doubles only with each retry that confirms that, and never exceeds this many times what the
 * others can send while it sends one. */
#define PASSED_OVER 8
#define DOUBLINGS_MAX 4

/* Where the receiver or the latency binds, all paths take as long, so one that is given less seems
 * slower, and is given less still. So a path that kept up counts as this much faster. */
#define KEPT_UP_GAIN 1.125

static double bytes_per_nanosecond(uint32_t megabits) {
    return megabits / 8000.0;
}

static uint64_t backlog_of(const struct link_flow *flow) {
    return flow->put_bytes - flow->delivered_bytes;
}

/* 0 until it has been measured. */
static double rate_of(const struct link_flow *flow) {
    return flow->timed_for > 0 ? flow->timed_bytes / flow->timed_for : 0;
}

static double measured_rate(const struct link_path *path) {
    return rate_of(&path->flow);
}

/* `now` is 0 where deliveries are told too late to be timed. */
static void flow_put(struct link_flow *flow, uint32_t length, int64_t now) {
    if (!backlog_of(flow))
        flow->busy_from = flow->timed_from = now;
    flow->put_bytes += length;
}

/* The clock is read once in a turn. So what was put in this turn seems to have taken no time, and
 * is not timed. Deliveries that are told in one turn share the time since the last. */
static void flow_deliver(struct link_flow *flow, uint64_t bytes, int64_t now) {
    flow->delivered_bytes += bytes;
    if (flow->timed_from && now > flow->busy_from) {
        double kept = 1 - MIN((double)bytes / MEMORY_BYTES, 0.5);
        double passed = now > flow->timed_from ? (double)(now - flow->timed_from) : flow->uncounted;
        double taken = passed;
        if (rate_of(flow) > 0 && flow->timed_bytes >= (double)bytes)
            taken = MIN(taken, SURPRISE_MAX * (double)bytes / rate_of(flow));
        flow->uncounted = passed - taken;
        flow->timed_bytes = flow->timed_bytes * kept + (double)bytes;
        flow->timed_for = flow->timed_for * kept + taken;
    }
    flow->timed_from = backlog_of(flow) ? now : 0;
}

/* The rate stands until the next delivery, which then outweighs it. */
static void flow_doubt(struct link_flow *flow) {
    if (flow->timed_bytes < LINK_LARGE_PUT)
        return;
    flow->timed_for /= flow->timed_bytes;
    flow->timed_bytes = 1;
}

static int64_t clock_of(const struct link_path *path) {
    return path->session->compares_paths || path->transport->confirms ? path->session->now : 0;
}

void link_stripe_add_path(struct link_path *path) {
    struct link_bus *buses = path->session->buses;
    for (uint32_t i = 0; i < LINK_BUSES_MAX && path->traits.bus && !path->bus; i++)
        if (!buses[i].id || buses[i].id == path->traits.bus)
            path->bus = &buses[i];
    if (!path->bus)
        return;
    path->bus->id = path->traits.bus;
    path->bus->senders += path->transport->confirms;
}

void link_stripe_remove_path(struct link_path *path) {
    if (!path->bus)
        return;
    path->bus->senders -= path->transport->confirms;
    flow_deliver(&path->bus->flow, backlog_of(&path->flow), 0);
}

uint8_t link_stripe_senders(const struct link_path *path) {
    return path->bus ? (uint8_t)MIN(path->bus->senders, UINT8_MAX) : 0;
}

void link_stripe_forget_rate(struct link_path *path) {
    path->flow.timed_bytes = path->flow.timed_for = 0;
}

static double fastest_rate(const struct link_session *session) {
    double fastest = 0;
    LIST_EACH (path, session->paths)
        fastest = path->chosen ? MAX(fastest, measured_rate(path)) : fastest;
    return fastest;
}

static bool has_kept_up(const struct link_path *path) {
    uint64_t delivered = 0;
    LIST_EACH (other, path->session->paths) {
        bool is_told_now = other->race.told_at == path->session->now;
        if (other != path)
            delivered += is_told_now ? other->race.delivered_earlier : other->flow.delivered_bytes;
    }
    return delivered < path->race.siblings_put;
}

static void raise_rate(struct link_path *path) {
    double rate = measured_rate(path);
    if (path->chosen && rate > 0)
        path->flow.timed_for /= MIN(KEPT_UP_GAIN, fastest_rate(path->session) / rate);
}

void link_stripe_count_put(struct link_path *path, uint32_t length) {
    path->carried = true;
    path->puts++;
    path->slot_put_at = path->session->now;
    if (length < LINK_LARGE_PUT)
        return;
    path->race.siblings_put = 0;
    LIST_EACH (other, path->session->paths)
        path->race.siblings_put += other == path ? 0 : other->flow.put_bytes;
    flow_put(&path->flow, length, clock_of(path));
    if (path->bus)
        flow_put(&path->bus->flow, length, clock_of(path));
}

void link_stripe_count_delivery(struct link_path *path, uint64_t delivered_bytes) {
    uint64_t bytes = delivered_bytes - path->flow.delivered_bytes;
    if (!bytes)
        return;
    if (path->race.told_at != path->session->now)
        path->race.delivered_earlier = path->flow.delivered_bytes;
    path->race.told_at = path->session->now;
    flow_deliver(&path->flow, bytes, clock_of(path));
    if (!backlog_of(&path->flow) && has_kept_up(path))
        raise_rate(path);
    if (2 * measured_rate(path) >= fastest_rate(path->session))
        path->retries = 0;
    if (path->bus)
        flow_deliver(&path->bus->flow, bytes, clock_of(path));
}

static bool is_within_window(const struct link_path *path) {
    uint64_t window = MAX(WINDOW_BYTES / MAX(path->peer_senders, 1), WINDOW_LEAST);
    return !path->transport->confirms || backlog_of(&path->flow) < window;
}

static bool has_room(const struct link_path *path) {
    return !path->transport->congested && is_within_window(path);
}

/* When the PCIe link under a path will have passed all that is queued for it, to any peer, and
 * `length` more. Only a NIC's confirmations are prompt enough to time the link by. */
static double bus_time(const struct link_path *path, uint32_t length) {
    if (!path->bus)
        return 0;
    double rate = path->transport->confirms ? rate_of(&path->bus->flow) : 0;
    if (rate == 0)
        rate = bytes_per_nanosecond(path->traits.bus_speed);
    return rate > 0 ? (double)(backlog_of(&path->bus->flow) + length) / rate : 0;
}

static double delivery_time(const struct link_path *path, uint32_t length, double fastest) {
    double rate = measured_rate(path);
    if (rate == 0)
        rate = fastest > 0 ? fastest : bytes_per_nanosecond(MAX(path->traits.speed, 1));
    double own = (double)(backlog_of(&path->flow) + length) / MAX(rate, fastest * LEAST_SHARE);
    double shared = bus_time(path, length);
    /* The lesser of the two only breaks ties. */
    return MAX(own, shared) + MIN(own, shared) / 16;
}

static struct link_path *first_chosen(const struct link_session *session) {
    struct link_path *path = session->paths;
    while (!path->chosen)
        path = path->next;
    return path;
}

/* The self-test must cross the paths that rest too, since they may be used later. */
static struct link_path *in_turn(const struct link_session *session, uint32_t turn) {
    uint32_t count = 0;
    LIST_EACH (path, session->paths)
        count += link_path_is_fit(path);
    turn %= MAX(count, 1);
    LIST_EACH (path, session->paths) {
        if (link_path_is_fit(path) && turn-- == 0)
            return path;
    }
    return NULL;
}

static bool may_carry(const struct link_session *session, uint32_t channel) {
    /* Relaying through a relay would break the order of levels that keeps it from deadlock. */
    if (channel == LINK_TRANSIT)
        return session->tier < LINK_RELAY;
    return session->tier < LINK_MANAGEMENT ||
           (session->tier == LINK_MANAGEMENT && !session->spares_management);
}

static bool is_passed_over(const struct link_path *path, double fastest) {
    double rate = measured_rate(path);
    double slots = PASSED_OVER * (rate > 0 ? MIN(fastest / rate, 1 << path->retries) : 1);
    return !backlog_of(&path->flow) && (double)(path->session->turns - path->turn) >= slots;
}

/* Where there are streams for bulk, the others are kept clear for small slots. */
static bool takes_large_slots(const struct link_path *path) {
    const struct link_session *session = path->session;
    return path->chosen && path->traits.for_bulk == (session->chosen > session->nic_pairs);
}

static struct link_path *choose_passed_over(const struct link_session *session, double fastest) {
    LIST_EACH (path, session->paths) {
        if (!takes_large_slots(path) || !has_room(path) || !is_passed_over(path, fastest))
            continue;
        path->retries = MIN(path->retries + 1, DOUBLINGS_MAX);
        flow_doubt(&path->flow);
        if (path->bus && !backlog_of(&path->bus->flow))
            flow_doubt(&path->bus->flow);
        return path;
    }
    return NULL;
}

static struct link_path *choose_soonest(const struct link_session *session, uint32_t length,
                                        double fastest) {
    struct link_path *best = NULL;
    double best_time = 0;
    double soonest = INFINITY;
    LIST_EACH (path, session->paths) {
        if (!takes_large_slots(path))
            continue;
        double time = delivery_time(path, length, fastest);
        soonest = MIN(soonest, time);
        if (has_room(path) && (!best || time < best_time)) {
            best = path;
            best_time = time;
        }
    }
    return best_time <= DOUBT * soonest ? best : NULL;
}

static int64_t load_of(const struct link_path *path) {
    return atomic_load_explicit(path->transport->load, memory_order_relaxed);
}

static bool is_slow(const struct link_path *path, double fastest) {
    return path->session->nic_pairs > 1 && measured_rate(path) > 0 &&
           measured_rate(path) < fastest / 4;
}

/* Of streams with as little load, large slots take each in turn, which spreads the receiver's work
 * too. Others keep to the first, whose caches are warm. */
static struct link_path *choose_least_loaded(struct link_session *session, bool large,
                                             double fastest) {
    struct link_path *best = NULL;
    int64_t least = 0;
    uint64_t first = 0;
    LIST_EACH (path, session->paths) {
        if (!path->chosen || !path->transport->load || is_slow(path, fastest))
            continue;
        int64_t load = load_of(path);
        uint64_t order = large ? path->turn : path->traits.for_bulk;
        if (!best || load < least || (load == least && order < first)) {
            best = path;
            least = load;
            first = order;
        }
    }
    return best;
}

static uint32_t grade_of(const struct link_path *path, double fastest) {
    return path->chosen ? 2 * (uint32_t)is_slow(path, fastest) + path->traits.for_bulk : UINT32_MAX;
}

static bool is_before(const struct link_path *a, const struct link_path *b) {
    return a->traits.bus != b->traits.bus ? a->traits.bus < b->traits.bus : a->id < b->id;
}

/* Small slots are not acknowledged one by one, so they simply take the best paths in turn. Streams
 * begin at alternate halves, both in a rank's list of peers and in each peer's own. So what a call
 * sends to several peers, or gets from them, is not all on one PCIe link. */
static struct link_path *choose_next(const struct link_session *session, struct link_pair *pair,
                                     uint32_t channel, double fastest) {
    uint32_t best = UINT32_MAX;
    uint32_t count = 0;
    LIST_EACH (path, session->paths) {
        uint32_t grade = grade_of(path, fastest);
        count = grade < best ? 1 : count + (grade == best && path->chosen);
        best = MIN(best, grade);
    }
    const struct link_name *name = &pair->name;
    uint32_t turn = pair->out[channel].turns++ + name->own + name->peer + (name->peer < name->own);
    LIST_EACH (path, session->paths) {
        if (!count || grade_of(path, fastest) != best)
            continue;
        uint32_t place = 0;
        LIST_EACH (other, session->paths)
            place += is_before(other, path) && grade_of(other, fastest) == best;
        if (place == turn % count)
            return path;
    }
    return NULL;
}

struct link_path *link_stripe_choose(struct link_session *session, struct link_pair *pair,
                                     uint32_t channel, uint32_t length) {
    if (!may_carry(session, channel))
        return NULL;
    if (session->chosen == 1 || pair->spread) {
        struct link_path *path =
            pair->spread ? in_turn(session, pair->spread) : first_chosen(session);
        return length < LINK_LARGE_PUT || is_within_window(path) ? path : NULL;
    }
    double fastest = fastest_rate(session);
    struct link_path *path = NULL;
    if (length >= LINK_LARGE_PUT && session->nic_pairs > 1) {
        path = choose_passed_over(session, fastest);
        path = path ? path : choose_soonest(session, length, fastest);
    } else {
        if (length >= LINK_SMALL_PAYLOAD)
            path = choose_least_loaded(session, length >= LINK_LARGE_PUT, fastest);
        path = path ? path : choose_next(session, pair, channel, fastest);
    }
    if (path)
        path->turn = ++session->turns;
    return path;
}

static bool share_a_limit(const struct link_path *a, const struct link_path *b) {
    return a->traits.bus ? a->traits.bus == b->traits.bus : a == b;
}

/* Paths that rest count, so that a schedule does not depend on when its communicator was made. */
uint32_t link_session_speed(const struct link_session *session) {
    double total = 0;
    LIST_EACH (path, session->paths) {
        if (!link_path_is_fit(path) || path->traits.for_bulk)
            continue;
        double together = 0;
        LIST_EACH (other, session->paths) {
            if (link_path_is_fit(other) && !other->traits.for_bulk && share_a_limit(path, other))
                together += other->traits.speed;
        }
        double limit = path->traits.bus_speed ? path->traits.bus_speed : together;
        total += together > limit ? path->traits.speed * limit / together : path->traits.speed;
    }
    return (uint32_t)MIN(total, UINT32_MAX);
}
