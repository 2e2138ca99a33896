/* The control thread's loop: what each peer needs next. */
#include "link/connect/control.h"

#include <sys/epoll.h>
#include <unistd.h>

#include "link/connect/answer.h"
#include "link/connect/check.h"
#include "link/connect/conn.h"
#include "link/connect/devices.h"
#include "link/connect/dial.h"
#include "link/connect/introduce.h"
#include "link/connect/loss.h"
#include "link/connect/mtu.h"
#include "link/connect/network.h"
#include "link/connect/probe.h"
#include "link/connect/report.h"
#include "link/connect/retry.h"
#include "link/connect/tunnel.h"
#include "link/peer.h"
#include "link/relay_pool.h"
#include "link/state.h"

#define WHILE_CONNECTING MILLISECOND
#define WHILE_DEGRADED (10 * MILLISECOND)
#define WHILE_RETRYING (250 * MILLISECOND)
#define WHILE_UNNEEDED SECOND
/* By then every conn of a new cable has had its turn. */
#define REPORT_AFTER (5 * SECOND)

/* A step that comes later than it was due by this much shows that the thread was not running. */
#define ABSENCE (50 * MILLISECOND)
/* What an attempt gets, once a peer that was stopped runs again. */
#define AFTER_WAKING (2 * SECOND)

/* Listens, dials and carries the handshakes. Once the thread runs, it is that thread's alone. */
static struct bootstrap_loop loop;

result link_control_listen(struct link_peer_info *self) {
    loop.handler = &link_answer_handler;
    memcpy(loop.key, self->key, sizeof loop.key);
    TRY(bootstrap_loop_listen(&loop, &self->fabric, &self->port));
    return bootstrap_loop_listen_local(&loop, self->node);
}

void link_control_close(void) {
    bootstrap_loop_close(&loop);
}

void link_control_doubts(struct link_contact *contact) {
    link_peer_hand_to_control((struct link_peer *)contact);
}

void link_control_message(struct link_contact *contact, uint8_t kind, struct reader *message) {
    if (kind == LINK_SAY_DEVICES)
        link_devices_receive((struct link_peer *)contact, message);
    else if (kind == LINK_SAY_TUNNEL)
        link_tunnel_receive((struct link_peer *)contact, message);
    else if (kind == LINK_SAY_NETWORK)
        link_network_receive((struct link_peer *)contact, message);
    else if (kind == LINK_SAY_INTRODUCTION)
        link_introduction_receive((struct link_peer *)contact, message);
    else
        message->failed = true;
}

void link_control_path_lost(struct link_contact *contact, const struct link_path *path) {
    BASE_ASSERT(link_lock_is_held());
    struct link_peer *peer = (struct link_peer *)contact;
    LIST_EACH (conn, peer->conns) {
        if (conn->path_id != path->id)
            continue;
        conn->path_id = 0;
        conn->worked |= path->heard;
        conn->fell_silent = path->timed_out;
        conn->was_unheard = !path->heard && !contact->liveness.is_late;
        if (conn->worked && !conn->lost_at) {
            conn->lost_at = contact->session.now;
            conn->failures = 0;
            conn->retry_at = 0;
        }
        if (!conn->worked || path->heard)
            base_format(conn->why, sizeof conn->why, "%s", path->transport->fault);
    }
    /* Its cable may be plugged into another port. */
    peer->probe_at = MIN(peer->probe_at, contact->session.now + SECOND);
    link_peer_hand_to_control(peer);
}

/* With the lock. The next init tests the path, as the first would have. */
static void take_up(struct link_conn *conn, const struct link_path *path) {
    base_info("%s to %s works now", path->traits.name, conn->peer->info.host);
    conn->given_up = conn->is_late = false;
    conn->peer->trusted = false;
    conn->peer->report_at = base_now() + REPORT_AFTER;
    link_report_recovery();
}

/* With the lock. Returns whether the conn has settled: it is in use, or never will be. */
static bool review_conn(struct link_conn *conn) {
    const struct link_path *path =
        link_session_find_path(&conn->peer->contact.session, conn->path_id);
    if (conn->was_unheard) {
        char why[BASE_TEXT_MAX];
        memcpy(why, conn->why, sizeof why);
        conn->was_unheard = false;
        link_conn_fail_locked(conn, LINK_PATH_UNHEARD, why);
    }
    if (path && link_path_is_usable(path) && !path->traits.probation) {
        if (conn->given_up || conn->is_late)
            take_up(conn, path);
        conn->worked = true;
        link_addressing_prove(&conn->addressing);
        if (conn->lost_at)
            conn->earlier_loss_at = conn->lost_at;
        conn->lost_at = 0;
    }
    return conn->given_up || (conn->worked && !conn->lost_at);
}

static bool is_awaited(const struct link_peer *peer) {
    return peer->users && !peer->contact.session.ever_heard && !peer->contact.session.lost[0];
}

/* No communicator has it, but it may relay again when it is back, so its session is kept. */
static bool is_long_gone_and_unneeded(const struct link_peer *peer, int64_t now) {
    return !peer->users && peer->contact.liveness.in_doubt &&
           now - peer->contact.session.heard_at > link_timeout();
}

/* With the lock, once every conn has been tried. Processes that share memory keep their rings in
 * it, so no relay can serve them, and none is opened to a contact that is not probed. */
static void finish_probing(struct link_peer *peer, int64_t now) {
    if (peer->sharing_failed && (peer->dialled || is_awaited(peer))) {
        link_session_lose(&peer->contact.session, peer->trouble);
    } else if (peer->dialled && !peer->probed_at) {
        if (peer->arena || !link_peers_share_memory(link_self(), &peer->info))
            link_contact_set_probed(&peer->contact);
        peer->probed_at = now;
        link_notify(LINK_PROGRESS_THREAD);
    }
}

/* With the lock. */
static bool looks_for_cables(const struct link_peer *peer) {
    return peer->probed_at && peer->info.namespace != link_self()->namespace &&
           peer->probe_at != INT64_MAX;
}

/* With the lock. Returns how soon the peer needs another look; 0 for not until something happens.
 */
static int64_t review(struct link_peer *peer, int64_t now) {
    bool settled = true;
    bool tried = true;
    bool retried = false;
    LIST_EACH (conn, peer->conns) {
        settled &= review_conn(conn);
        tried &= conn->worked || conn->given_up;
        retried |= link_conn_is_retried(conn);
    }
    if (!peer->probe && tried)
        finish_probing(peer, now);
    link_report_health(peer, now);
    if ((peer->probe && !peer->probed_at) || !tried)
        return link_backoff(now - peer->wanted_at, WHILE_CONNECTING);
    if (!settled || is_awaited(peer))
        return WHILE_DEGRADED;
    if (retried || peer->probe)
        return WHILE_RETRYING;
    return looks_for_cables(peer) ? MAX(peer->probe_at - now, WHILE_CONNECTING) : 0;
}

static void step_conn(struct link_conn *conn, int64_t now) {
    link_lock();
    bool due = !conn->path_id && !conn->was_unheard && now >= conn->retry_at &&
               (!conn->given_up || link_conn_is_retried(conn)) &&
               (conn->worked || link_contact_is_dialled_from_here(&conn->peer->contact)) &&
               !conn->peer->arena;
    bool is_late = conn->peer->contact.liveness.is_late;
    link_unlock();
    bool accepted = conn->handshake && bootstrap_conn_is_accepted(conn->handshake);
    /* Further calls would only fill the queue that a stopped process has yet to accept. */
    if (accepted && is_late)
        conn->deadline = MAX(conn->deadline, now + AFTER_WAKING);
    if (conn->handshake && now > (accepted ? conn->deadline : conn->connect_deadline)) {
        link_conn_fail(conn, LINK_DIAL_FAILED, "it did not answer in time");
        link_conn_end_attempt(conn);
    } else if (conn->handshake && link_mtu_check_offer(conn, now)) {
        link_conn_end_attempt(conn);
    } else if (!conn->handshake && due) {
        link_conn_dial(conn, &loop, now);
    }
}

/* Ranks of this same process connect through an arena of its own. */
static void join_self(struct link_peer *peer) {
    struct link_arena *arena = link_arena_open(-1, TRANSPORT_SHM_LOOP);
    link_lock();
    struct link_conn *conn = arena ? link_conn_find(peer, 0) : NULL;
    if (conn) {
        conn->arena = arena;
        conn->spec = (struct link_conn_spec){.nic_pair.nics = {LINK_NO_NIC, LINK_NO_NIC}};
        link_conn_adopt(conn, ++peer->contact.last_id, -1, 0);
    } else {
        link_session_lose(&peer->contact.session, "shared memory cannot be made; see `ulimit -n`");
    }
    link_unlock();
}

/* No time counts against a cable while either end is not running. */
static void excuse(struct link_peer *peer, bool is_late, int64_t now) {
    int64_t absence = peer->due_at && now - peer->due_at > ABSENCE ? now - peer->due_at : 0;
    link_probe_excuse(peer, is_late && peer->due_at ? now - peer->stepped_at : absence);
    link_check_excuse(peer, absence);
    LIST_EACH (conn, peer->conns) {
        conn->deadline += absence;
        conn->connect_deadline += absence;
    }
    peer->stepped_at = now;
}

/* With the lock. An introduction, or an init that has ended, named a process that never answered.
 */
static bool give_up_if_never_met(struct link_peer *peer, int64_t now) {
    struct link_session *session = &peer->contact.session;
    if (session->ever_heard || session->paths || !is_long_gone_and_unneeded(peer, now))
        return false;
    link_session_lose(session, "it has never answered");
    link_introductions_ask_again();
    return true;
}

/* Returns false for a peer that is lost, once it has nothing in progress. */
static bool step_peer(struct link_peer *peer, int64_t now) {
    link_lock();
    bool lost = peer->contact.session.lost[0];
    bool first = !lost && peer->wanted_at && !peer->dialled &&
                 link_contact_is_dialled_from_here(&peer->contact);
    bool is_late = peer->contact.liveness.is_late;
    peer->dialled |= first;
    lost |= give_up_if_never_met(peer, now);
    if (!lost)
        link_devices_exchange(peer);
    bool again = looks_for_cables(peer) && !peer->probe && now >= peer->probe_at;
    link_unlock();
    if (lost) {
        link_probe_end(peer);
        link_check_end(peer);
        LIST_EACH (conn, peer->conns)
            link_conn_end_attempt(conn);
        return false;
    }
    excuse(peer, is_late, now);
    if (first && peer->info.node == link_self()->node)
        join_self(peer);
    else if (first || again)
        link_probe_start(peer, &loop);
    link_relay_pool_fill(peer);
    link_network_apply(peer);
    if (peer->probe)
        link_probe_step(peer, now);
    LIST_EACH (conn, peer->conns)
        step_conn(conn, now);
    return true;
}

/* Of two waits, either of which may be 0 for none. */
static int64_t sooner(int64_t a, int64_t b) {
    return a && b ? MIN(a, b) : a + b;
}

/* With the lock. What other threads have asked for since the step began. */
static bool has_work_waiting(const struct link_peer *peer) {
    const struct link_contact *contact = &peer->contact;
    bool undialled =
        peer->wanted_at && !peer->dialled && link_contact_is_dialled_from_here(contact);
    return undialled || peer->wants_relay_rings || peer->network.has_changed ||
           (peer->news && peer->introduced) ||
           (peer->told_version != link_self()->version && !peer->arena);
}

/* A peer that is `in_control` is not freed, so the lock can be let go in the middle of the list. */
static int64_t step_peers(void) {
    int64_t soonest = INT64_MAX;
    link_lock();
    link_introductions_tend(base_now());
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        struct link_peer *peer = (struct link_peer *)contact;
        if (!peer->in_control)
            continue;
        int64_t now = base_now();
        link_unlock();
        bool lives = step_peer(peer, now);
        if (lives)
            link_check_step(peer, &loop, now);
        link_lock();
        int64_t again = lives ? sooner(review(peer, now), link_check_next_step(peer)) : 0;
        LIST_EACH (conn, peer->conns) {
            if (conn->handshake)
                again = sooner(again, WHILE_DEGRADED);
        }
        if (again && is_long_gone_and_unneeded(peer, now))
            again = MAX(again, WHILE_UNNEEDED);
        /* One that has just been lost may still have calls to end. */
        if (lives && (has_work_waiting(peer) || contact->session.lost[0]))
            again = WHILE_CONNECTING;
        peer->in_control = again > 0;
        peer->due_at = again ? now + again : 0;
        if (again)
            soonest = MIN(soonest, now + again);
    }
    link_unlock();
    return soonest;
}

void link_control_forget(struct link_peer *peer) {
    free(peer->news);
    while (peer->conns) {
        struct link_conn *conn = peer->conns;
        peer->conns = conn->next;
        free(conn);
    }
}

/* One descriptor for the loop to wait on, in place of three. */
static int open_waker(int watch) {
    struct epoll_event readable = {.events = EPOLLIN};
    int waker = BASE_OPEN(epoll_create1(EPOLL_CLOEXEC));
    if (waker >= 0 &&
        epoll_ctl(waker, EPOLL_CTL_ADD, link_eventfd(LINK_CONTROL_THREAD), &readable) == 0) {
        /* Without these, heartbeats find what has failed. */
        (void)epoll_ctl(waker, EPOLL_CTL_ADD, watch, &readable);
        (void)epoll_ctl(waker, EPOLL_CTL_ADD, transport_verbs_watch(), &readable);
        return waker;
    }
    if (waker >= 0)
        close(waker);
    return link_eventfd(LINK_CONTROL_THREAD);
}

void *link_control_run(void *unused) {
    int watch = fabric_watch_open();
    int waker = open_waker(watch);
    uint32_t version = 0;
    /* Paths are mended here, so this thread does not wait for the log either. */
    base_nonblocking_begin();
    /* The devices may have changed between their scan and the start of the watch. */
    for (bool changed = true; !link_is_stopping(); changed = fabric_watch_drain(watch)) {
        link_eventfd_clear(LINK_CONTROL_THREAD);
        int64_t due = link_devices_tend(changed, base_now());
        if (version != link_self()->version)
            bootstrap_loop_listen_on_devices(&loop, &link_self()->fabric, link_self()->port);
        version = link_self()->version;
        int64_t dues[] = {transport_verbs_tend(base_now()), link_loss_tend(base_now()),
                          link_tunnels_tend(base_now())};
        for (size_t i = 0; i < COUNT_OF(dues); i++)
            due = MIN(due, dues[i]);
        int64_t peers_due = step_peers();
        if (!link_is_stopping())
            bootstrap_loop_serve(&loop, waker, MIN(due, peers_due));
    }
    return unused;
}
