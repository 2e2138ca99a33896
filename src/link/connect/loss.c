#include "link/connect/loss.h"

#include "fabric/device.h"
#include "link/connect/conn.h"
#include "link/state.h"

#define PATIENCE (setting_number(SETTING_PATIENCE) * SECOND)
#define REMINDER_EVERY (5 * PATIENCE)
/* A path that has only been replaced is back in use by then. */
#define RETURN_TIME (5 * SECOND)

/* An RDMA port's counters. They take the driver a while, so they are read without the lock. */
struct port {
    bool wanted, known;
    struct fabric_rdma_sends sends;
};

static struct link_path *watched_path(const struct link_conn *conn) {
    struct link_path *path = link_session_find_path(&conn->peer->contact.session, conn->path_id);
    return path && link_loss_watches(path) ? path : NULL;
}

static uint32_t own_nic(const struct link_conn *conn) {
    return conn->spec.nic_pair.nics[!link_contact_is_dialled_from_here(&conn->peer->contact)];
}

static void want_ports(const struct link_peer *peer, struct port *ports) {
    LIST_EACH (conn, peer->conns) {
        const struct link_path *path = watched_path(conn);
        if (path && path->traits.tier == LINK_RDMA && link_loss_wants_sample(path))
            ports[own_nic(conn)].wanted = true;
    }
}

static void sample(const struct link_conn *conn, const struct port *ports) {
    struct link_path *path = watched_path(conn);
    struct transport_packets packets;
    if (!path)
        return;
    const struct transport_path *transport = path->transport;
    if (path->traits.tier == LINK_RDMA && ports[own_nic(conn)].known) {
        const struct fabric_rdma_sends *sends = &ports[own_nic(conn)].sends;
        packets.sent = (uint32_t)(sends->bytes / transport->pad_bytes);
        packets.lost = (uint32_t)sends->resends;
        link_loss_sample(path, packets);
    } else if (transport->ops->count && link_loss_wants_sample(path) &&
               transport->ops->count(transport, &packets)) {
        link_loss_sample(path, packets);
    }
}

static void describe_loss(const struct link_peer *peer, const struct link_half *half, char *text,
                          size_t size) {
    const double percent = 100.0 / LINK_MILLION;
    if (half->out.lossy)
        base_append(text, size, "%.1f%% of the packets to %s", half->out.per_million * percent,
                    peer->info.host);
    if (half->in.lossy)
        base_append(text, size, "%s%.1f%% of %s to %s", half->out.lossy ? " and " : "",
                    half->in.per_million * percent, half->out.lossy ? "those" : "the packets",
                    link_self()->host);
}

static void warn(const struct link_peer *peer, const struct link_path *path, bool again) {
    char loss[BASE_TEXT_MAX] = "";
    char outcome[BASE_TEXT_MAX] = "";
    describe_loss(peer, &peer->contact.session.loss.halves[path->traits.half], loss, sizeof loss);
    if (link_loss_is_demoted(path)) {
        base_append(outcome, sizeof outcome, "The job goes on over ");
        link_peer_describe_paths(peer, outcome, sizeof outcome);
        base_append(outcome, sizeof outcome, "; it is used again once it is sound");
    } else {
        base_append(outcome, sizeof outcome, "No other half is much better, so it stays in use");
    }
    base_warn("%s between %s and %s %sloses %s. %s. Check its cable and any switch's port with "
              "`braid doctor`",
              path->traits.name, link_self()->host, peer->info.host, again ? "still " : "", loss,
              outcome);
}

/* A loss that several halves share may be a switch's passing congestion, so it must last. */
static bool is_worth_naming(const struct link_peer *peer, const struct link_path *path,
                            int64_t since, int64_t now) {
    uint32_t halves = 0;
    LIST_EACH (conn, peer->conns)
        halves += conn->spec.tier == path->traits.tier && !conn->spec.stream.for_bulk &&
                  conn->worked && (!conn->lost_at || now - conn->lost_at < RETURN_TIME);
    return halves <= 1 || now - since >= PATIENCE || (path->resting && link_loss_is_demoted(path));
}

static void report(struct link_peer *peer, const struct link_path *path, int64_t now) {
    struct link_loss_report *told = &peer->loss_reports[path->traits.half];
    if (!link_loss_of(&path->session->loss.halves[path->traits.half]).lossy) {
        if (told->warned_at)
            base_info("%s to %s is sound again", path->traits.name, peer->info.host);
        *told = (struct link_loss_report){0};
        return;
    }
    if (!told->since)
        told->since = now;
    if ((told->warned_at && now - told->warned_at < REMINDER_EVERY) ||
        !is_worth_naming(peer, path, told->since, now) || !link_session_is_in_use(path->session))
        return;
    warn(peer, path, told->warned_at);
    told->warned_at = now;
}

/* Returns whether it is measuring. Until that is over, the halves cannot be compared. */
static bool judge(struct link_peer *peer, int64_t now) {
    struct link_session *session = &peer->contact.session;
    if (link_loss_judge(session))
        return true;
    LIST_EACH (path, session->paths) {
        if (link_loss_watches(path) && !path->traits.for_bulk)
            report(peer, path, now);
    }
    return false;
}

int64_t link_loss_tend(int64_t now) {
    static int64_t due;
    struct port ports[FABRIC_NICS_MAX] = {0};
    const struct fabric *fabric = &link_self()->fabric;
    bool measuring = false;
    if (now < due)
        return due;
    link_lock();
    LIST_EACH (contact, link_locked_mesh()->contacts)
        want_ports((struct link_peer *)contact, ports);
    link_unlock();
    for (uint32_t i = 0; i < fabric->count; i++)
        ports[i].known =
            ports[i].wanted && fabric_read_rdma_sends(&fabric->nics[i], &ports[i].sends);
    link_lock();
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        LIST_EACH (conn, ((struct link_peer *)contact)->conns)
            sample(conn, ports);
    }
    LIST_EACH (contact, link_locked_mesh()->contacts)
        measuring |= judge((struct link_peer *)contact, now);
    link_unlock();
    due = now + (measuring ? LINK_LOSS_MEASURE_EVERY : LINK_LOSS_SAMPLE_EVERY);
    return due;
}
