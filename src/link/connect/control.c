/* The control thread's loop: what each peer needs next. */
#include "link/connect/connect.h"

#include <sys/epoll.h>
#include <unistd.h>

#define WHILE_CONNECTING MILLISECOND
#define WHILE_DEGRADED (10 * MILLISECOND)
#define WHILE_RETRYING (250 * MILLISECOND)
#define RESCAN_EVERY (200 * MILLISECOND)
/* A port that refuses a call has no process behind it, unless a firewall speaks for it. So the peer
 * must also have been silent for this long, which lets what it last sent arrive. */
#define LAST_WORDS (300 * MILLISECOND)
#define REFUSAL_MEMORY (2 * SECOND)
/* For a peer that has never been heard: how often to knock, and how long a refusal must stand. */
#define KNOCK_EVERY (300 * MILLISECOND)
#define REBUFF_PATIENCE (700 * MILLISECOND)

void link_control_rescan(void) {
    static int64_t scanned_at;
    struct fabric fresh;
    if (base_now() - scanned_at < RESCAN_EVERY || fabric_scan(&fresh) != OK)
        return;
    scanned_at = base_now();
    link_lock();
    fabric_update(&link_engine.card.fabric, &fresh);
    link_unlock();
}

/* With the lock. */
static void break_ways_without_carrier(struct link_peer *peer) {
    const struct link_card *cards[2];
    int own = link_peer_cards(peer, cards);
    LIST_EACH (way, peer->ways) {
        const struct fabric_nic *nic = link_route_nic(cards, way->recipe.route, own);
        struct link_path *path = link_session_find_path(&peer->contact.session, way->path_id);
        if (path && nic && nic->down)
            transport_break(path->transport, "no carrier");
    }
}

static void check_carrier(void) {
    struct fabric *fabric = &link_engine.card.fabric;
    bool down[FABRIC_NICS_MAX] = {0};
    for (uint32_t i = 0; i < fabric->count; i++)
        down[i] = !fabric_nic_has_carrier(&fabric->nics[i]);
    link_lock();
    for (uint32_t i = 0; i < fabric->count; i++)
        fabric->nics[i].down = down[i];
    LIST_EACH (contact, link_engine.mesh.contacts)
        break_ways_without_carrier((struct link_peer *)contact);
    link_unlock();
    link_ring_bell(link_engine.progress_bell);
}

void link_control_path_lost(struct link_contact *contact, const struct link_path *path) {
    struct link_peer *peer = (struct link_peer *)contact;
    LIST_EACH (way, peer->ways) {
        if (way->path_id != path->id)
            continue;
        way->path_id = 0;
        way->worked |= path->heard;
        way->was_unheard = !path->heard;
        if (way->worked && !way->lost_at) {
            way->lost_at = contact->session.now;
            way->failures = 0;
            way->retry_at = 0;
        }
        if (!way->worked || path->heard)
            base_format(way->why, sizeof way->why, "%s", path->transport->fault);
    }
    peer->in_control = true;
    link_ring_bell(link_engine.control_bell);
}

/* With the lock. The next init tests the path, as the first would have. */
static void take_up(struct link_way *way, const struct link_path *path) {
    base_info("%s to %s works now", path->traits.name, way->peer->card.host);
    way->given_up = false;
    way->peer->trusted = false;
}

/* With the lock. Returns whether the way has settled: it is in use, or never will be. */
static bool review_way(struct link_way *way) {
    const struct link_path *path =
        link_session_find_path(&way->peer->contact.session, way->path_id);
    if (way->was_unheard) {
        char why[BASE_TEXT_MAX];
        way->was_unheard = false;
        link_way_fail(way, LINK_PATH_UNHEARD, memcpy(why, way->why, sizeof why));
    }
    if (path && link_path_is_usable(path) && !path->traits.probation) {
        if (way->given_up)
            take_up(way, path);
        way->worked = true;
        way->earlier_loss_at = way->lost_at ? way->lost_at : way->earlier_loss_at;
        way->lost_at = 0;
    }
    return way->given_up || (way->worked && !way->lost_at);
}

static bool has_ended(const struct link_peer *peer, int64_t now) {
    const struct link_session *session = &peer->contact.session;
    if (peer->arena)
        return !session->paths;
    return peer->refused_at && now - peer->refused_at < REFUSAL_MEMORY &&
           (!session->paths || session->now - session->heard_at > LAST_WORDS);
}

static bool is_awaited(const struct link_peer *peer) {
    return peer->users && !peer->contact.session.ever_heard && !peer->contact.session.lost[0];
}

/* One that is on the map has been heard by others, who will relay for it or bury it. */
static void give_up_if_rebuffed(struct link_peer *peer, int64_t now) {
    char why[BASE_TEXT_MAX];
    if (!is_awaited(peer) || !peer->rebuffed_at || now - peer->rebuffed_at < REBUFF_PATIENCE ||
        link_map_find(&link_engine.mesh.map, peer->card.node))
        return;
    base_format(why, sizeof why, "its process has ended, or a firewall refuses its port %u",
                peer->card.port);
    bool is_near = link_cards_share_memory(&link_engine.card, &peer->card);
    link_session_lose(&peer->contact.session, is_near ? "its process has ended" : why);
}

/* With the lock, once every way has been tried. Processes that share memory keep their rings in it,
 * so no relay can serve them, and none is opened to a contact that is not surveyed. */
static void judge_ways(struct link_peer *peer, int64_t now) {
    if (peer->sharing_failed && (peer->dialled || is_awaited(peer))) {
        link_session_lose(&peer->contact.session, peer->trouble);
    } else if (peer->dialled && !peer->surveyed_at) {
        if (peer->arena || !link_cards_share_memory(&link_engine.card, &peer->card))
            link_contact_set_probed(&peer->contact);
        peer->surveyed_at = now;
        link_ring_bell(link_engine.progress_bell);
    }
}

/* With the lock. Returns how soon the peer needs another look; 0 for not until something happens.
 */
static int64_t review(struct link_peer *peer, int64_t now) {
    struct link_contact *contact = &peer->contact;
    bool settled = true;
    bool tried = true;
    bool retried = false;
    LIST_EACH (way, peer->ways) {
        settled &= review_way(way);
        tried &= way->worked || way->given_up;
        retried |= link_way_is_retried(way);
    }
    if (has_ended(peer, now))
        link_contact_mark_dead(contact);
    give_up_if_rebuffed(peer, now);
    if (!peer->survey && tried)
        judge_ways(peer, now);
    link_report_health(peer, now);
    if (peer->survey || !tried)
        return link_backoff(now - peer->wanted_at, WHILE_CONNECTING);
    if (!settled || is_awaited(peer))
        return WHILE_DEGRADED;
    return retried ? WHILE_RETRYING : 0;
}

static void step_way(struct link_way *way, int64_t now) {
    link_lock();
    bool due = !way->path_id && !way->was_unheard && now >= way->retry_at &&
               (!way->given_up || link_way_is_retried(way)) &&
               (way->worked || link_contact_is_dialled_from_here(&way->peer->contact)) &&
               !way->peer->arena;
    link_unlock();
    if (way->call && now > way->deadline) {
        link_way_fail(way, LINK_CALL_FAILED, "it did not answer in time");
        link_way_end_attempt(way);
    } else if (way->call && link_packet_judge_offer(way, now)) {
        link_way_end_attempt(way);
    } else if (!way->call && due) {
        link_way_dial(way, now);
    }
}

/* Ranks of this same process meet through an arena of its own. */
static void join_self(struct link_peer *peer) {
    struct link_arena *arena = link_arena_open(-1, TRANSPORT_SHM_LOOP);
    link_lock();
    struct link_way *way = arena ? link_way_find(peer, 0) : NULL;
    if (way) {
        way->arena = arena;
        way->recipe = (struct link_recipe){.route.nics = {LINK_NO_NIC, LINK_NO_NIC}};
        link_way_adopt(way, ++peer->contact.last_id, -1, 0);
    } else {
        link_session_lose(&peer->contact.session, "shared memory cannot be made; see `ulimit -n`");
    }
    link_unlock();
}

/* With the lock. In a large job the peers are slower to call, and there are more to knock at. */
static bool is_time_to_knock(struct link_peer *peer, int64_t now) {
    bool busy = peer->survey || peer->contact.session.paths || !is_awaited(peer);
    LIST_EACH (way, peer->ways)
        busy |= !way->given_up;
    if (!busy && !peer->knock_at) {
        int64_t peers = 0;
        LIST_EACH (contact, link_engine.mesh.contacts)
            peers++;
        peer->knock_at = now + KNOCK_EVERY * (1 + peers / 16);
    }
    peer->knock_at = busy ? 0 : peer->knock_at;
    return !busy && now >= peer->knock_at;
}

/* Returns false for a peer that is lost, once it has nothing in progress. */
static bool step_peer(struct link_peer *peer, int64_t now) {
    link_lock();
    bool lost = peer->contact.session.lost[0];
    bool first = !lost && peer->wanted_at && !peer->dialled &&
                 link_contact_is_dialled_from_here(&peer->contact);
    peer->dialled |= first;
    bool knock = is_time_to_knock(peer, now);
    link_unlock();
    if (lost) {
        link_survey_end(peer);
        LIST_EACH (way, peer->ways)
            link_way_end_attempt(way);
    } else if (first && peer->card.node == link_engine.card.node) {
        join_self(peer);
    } else if (first || knock) {
        link_survey_start(peer, !first);
    }
    if (!lost)
        link_stock_transit_rings(peer);
    if (peer->survey)
        link_survey_step(peer, now);
    LIST_EACH (way, lost ? NULL : peer->ways)
        step_way(way, now);
    return !lost;
}

/* A peer that is `in_control` is not freed, so the lock can be let go in the middle of the list. */
static int64_t step_peers(void) {
    int64_t soonest = INT64_MAX;
    link_lock();
    LIST_EACH (contact, link_engine.mesh.contacts) {
        struct link_peer *peer = (struct link_peer *)contact;
        if (!peer->in_control)
            continue;
        int64_t now = base_now();
        link_unlock();
        bool lives = step_peer(peer, now);
        link_lock();
        int64_t again = lives ? review(peer, now) : 0;
        LIST_EACH (way, peer->ways)
            again = way->call && !again ? WHILE_DEGRADED : again;
        bool undialled =
            peer->wanted_at && !peer->dialled && link_contact_is_dialled_from_here(contact);
        if (lives && (undialled || peer->wants_stock))
            again = WHILE_CONNECTING;
        peer->in_control = again > 0;
        soonest = again ? MIN(soonest, now + again) : soonest;
    }
    link_unlock();
    return soonest;
}

void link_control_forget(struct link_peer *peer) {
    while (peer->ways) {
        struct link_way *way = peer->ways;
        peer->ways = way->next;
        free(way);
    }
}

/* One descriptor for the board to wait on, in place of three. */
static int open_waker(int watch) {
    struct epoll_event readable = {.events = EPOLLIN};
    int waker = epoll_create1(EPOLL_CLOEXEC);
    if (waker >= 0 && epoll_ctl(waker, EPOLL_CTL_ADD, link_engine.control_bell, &readable) == 0) {
        /* Without these, heartbeats find what has failed. */
        (void)epoll_ctl(waker, EPOLL_CTL_ADD, watch, &readable);
        (void)epoll_ctl(waker, EPOLL_CTL_ADD, transport_verbs_watch(), &readable);
        return waker;
    }
    if (waker >= 0)
        close(waker);
    return link_engine.control_bell;
}

void *link_control_run(void *unused) {
    int watch = fabric_watch_open();
    int waker = open_waker(watch);
    /* Paths are mended here, so this thread does not wait for the log either. */
    base_nonblocking_begin();
    /* Whatever has changed since the card was made went unwatched. */
    check_carrier();
    while (!link_engine.stopping) {
        link_silence_bell(link_engine.control_bell);
        if (fabric_watch_drain(watch))
            check_carrier();
        int64_t devices_due = transport_verbs_tend(base_now());
        int64_t peers_due = step_peers();
        if (!link_engine.stopping)
            bootstrap_loop_serve(&link_engine.board, waker, MIN(devices_due, peers_due));
    }
    return unused;
}
