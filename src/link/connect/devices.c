#include "link/connect/devices.h"

#include "link/connect/conn.h"
#include "link/connect/seal.h"
#include "link/state.h"

#define RESCAN_AT_MOST_EVERY (200 * MILLISECOND)
/* An RDMA port and its GIDs follow their network device a moment later, and nothing reports that.
 */
#define SETTLING (3 * SECOND)
#define WHILE_SETTLING (500 * MILLISECOND)
/* Nor does anything report a driver that is loaded late. */
#define WHILE_RDMA_IS_MISSING (3 * SECOND)
#define AFTER_A_FAILURE (30 * SECOND)

static struct {
    int64_t scanned_at, changed_at;
    bool failed;
} scans = {.scanned_at = INT64_MIN / 2, .changed_at = INT64_MIN / 2};

/* With the lock. */
static void break_conns_without_carrier(struct link_peer *peer) {
    LIST_EACH (conn, peer->conns) {
        struct link_path *path = link_session_find_path(&peer->contact.session, conn->path_id);
        if (path && link_conn_lacks_carrier(conn))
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
        link_locked_self()->fabric.nics[i].down = down[i];
    LIST_EACH (contact, link_locked_mesh()->contacts)
        break_conns_without_carrier((struct link_peer *)contact);
    link_unlock();
    link_notify(LINK_PROGRESS_THREAD);
}

static void check_routes(void) {
    link_lock();
    LIST_EACH (contact, link_locked_mesh()->contacts)
        link_seal_check_routes((struct link_peer *)contact);
    link_unlock();
}

static bool differ_for_peers(const struct fabric *a, const struct fabric *b) {
    uint8_t bytes[2][BOOTSTRAP_PEER_INFO_MAX];
    struct writer first = writer_on(bytes[0], sizeof bytes[0]);
    struct writer second = writer_on(bytes[1], sizeof bytes[1]);
    fabric_encode(a, &first);
    fabric_encode(b, &second);
    return first.used != second.used || memcmp(bytes[0], bytes[1], first.used) != 0;
}

void link_devices_rescan(void) {
    struct fabric updated;
    if (base_now() - scans.scanned_at < (scans.failed ? AFTER_A_FAILURE : RESCAN_AT_MOST_EVERY))
        return;
    scans.failed = link_peer_info_rescan(&link_self()->fabric, &updated) != OK;
    scans.scanned_at = base_now();
    if (scans.failed)
        return;
    bool is_news = differ_for_peers(&updated, &link_self()->fabric);
    link_lock();
    link_locked_self()->fabric = updated;
    link_locked_self()->version += is_news;
    LIST_EACH (contact, is_news ? link_locked_mesh()->contacts : NULL)
        link_peer_hand_to_control((struct link_peer *)contact);
    link_unlock();
}

static bool may_gain_rdma(const struct link_peer_info *self) {
    for (uint32_t i = 0; i < self->fabric.count && !self->rdma_trouble[0]; i++) {
        const struct fabric_nic *nic = &self->fabric.nics[i];
        if (nic->infiniband || (nic->role == FABRIC_DATA && !nic->rdma_name[0]))
            return true;
    }
    return false;
}

static int64_t next_scan(void) {
    if (scans.failed)
        return scans.scanned_at + AFTER_A_FAILURE;
    if (scans.scanned_at <= scans.changed_at)
        return scans.scanned_at + RESCAN_AT_MOST_EVERY;
    if (scans.scanned_at - scans.changed_at < SETTLING)
        return scans.scanned_at + WHILE_SETTLING;
    return may_gain_rdma(link_self()) ? scans.scanned_at + WHILE_RDMA_IS_MISSING : INT64_MAX;
}

static bool has_a_remote_peer(void) {
    bool any = false;
    link_lock();
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        const struct link_peer *peer = (struct link_peer *)contact;
        any |= peer->introduced && peer->info.namespace != link_self()->namespace;
    }
    link_unlock();
    return any;
}

int64_t link_devices_tend(bool changed, int64_t now) {
    if (changed) {
        scans.changed_at = now;
        check_routes();
        check_carrier();
    }
    if (now < next_scan())
        return next_scan();
    /* The scan is put off until such a peer comes, which wakes this thread. */
    if (!has_a_remote_peer())
        return INT64_MAX;
    link_devices_rescan();
    return next_scan();
}

bool link_devices_take(struct link_peer *peer, const struct link_peer_info *info) {
    BASE_ASSERT(link_lock_is_held());
    link_peer_introduce(peer, info);
    if (info->version <= peer->info.version)
        return fabric_extends(&peer->info.fabric, &info->fabric);
    if (!fabric_extends(&info->fabric, &peer->info.fabric))
        return false;
    peer->info.fabric = info->fabric;
    peer->info.version = info->version;
    peer->probe_at = 0;
    return true;
}

void link_devices_receive(struct link_peer *peer, struct reader *message) {
    if (!peer->news)
        peer->news = malloc(sizeof *peer->news);
    if (!peer->news)
        return;
    peer->news->version = get_u32(message);
    fabric_decode(message, &peer->news->fabric);
    if (message->failed)
        peer->news->version = 0;
    link_peer_hand_to_control(peer);
}

void link_devices_exchange(struct link_peer *peer) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_peer_info *self = link_self();
    if (peer->news && peer->introduced) {
        (void)link_devices_take(peer, peer->news);
        free(peer->news);
        peer->news = NULL;
    }
    if (peer->told_version == self->version || peer->arena)
        return;
    uint8_t bytes[8 + BOOTSTRAP_PEER_INFO_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, LINK_SAY_DEVICES);
    put_u32(&message, self->version);
    fabric_encode(&self->fabric, &message);
    link_session_say(&peer->contact.session, &message);
    peer->told_version = self->version;
    peer->probe_at = 0;
}
