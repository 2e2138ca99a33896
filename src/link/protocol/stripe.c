/* Which path a slot takes. A large one waits until some path has room, so each path draws slots at
 * the rate at which it sends them. Among those with room it takes the one that will have delivered
 * it soonest, going by the backlog and the measured rate. Streams along one route differ only in
 * their threads, so there it takes the thread with the least to do. */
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

static double bytes_per_nanosecond(uint32_t megabits) {
    return megabits / 8000.0;
}

static uint64_t backlog_of(const struct link_path *path) {
    return path->put_bytes - path->delivered_bytes;
}

static double measured_rate(const struct link_path *path) {
    return path->timed_for > 0 ? path->timed_bytes / path->timed_for : 0;
}

void link_stripe_count_put(struct link_path *path, uint32_t length) {
    path->carried = true;
    path->slot_put_at = path->session->now;
    if (length < LINK_LARGE_PUT)
        return;
    if (!backlog_of(path) && path->session->compares_paths)
        path->timed_from = path->session->now;
    path->put_bytes += length;
}

void link_stripe_count_delivery(struct link_path *path, uint64_t delivered_bytes) {
    double bytes = (double)(delivered_bytes - path->delivered_bytes);
    path->delivered_bytes = delivered_bytes;
    if (bytes == 0)
        return;
    if (path->timed_from) {
        double kept = 1 - MIN(bytes / MEMORY_BYTES, 0.5);
        path->timed_bytes = path->timed_bytes * kept + bytes;
        path->timed_for = path->timed_for * kept + (double)(path->session->now - path->timed_from);
    }
    path->timed_from = backlog_of(path) && path->session->compares_paths ? path->session->now : 0;
}

/* When the PCIe link under a path will have passed all that is queued for it, and `length` more. */
static double bus_time(const struct link_path *path, uint32_t length) {
    uint64_t backlog = length;
    if (!path->traits.bus || !path->traits.bus_speed)
        return 0;
    LIST_EACH (other, path->session->paths) {
        if (other->chosen && other->traits.bus == path->traits.bus)
            backlog += backlog_of(other);
    }
    return (double)backlog / bytes_per_nanosecond(path->traits.bus_speed);
}

static double delivery_time(const struct link_path *path, uint32_t length, double fastest) {
    double rate = measured_rate(path);
    if (rate == 0)
        rate = fastest > 0 ? fastest : bytes_per_nanosecond(MAX(path->traits.speed, 1));
    double own = (double)(backlog_of(path) + length) / MAX(rate, fastest * LEAST_SHARE);
    double shared = bus_time(path, length);
    /* The lesser of the two only breaks ties. */
    return MAX(own, shared) + MIN(own, shared) / 16;
}

static struct link_path *in_turn(const struct link_session *session, uint32_t turn) {
    LIST_EACH (path, session->paths) {
        if (path->chosen && turn-- == 0)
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

static struct link_path *choose_soonest(const struct link_session *session, uint32_t length,
                                        double fastest) {
    bool pumped = session->chosen > session->routes;
    struct link_path *best = NULL;
    double best_time = 0;
    double soonest = INFINITY;
    LIST_EACH (path, session->paths) {
        if (!path->chosen || path->traits.for_bulk != pumped)
            continue;
        double time = delivery_time(path, length, fastest);
        soonest = MIN(soonest, time);
        if (!path->wire->sated && (!best || time < best_time)) {
            best = path;
            best_time = time;
        }
    }
    return best_time <= DOUBT * soonest ? best : NULL;
}

static int64_t load_of(const struct link_path *path) {
    return atomic_load_explicit(&path->wire->thread->unsent, memory_order_relaxed);
}

static bool is_slow(const struct link_path *path, double fastest) {
    return path->session->routes > 1 && measured_rate(path) > 0 &&
           measured_rate(path) < fastest / 4;
}

/* Of threads with as little to do, large slots take each in turn, which spreads the receiver's work
 * too. Others keep to the first, so that few threads stay awake and their caches stay warm. */
static struct link_path *choose_thread(struct link_session *session, bool large, double fastest) {
    struct link_path *best = NULL;
    int64_t least = 0;
    uint64_t first = 0;
    LIST_EACH (path, session->paths) {
        if (!path->chosen || !path->wire->thread || is_slow(path, fastest))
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

/* Small slots are not acknowledged one by one, so they simply take turns. */
static struct link_path *choose_next(const struct link_session *session, double fastest) {
    struct link_path *best = NULL;
    uint64_t least = UINT64_MAX;
    LIST_EACH (path, session->paths) {
        uint64_t grade = 2 * (uint64_t)is_slow(path, fastest) + path->traits.for_bulk;
        if (path->chosen && (grade << 60 | path->turn) < least) {
            best = path;
            least = grade << 60 | path->turn;
        }
    }
    return best;
}

struct link_path *link_stripe_choose(struct link_session *session, struct link_pair *pair,
                                     uint32_t channel, uint32_t length) {
    if (!may_carry(session, channel))
        return NULL;
    if (session->chosen == 1 || pair->spread)
        return in_turn(session, pair->spread % session->chosen);
    double fastest = 0;
    LIST_EACH (path, session->paths)
        fastest = path->chosen ? MAX(fastest, measured_rate(path)) : fastest;
    if (length >= LINK_LARGE_PUT && session->routes > 1)
        return choose_soonest(session, length, fastest);
    struct link_path *path = length >= LINK_SMALL_PAYLOAD
                                 ? choose_thread(session, length >= LINK_LARGE_PUT, fastest)
                                 : NULL;
    path = path ? path : choose_next(session, fastest);
    if (path)
        path->turn = ++session->turns;
    return path;
}

static bool share_a_limit(const struct link_path *a, const struct link_path *b) {
    return a->traits.bus ? a->traits.bus == b->traits.bus : a == b;
}

uint32_t link_session_speed(const struct link_session *session) {
    double total = 0;
    LIST_EACH (path, session->paths) {
        if (!path->chosen || path->traits.for_bulk)
            continue;
        double together = 0;
        LIST_EACH (other, session->paths) {
            if (other->chosen && !other->traits.for_bulk && share_a_limit(path, other))
                together += other->traits.speed;
        }
        double limit = path->traits.bus_speed ? path->traits.bus_speed : together;
        total += together > limit ? path->traits.speed * limit / together : path->traits.speed;
    }
    return (uint32_t)MIN(total, UINT32_MAX);
}
