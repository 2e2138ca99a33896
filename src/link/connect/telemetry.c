/* What the links show to `braid top`. */
#include "link/connect/telemetry.h"

#include "link/connect/conn.h"
#include "link/state.h"
#include "telemetry/telemetry.h"

/* A peer that is exiting drops its paths a moment before it is known to have gone. */
#define CONFIRMATION (600 * MILLISECOND)

_Static_assert((int)FABRIC_NICS_MAX <= (int)TELEMETRY_DEVICES_MAX, "the page holds every device");

/* A bit for each device with a lost conn to the peer. */
static uint32_t devices_out(const struct link_peer *peer, int64_t now) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(peer, infos);
    uint32_t out = 0;
    LIST_EACH (conn, peer->conns)
        if (conn->lost_at && now - conn->lost_at > CONFIRMATION &&
            conn->spec.nic_pair.nics[own] < FABRIC_NICS_MAX)
            out |= 1U << conn->spec.nic_pair.nics[own];
    return out;
}

static void add_losses(const struct link_peer *peer, struct telemetry_device *devices) {
    const struct link_session *session = &peer->contact.session;
    int own = !link_contact_is_dialled_from_here(&peer->contact);
    LIST_EACH (conn, session->loss.troubled ? peer->conns : NULL) {
        const struct link_path *path = link_session_find_path(session, conn->path_id);
        if (!path || !link_loss_watches(path))
            continue;
        struct link_loss_figure figure = link_loss_of(&session->loss.halves[path->traits.half]);
        struct telemetry_device *device = &devices[conn->spec.nic_pair.nics[own]];
        uint16_t loss = (uint16_t)(figure.per_million / (TELEMETRY_LOSS_UNIT * LINK_MILLION));
        if (figure.lossy && loss > device->loss)
            device->loss = loss;
    }
}

void link_telemetry_update(int64_t now) {
    static struct telemetry_links links;
    static int64_t due;
    const struct link_peer_info *info = link_self();
    uint32_t out = 0;
    if (now < due)
        return;
    due = now + TELEMETRY_PERIOD;
    links.on_management = false;
    for (uint32_t i = 0; i < info->fabric.count; i++)
        links.devices[i].loss = 0;
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        if (contact->session.lost[0] || !link_session_is_in_use(&contact->session))
            continue;
        out |= devices_out((const struct link_peer *)contact, now);
        add_losses((const struct link_peer *)contact, links.devices);
        LIST_EACH (path, contact->session.tier == LINK_MANAGEMENT ? contact->session.paths : NULL)
            links.on_management |= path->chosen && path->flow.put_bytes;
    }
    links.process = info->node;
    links.namespace = info->namespace;
    links.device_count = info->fabric.count;
    base_format(links.host, sizeof links.host, "%s", info->host);
    for (uint32_t i = 0; i < info->fabric.count; i++) {
        struct telemetry_device *device = &links.devices[i];
        device->failovers += !device->out && out >> i & 1;
        device->out = out >> i & 1;
        device->for_data = info->fabric.nics[i].role == FABRIC_DATA;
        memcpy(device->name, info->fabric.nics[i].name, sizeof device->name);
    }
    telemetry_put_links(&links, now);
}
