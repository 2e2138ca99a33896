/* Turning the sessions: the progress thread's loop, and the other threads that do its work. */
#include "link/progress.h"

#include <sched.h>

#include "link/alarms.h"
#include "link/connect/report.h"
#include "link/connect/telemetry.h"
#include "link/group.h"
#include "link/nap.h"
#include "link/sleep.h"
#include "link/state.h"

#define TICK MILLISECOND
/* Nothing can wake a thread from a replayed graph. So it spins for this long after any sign of a
 * kernel, and then naps so briefly that the next one is soon seen. */
#define SPIN_AFTER_KERNEL (200 * MILLISECOND)
#define SPIN_AFTER_TRAFFIC (100 * MICROSECOND)
#define NAP (440 * MICROSECOND) /* the kernel's timer slack adds 50 */
/* After this, naps have the length of link/nap.h, and most end with a look at one word of each
 * group. */
#define QUIET (500 * MILLISECOND)
#define TICK_WHEN_QUIET (10 * MILLISECOND)
/* No graph can replay yet, and a thread that is joining turns the sessions itself. */
#define NAP_WHILE_JOINING (5 * MILLISECOND)
#define NAP_WITHOUT_GROUPS (20 * MILLISECOND)

static struct {
    /* Under the lock. */
    int64_t ticked_at;
    bool in_flight; /* what the groups' watches said at the last tick */

    atomic_bool napping, woken;
    _Atomic int64_t driven_at; /* when an application thread last turned the sessions */
} progress;

/* With the lock. */
static bool turn(int64_t now, int64_t tick_every) {
    bool tick = now - progress.ticked_at >= tick_every;
    if (tick)
        link_sleep_watch();
    bool moved = link_mesh_turn(link_locked_mesh(), now, tick);
    if (tick) {
        progress.ticked_at = now;
        link_telemetry_update(now);
        progress.in_flight = link_groups_tick(now);
        link_report_traffic();
    }
    return moved;
}

void link_progress_try(void) {
    if (!link_try_lock())
        return;
    link_mesh_turn(link_locked_mesh(), base_now(), false);
    link_unlock();
}

bool link_drive(void) {
    int64_t now = base_now();
    atomic_store_explicit(&progress.driven_at, now, memory_order_relaxed);
    bool moved = false;
    base_critical_begin(); /* a socket that this thread is copying for is its own meanwhile */
    if (link_try_lock()) {
        moved = turn(now, TICK);
        link_unlock();
    }
    /* Send before receiving, since the peer is waiting too. */
    moved |= transport_progress_sends(now);
    moved |= transport_progress_receives(now);
    base_critical_end();
    return moved;
}

/* A nap sets `napping` and then reads `woken`. Both sides are sequentially consistent, so at least
 * one sees the other. */
void link_wake(void) {
    progress.woken = true;
    if (progress.napping && atomic_exchange(&progress.napping, false))
        link_notify(LINK_PROGRESS_THREAD);
}

bool link_await(bool (*done)(void *context), void *context, int64_t deadline) {
    int64_t began = base_now();
    for (int64_t nap = 10 * MICROSECOND;; nap += nap / 2) {
        int64_t now = base_now();
        nap = MIN(nap, link_backoff(now - began, MILLISECOND));
        base_critical_begin();
        bool moved = transport_progress_receives(now);
        link_lock();
        moved |= turn(now, TICK);
        bool finished = done(context);
        link_unlock();
        moved |= transport_progress_sends(now);
        base_critical_end();
        if (finished || now > deadline)
            return finished;
        if (moved)
            nap = 10 * MICROSECOND;
        else
            base_sleep(nap);
    }
}

static bool has_call_begun(void) {
    link_lock();
    bool begun = link_sleep_has_call_begun();
    link_unlock();
    return begun;
}

/* Learns only from naps that have the quiet length. */
static int64_t choose_nap(struct link_nap *quiet, bool is_quiet, bool needed, bool joining) {
    int64_t now = base_now();
    if (!needed || !is_quiet)
        link_nap_interrupt(quiet);
    else if (link_nap_is_due(quiet, now))
        link_nap_adjust(quiet, now, base_thread_cpu_time());
    if (!needed)
        return joining ? NAP_WHILE_JOINING : NAP_WITHOUT_GROUPS;
    return is_quiet ? quiet->length : MIN(NAP, quiet->length);
}

/* One nap, or in a quiet process as many as last until its next tick. Returns whether something has
 * ended them early. */
static bool nap(struct link_nap *quiet, struct link_alarms *alarms, bool is_quiet, int64_t now) {
    link_lock();
    const struct link_mesh *mesh = link_locked_mesh();
    bool relays = mesh->now - link_reliances_latest(&mesh->reliances, &mesh->map) < SECOND;
    bool needed = relays;
    bool joining = link_groups();
    for (const struct link_group *group = link_groups(); group && !needed; group = group->next)
        needed = group->joined;
    LIST_EACH (contact, mesh->contacts)
        joining |= !contact->probed && contact->session.paths;
    bool is_woken = !link_alarms_set(alarms, link_eventfd(LINK_PROGRESS_THREAD), mesh, is_quiet);
    link_unlock();

    int64_t length = choose_nap(quiet, is_quiet, needed, joining);
    /* No kernel here announces a slot that is to be relayed. */
    bool naps_once = !is_quiet || (relays && alarms->miss_slots);
    progress.napping = true;
    while (!is_woken) {
        is_woken = progress.woken || link_alarms_await(alarms, length) || has_call_begun();
        if (naps_once || base_now() - now >= TICK_WHEN_QUIET)
            break;
    }
    progress.napping = false;
    if (alarms->fds[0].revents)
        link_eventfd_clear(LINK_PROGRESS_THREAD);
    return is_woken;
}

void *link_progress_run(void *unused) {
    struct base_spinner spinner = {0};
    int64_t moved_at = 0;
    int64_t worked_at = 0;
    int64_t kernel_at = INT64_MIN / 2;
    int64_t tick_every = TICK;
    struct link_nap quiet = {.length = LINK_NAP_FIRST};
    struct link_alarms alarms = {0};
    bool in_flight = false;
    base_prefer_fast_cores();
    base_nonblocking_begin();
    while (!link_is_stopping()) {
        int64_t now = base_now();
        if (now - atomic_load_explicit(&progress.driven_at, memory_order_relaxed) < TICK) {
            base_sleep(TICK);
            continue;
        }
        if (link_lock_is_wanted()) {
            sched_yield();
            continue;
        }
        bool moved = transport_progress_receives(now);
        bool has_turned = link_try_lock();
        if (has_turned) {
            moved |= turn(now, tick_every);
            tick_every = TICK;
            in_flight = progress.in_flight;
            worked_at = link_locked_mesh()->worked_at;
            /* A slot that is relayed here means that a kernel on another rank is waiting. */
            kernel_at = MAX(kernel_at, link_locked_mesh()->relayed_slot_at);
            link_unlock();
        }
        moved |= transport_progress_sends(now);

        if (in_flight || (progress.woken && atomic_exchange(&progress.woken, false)))
            kernel_at = now;
        if (moved)
            moved_at = now;
        /* Relayed heartbeats move too, and nothing follows them. */
        bool is_quiet = now - MAX(kernel_at, worked_at) >= QUIET;
        bool expects_more = is_quiet ? moved : now - moved_at < SPIN_AFTER_TRAFFIC;
        if (now - kernel_at < SPIN_AFTER_KERNEL || expects_more) {
            if (!moved)
                base_spin(&spinner, now, now - moved_at);
        } else if (has_turned) {
            bool is_woken = nap(&quiet, &alarms, is_quiet, now);
            tick_every = is_woken || !is_quiet ? 0 : TICK_WHEN_QUIET;
        } else { /* What ended the last nap has not been seen to yet. */
            link_lock();
            link_unlock();
        }
    }
    return unused;
}
