#include "link/peer.h"

#include "link/state.h"

int link_peer_infos(const struct link_peer *peer, const struct link_peer_info *infos[2]) {
    int own = !link_contact_is_dialled_from_here(&peer->contact);
    infos[own] = link_self();
    infos[!own] = &peer->info;
    return own;
}

struct link_contact *link_peer_make_contact(struct link_mesh *mesh) {
    (void)mesh;
    struct link_peer *peer = calloc(1, sizeof *peer);
    return peer ? &peer->contact : NULL;
}

void link_peer_introduce(struct link_peer *peer, const struct link_peer_info *info) {
    BASE_ASSERT(link_lock_is_held());
    if (!peer->introduced)
        peer->info = *info;
    peer->introduced = true;
}

struct link_peer *link_peer_find(const struct link_peer_info *info) {
    struct link_peer *peer = (struct link_peer *)link_mesh_meet(link_locked_mesh(), info->node);
    if (peer)
        link_peer_introduce(peer, info);
    return peer;
}

void link_peer_hand_to_control(struct link_peer *peer) {
    BASE_ASSERT(link_lock_is_held());
    peer->in_control = true;
    link_notify(LINK_CONTROL_THREAD);
}

uint32_t link_peer_crowding(void) {
    enum { PEERS_EACH = 16 };
    uint32_t peers = 0;
    LIST_EACH (contact, link_locked_mesh()->contacts)
        peers++;
    return 1 + peers / PEERS_EACH;
}

void link_peer_describe_lateness(const struct link_peer *peer, char *text, size_t size) {
    const struct link_contact *contact = &peer->contact;
    base_append(text, size, ", which has said nothing for %d s: %s",
                (int)((contact->mesh->now - contact->session.heard_at) / SECOND),
                contact->liveness.answered_at
                    ? "its host answers, so it is stopped or starved"
                    : "it is stopped or starved, or a process that relays for it is");
}

void link_peer_describe_paths(const struct link_peer *peer, char *text, size_t size) {
    BASE_ASSERT(link_lock_is_held());
    const char *joint = "";
    uint32_t streams = 0;
    LIST_EACH (path, peer->contact.session.paths) {
        streams += path->chosen && path->traits.for_bulk;
        if (path->chosen && !path->traits.for_bulk) {
            base_append(text, size, "%s%s", joint, path->traits.name);
            joint = " and ";
        }
    }
    if (streams)
        base_append(text, size, "%s%u streams for bulk", joint, streams);
    if (peer->contact.session.tier == LINK_MANAGEMENT)
        base_append(text, size, " (the management network)");
}
