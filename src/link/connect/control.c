/* The control thread's loop: what each peer needs next. */
#include "link/connect/control.h"

#include <sys/epoll.h>
#include <unistd.h>

#include "link/connect/answer.h"
#include "link/connect/conn.h"
#include "link/connect/dial.h"
#include "link/connect/loss.h"
#include "link/connect/mtu.h"
#include "link/connect/probe.h"
#include "link/connect/report.h"
#include "link/connect/retry.h"
#include "link/peer.h"
#include "link/relay_pool.h"
#include "link/state.h"

#define WHILE_CONNECTING MILLISECOND
#define WHILE_DEGRADED (10 * MILLISECOND)
#define WHILE_RETRYING (250 * MILLISECOND)

/* A refused connection means that the process has ended, unless a firewall refuses it. So the peer
 * must also have been silent for this long, which lets what it last sent arrive. */
#define SILENCE_AFTER_REFUSAL (300 * MILLISECOND)
#define REFUSAL_MEMORY (2 * SECOND)
/* For a peer that has never been heard: how often to probe for liveness, and how long a refusal
 * must stand. */
#define LIVENESS_PROBE_EVERY (300 * MILLISECOND)
#define REFUSAL_TIMEOUT (700 * MILLISECOND)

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

/* With the lock. */
static void break_conns_without_carrier(struct link_peer *peer) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(peer, infos);
    LIST_EACH (conn, peer->conns) {
        const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
        struct link_path *path = link_session_find_path(&peer->contact.session, conn->path_id);
        if (path && nic && nic->down)
            transport_break(path->transport, "no carrier");
    }
}

static void check_carrier(void) {
    const struct fabric *fabric = &link_self()->fabric;
    bool down[FABRIC_NICS_MAX] = {0};
    for (uint32_t i = 0; i < fabric->count; i++)
        down[i] = !fabric_nic_has_carrier(&fabric->nics[i]);
    link_lock();
    for (uint32_t i = 0; i < fabric->count; i++)
        link_locked_fabric()->nics[i].down = down[i];
    LIST_EACH (contact, link_locked_mesh()->contacts)
        break_conns_without_carrier((struct link_peer *)contact);
    link_unlock();
    link_notify(LINK_PROGRESS_THREAD);
}

void link_control_path_lost(struct link_contact *contact, const struct link_path *path) {
    BASE_ASSERT(link_lock_is_held());
    struct link_peer *peer = (struct link_peer *)contact;
    LIST_EACH (conn, peer->conns) {
        if (conn->path_id != path->id)
            continue;
        conn->path_id = 0;
        conn->worked |= path->heard;
        conn->was_unheard = !path->heard;
        if (conn->worked && !conn->lost_at) {
            conn->lost_at = contact->session.now;
            conn->failures = 0;
            conn->retry_at = 0;
        }
        if (!conn->worked || path->heard)
            base_format(conn->why, sizeof conn->why, "%s", path->transport->fault);
    }
    peer->in_control = true;
    link_notify(LINK_CONTROL_THREAD);
}

/* With the lock. The next init tests the path, as the first would have. */
static void take_up(struct link_conn *conn, const struct link_path *path) {
    base_info("%s to %s works now", path->traits.name, conn->peer->info.host);
    conn->given_up = false;
    conn->peer->trusted = false;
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
        if (conn->given_up)
            take_up(conn, path);
        conn->worked = true;
        if (conn->lost_at)
            conn->earlier_loss_at = conn->lost_at;
        conn->lost_at = 0;
    }
    return conn->given_up || (conn->worked && !conn->lost_at);
}

static bool has_ended(const struct link_peer *peer, int64_t now) {
    const struct link_session *session = &peer->contact.session;
    if (peer->arena)
        return !session->paths;
    return peer->refused_at && now - peer->refused_at < REFUSAL_MEMORY &&
           (!session->paths || session->now - session->heard_at > SILENCE_AFTER_REFUSAL);
}

static bool is_awaited(const struct link_peer *peer) {
    return peer->users && !peer->contact.session.ever_heard && !peer->contact.session.lost[0];
}

/* One that is on the map has been heard by others, who will relay for it or mark it dead. */
static void give_up_if_refused(struct link_peer *peer, int64_t now) {
    char why[BASE_TEXT_MAX];
    if (!is_awaited(peer) || !peer->probes_refused_at ||
        now - peer->probes_refused_at < REFUSAL_TIMEOUT ||
        link_map_find(&link_locked_mesh()->map, peer->info.node))
        return;
    base_format(why, sizeof why, "its process has ended, or a firewall refuses its port %u",
                peer->info.port);
    bool is_local = link_peers_share_memory(link_self(), &peer->info);
    link_session_lose(&peer->contact.session, is_local ? "its process has ended" : why);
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

/* With the lock. Returns how soon the peer needs another look; 0 for not until something happens.
 */
static int64_t review(struct link_peer *peer, int64_t now) {
    struct link_contact *contact = &peer->contact;
    bool settled = true;
    bool tried = true;
    bool retried = false;
    LIST_EACH (conn, peer->conns) {
        settled &= review_conn(conn);
        tried &= conn->worked || conn->given_up;
        retried |= link_conn_is_retried(conn);
    }
    if (has_ended(peer, now))
        link_contact_mark_dead(contact);
    give_up_if_refused(peer, now);
    if (!peer->probe && tried)
        finish_probing(peer, now);
    link_report_health(peer, now);
    if (peer->probe || !tried)
        return link_backoff(now - peer->wanted_at, WHILE_CONNECTING);
    if (!settled || is_awaited(peer))
        return WHILE_DEGRADED;
    return retried ? WHILE_RETRYING : 0;
}

static void step_conn(struct link_conn *conn, int64_t now) {
    link_lock();
    bool due = !conn->path_id && !conn->was_unheard && now >= conn->retry_at &&
               (!conn->given_up || link_conn_is_retried(conn)) &&
               (conn->worked || link_contact_is_dialled_from_here(&conn->peer->contact)) &&
               !conn->peer->arena;
    link_unlock();
    if (conn->handshake && now > conn->deadline) {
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

/* With the lock. In a large job the peers are slower to dial, and there are more to probe. */
static bool is_liveness_probe_due(struct link_peer *peer, int64_t now) {
    bool busy = peer->probe || peer->contact.session.paths || !is_awaited(peer);
    LIST_EACH (conn, peer->conns)
        busy |= !conn->given_up;
    if (!busy && !peer->liveness_probe_at) {
        int64_t peers = 0;
        LIST_EACH (contact, link_locked_mesh()->contacts)
            peers++;
        peer->liveness_probe_at = now + LIVENESS_PROBE_EVERY * (1 + peers / 16);
    }
    if (busy)
        peer->liveness_probe_at = 0;
    return !busy && now >= peer->liveness_probe_at;
}

/* Returns false for a peer that is lost, once it has nothing in progress. */
static bool step_peer(struct link_peer *peer, int64_t now) {
    link_lock();
    bool lost = peer->contact.session.lost[0];
    bool first = !lost && peer->wanted_at && !peer->dialled &&
                 link_contact_is_dialled_from_here(&peer->contact);
    peer->dialled |= first;
    bool probe_liveness = is_liveness_probe_due(peer, now);
    link_unlock();
    if (lost) {
        link_probe_end(peer);
        LIST_EACH (conn, peer->conns)
            link_conn_end_attempt(conn);
        return false;
    }
    if (first && peer->info.node == link_self()->node) {
        join_self(peer);
    } else if (first || probe_liveness) {
        link_probe_start(peer, &loop, !first);
    }
    link_relay_pool_fill(peer);
    if (peer->probe)
        link_probe_step(peer, now);
    LIST_EACH (conn, peer->conns)
        step_conn(conn, now);
    return true;
}

/* A peer that is `in_control` is not freed, so the lock can be let go in the middle of the list. */
static int64_t step_peers(void) {
    int64_t soonest = INT64_MAX;
    link_lock();
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        struct link_peer *peer = (struct link_peer *)contact;
        if (!peer->in_control)
            continue;
        int64_t now = base_now();
        link_unlock();
        bool lives = step_peer(peer, now);
        link_lock();
        int64_t again = lives ? review(peer, now) : 0;
        LIST_EACH (conn, peer->conns) {
            if (conn->handshake && !again)
                again = WHILE_DEGRADED;
        }
        bool undialled =
            peer->wanted_at && !peer->dialled && link_contact_is_dialled_from_here(contact);
        if (lives && (undialled || peer->wants_relay_rings))
            again = WHILE_CONNECTING;
        peer->in_control = again > 0;
        if (again)
            soonest = MIN(soonest, now + again);
    }
    link_unlock();
    return soonest;
}

void link_control_forget(struct link_peer *peer) {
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
    /* Paths are mended here, so this thread does not wait for the log either. */
    base_nonblocking_begin();
    /* The carrier may have changed between the scan of the devices and the start of the watch. */
    check_carrier();
    while (!link_is_stopping()) {
        link_eventfd_clear(LINK_CONTROL_THREAD);
        if (fabric_watch_drain(watch))
            check_carrier();
        int64_t devices_due = transport_verbs_tend(base_now());
        int64_t loss_due = link_loss_tend(base_now());
        int64_t peers_due = step_peers();
        if (!link_is_stopping())
            bootstrap_loop_serve(&loop, waker, MIN(MIN(devices_due, loss_due), peers_due));
    }
    return unused;
}
