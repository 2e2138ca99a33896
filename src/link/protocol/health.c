/* Which paths are to be trusted.
 *
 * Silence alone condemns no path, since the peer may only be stopped or starved. It takes a
 * witness: another path on which the peer has gone on speaking meanwhile. A witness on the same
 * cable speaks for an RDMA path instead: the NIC is then waiting to resend a lost packet. For a TCP
 * path, the other host's acknowledgements do the same. */
#include "link/protocol/private.h"

/* A longer pause ends a run of steady hearing. */
#define GAP (4 * LINK_HEARTBEAT)
/* After this the mesh looks for a way round, which can then be the witness. */
#define SUSPECT (6 * LINK_HEARTBEAT)
#define SILENT (9 * LINK_HEARTBEAT)
/* Long enough to outlast the moment in which a peer that wakes is heard on one path only. */
#define TESTIMONY (5 * LINK_HEARTBEAT / 2)

/* A ConnectX waits at least 268 ms before it resends, and may take twice that. This outlasts
 * several such waits, but not the 17 s that recipes for NCCL ask for. A new queue pair is sooner
 * than that. */
#define RESENDING (60 * LINK_HEARTBEAT)
/* Linux resends after 200 ms, and doubles that wait. This outlasts three tries. */
#define TCP_RESENDING (32 * LINK_HEARTBEAT)

bool link_health_is_audible(const struct link_path *path) {
    return path->heard && path->session->now - path->heard_at < SUSPECT;
}

/* Relayed paths share their rings, and one that is not yet in use must not fill them. */
static bool is_half_made(const struct link_path *path) {
    return path->traits.tier == LINK_RELAY && !path->ever_heard_us;
}

/* A slot also shows that the sender is alive, so a busy path sends no empty control messages. */
bool link_health_wants_heartbeat(const struct link_path *path) {
    bool has_news = path->told_audible != link_health_is_audible(path) ||
                    path->told_landed_bytes != path->landed_bytes ||
                    path->told_senders != link_stripe_senders(path);
    int64_t since = has_news ? path->spoken_at : MAX(path->spoken_at, path->slot_put_at);
    return !is_half_made(path) && path->session->now - since >= LINK_HEARTBEAT;
}

void link_health_hear(struct link_path *path) {
    struct link_session *session = path->session;
    path->ctrl_msg_due |= !link_health_is_audible(path);
    if (!path->heard || session->now - path->heard_at > GAP)
        path->steady_since = session->now;
    path->heard_at = session->heard_at = session->now;
    path->last_word_after = path->polled_at;
    session->ever_heard = true;
}

void link_session_excuse(struct link_session *session, int64_t length) {
    session->heard_at += length;
    LIST_EACH (path, session->paths) {
        path->heard_at += length;
        path->steady_since += length;
        path->flow.timed_from = 0;
        if (path->bus)
            path->bus->flow.timed_from = 0;
    }
}

static enum link_tier best_tier(const struct link_session *session) {
    enum link_tier best = LINK_NO_TIER;
    LIST_EACH (path, session->paths) {
        if (link_path_is_usable(path) && !path->traits.probation)
            best = MIN(best, path->traits.tier);
    }
    return best;
}

/* The command stream keeps to one path at a time. On a new one it starts again from the last byte
 * acknowledged, so the receiver sees no gap and need only skip what it has. */
void link_health_choose(struct link_session *session) {
    const struct link_path *leader = NULL;
    uint32_t candidates = 0;
    session->tier = best_tier(session);
    if (session->tier > LINK_MANAGEMENT) {
        /* No path is in good health, so those on probation are let off it. */
        LIST_EACH (path, session->paths) {
            if (link_path_is_usable(path))
                path->traits.probation = 0;
        }
        session->tier = best_tier(session);
    }
    session->chosen = session->nic_pairs = 0;
    LIST_EACH (path, session->paths) {
        bool is_fit = link_path_is_usable(path) && !path->traits.probation &&
                      path->traits.tier == session->tier;
        path->resting = is_fit && link_loss_rests(path);
        path->chosen = is_fit && !path->resting;
        session->chosen += path->chosen;
        session->nic_pairs += path->chosen && !path->traits.for_bulk;
        candidates += path->traits.tier == session->tier && !path->traits.for_bulk;
        if (path->chosen && (!leader || leader->traits.for_bulk > path->traits.for_bulk))
            leader = path;
    }
    session->compares_paths |= candidates > 1;
    if (leader && leader->id != session->command_path) {
        session->command_path = leader->id;
        session->commands_sent = session->commands_acknowledged;
    }
}

static bool is_heard_since(const struct link_path *path, int64_t since) {
    return link_health_is_audible(path) && path->last_word_after > since;
}

bool link_session_hears_by(const struct link_session *session, uint32_t half, int64_t since) {
    LIST_EACH (path, session->paths) {
        if (half && path->traits.half == half && path->hears_us && is_heard_since(path, since))
            return true;
    }
    return false;
}

/* Whether the cable under an RDMA path is in good health, whatever that path's own is. */
static bool cable_is_heard(const struct link_path *path) {
    return path->traits.tier == LINK_RDMA &&
           link_session_hears_by(path->session, path->traits.half, INT64_MIN);
}

/* Whether the peer has gone on speaking elsewhere for that long since its last word here. */
static bool has_a_witness(const struct link_path *path, int64_t silence) {
    LIST_EACH (other, path->session->paths) {
        if (other->heard && other->heard_at - path->heard_at >= silence &&
            other->heard_at - other->steady_since >= TESTIMONY)
            return true;
    }
    return false;
}

/* The cable's silence needs a witness as the path's does, since a peer that pauses is silent there
 * too. If the cable works one way only, the end that is deaf fences the path. */
static bool is_nic_resending(const struct link_path *path) {
    if (path->traits.tier != LINK_RDMA || !path->traits.half ||
        path->session->now - path->heard_at >= RESENDING)
        return false;
    LIST_EACH (beside, path->session->paths) {
        if (beside->traits.half == path->traits.half && link_path_is_usable(beside) &&
            !has_a_witness(beside, SUSPECT))
            return true;
    }
    return false;
}

/* This end's heartbeats are still acknowledged, so small packets cross the cable both ways. */
static bool is_tcp_resending(const struct link_path *path) {
    const struct transport_path *transport = path->transport;
    struct transport_packets packets;
    return path->session->now - path->heard_at < TCP_RESENDING && transport->ops->count &&
           transport->ops->count(transport, &packets) && packets.since_acknowledged < SUSPECT;
}

void link_health_judge(struct link_session *session) {
    /* A slow relay gets its longer timeouts only while there is no direct path. */
    bool patient = !link_session_is_adjacent(session);
    LIST_EACH (path, session->paths) {
        int64_t silence = (session->now - path->heard_at) >> (patient ? path->traits.doublings : 0);
        if (!path->heard || is_half_made(path)) {
            path->timed_out = silence > path->traits.patience;
            if (path->timed_out)
                transport_break(path->transport, "nothing arrives");
        } else if (silence < SILENT) {
            if (path->heard_at - path->steady_since >= path->traits.probation)
                path->traits.probation = 0;
        } else if (path->traits.tier == LINK_RELAY ||
                   (has_a_witness(path, SILENT) && !is_nic_resending(path) &&
                    !is_tcp_resending(path))) {
            /* A relayed path needs no witness: its far end cannot say that it has dropped it, and
             * it costs little to make again. */
            path->timed_out = true;
            transport_break(path->transport, "it fell silent");
        }
    }
}

/* Both ways, since nobody else tells a process what its neighbours advertise. */
bool link_session_is_adjacent(const struct link_session *session) {
    LIST_EACH (path, session->paths) {
        bool is_sound = path->hears_us && link_health_is_audible(path);
        if (link_path_is_fit(path) && (is_sound || cable_is_heard(path)))
            return session->tier == LINK_RDMA || session->tier == LINK_TCP;
    }
    return false;
}

/* A path on which the peer has acknowledged a FENCED has outlived that loss, whatever the clock of
 * a process that stalls may say. */
bool link_session_is_heard(const struct link_session *session, int64_t since) {
    LIST_EACH (path, session->paths) {
        if (path->chosen &&
            (!is_heard_since(path, since) || path->acknowledged < session->fenced_up_to))
            return false;
    }
    return session->chosen > 0;
}
