#include "link/protocol/relay.h"

/* A turn that comes later than this shows that the process was not running. */
#define ABSENCE (2 * LINK_HEARTBEAT)
/* New neighbours come many at a time. An advert waits this long per contact, to list them all. */
#define ADVERT_DELAY_EACH (500 * MICROSECOND)
/* How long slots wait for a relay that the map promises before they take the management network. */
#define RELAY_PATIENCE (5 * SECOND)

static void on_path_lost(struct link_session *session, const struct link_path *path) {
    struct link_contact *contact = (struct link_contact *)session;
    if (path->traits.tier != LINK_RELAY) {
        contact->mesh->owner->path_lost(contact, path);
    } else if (path->timed_out) {
        contact->relay_stalls++;
        contact->relay_stalled_at = session->now;
    }
}

static void take_advert(struct link_mesh *mesh, struct reader *message) {
    struct reader first = *message;
    if (get_u64(&first) != mesh->map.own)
        link_map_take(&mesh->map, message);
}

static void on_message(struct link_session *session, uint8_t kind, struct reader *message) {
    struct link_contact *contact = (struct link_contact *)session;
    if (kind == LINK_SAY_ADVERT) {
        take_advert(contact->mesh, message);
    } else if (kind == LINK_SAY_TRANSIT) {
        contact->transits_wanted |= 1U << get_count(message, LINK_HOPS_MAX - 1);
    } else if (kind == LINK_SAY_PROBED) {
        contact->probed = true;
    } else if (kind != LINK_SAY_NOTHING) {
        contact->mesh->owner->message(contact, kind, message);
    }
}

struct link_contact *link_mesh_find(const struct link_mesh *mesh, uint64_t node) {
    struct link_contact *contact = mesh->contacts;
    while (contact && (contact->node != node || contact->session.lost[0]))
        contact = contact->next;
    return contact;
}

struct link_contact *link_mesh_meet(struct link_mesh *mesh, uint64_t node) {
    static const struct link_events events = {on_path_lost, on_message};
    struct link_contact *contact = link_mesh_find(mesh, node);
    if (contact)
        return contact;
    contact = mesh->owner->make_contact(mesh);
    if (!contact)
        return NULL;
    link_session_init(&contact->session, &events, mesh->buses, mesh->now);
    contact->mesh = mesh;
    contact->node = node;
    contact->incarnation =
        link_contact_is_dialled_from_here(contact) ? ++mesh->last_incarnation : 0;
    contact->next = mesh->contacts;
    return mesh->contacts = contact;
}

struct link_contact *link_mesh_admit(struct link_mesh *mesh, uint64_t node, uint32_t incarnation,
                                     bool fresh) {
    struct link_contact *contact = link_mesh_find(mesh, node);
    if (contact && contact->incarnation == incarnation)
        return contact;
    LIST_EACH (known, mesh->contacts)
        fresh &= known->node != node || known->incarnation < incarnation;
    for (size_t i = 0; i < COUNT_OF(mesh->forgotten); i++)
        fresh &= mesh->forgotten[i].node != node || mesh->forgotten[i].incarnation < incarnation;
    if (!fresh || !incarnation)
        return NULL;
    if (contact && contact->incarnation)
        link_liveness_take_rejection(contact);
    contact = link_mesh_meet(mesh, node);
    if (contact)
        contact->incarnation = incarnation;
    return contact;
}

void link_mesh_forget(struct link_contact *contact) {
    struct link_mesh *mesh = contact->mesh;
    struct link_contact **at = &mesh->contacts;
    while (*at != contact)
        at = &(*at)->next;
    *at = contact->next;
    mesh->lost_neighbour |= contact->adjacent || contact->suspect;
    size_t place = mesh->forgotten_count++ % COUNT_OF(mesh->forgotten);
    mesh->forgotten[place].node = contact->node;
    mesh->forgotten[place].incarnation = contact->incarnation;
    link_session_lose(&contact->session, "it was forgotten");
    link_transit_free(contact);
    link_session_free(&contact->session);
}

void link_contact_set_probed(struct link_contact *contact) {
    uint8_t kind = LINK_SAY_PROBED;
    link_session_say(&contact->session, &(struct writer){.bytes = &kind, .size = 1, .used = 1});
    contact->probed = true;
}

bool link_mesh_has_session(const struct link_mesh *mesh, uint64_t node, uint32_t incarnation) {
    const struct link_contact *contact = link_mesh_find(mesh, node);
    return contact && contact->incarnation == incarnation;
}

/* A cable that has failed loses its paths. That of a process which is only stopped keeps them. */
static bool is_suspect(const struct link_contact *contact) {
    enum link_tier tier = contact->session.tier;
    return tier == LINK_RDMA || tier == LINK_TCP ||
           (contact->was_adjacent && contact->liveness.is_late && contact->liveness.answered_at);
}

static void check_on(struct link_contact *contact) {
    struct link_mesh *mesh = contact->mesh;
    struct link_session *session = &contact->session;
    link_liveness_judge(contact);
    bool adjacent = link_session_is_adjacent(session);
    bool suspect = !adjacent && is_suspect(contact);
    if (adjacent && !contact->adjacent)
        contact->joined_at = mesh->now;
    mesh->gained_neighbour |= (adjacent && !contact->adjacent) || (suspect && !contact->suspect);
    mesh->lost_neighbour |= !adjacent && (contact->adjacent || (contact->suspect && !suspect));
    contact->adjacent = adjacent;
    contact->was_adjacent |= adjacent;
    contact->suspect = suspect;
    if (session->lost[0])
        link_transit_free(contact);
}

static void advertise(struct link_mesh *mesh) {
    uint64_t neighbours[LINK_NEIGHBOURS_MAX];
    const struct link_advert *last = link_map_find(&mesh->map, mesh->map.own);
    struct link_advert own = {
        .node = mesh->map.own, .version = last ? last->version + 1 : 1, .neighbours = neighbours};
    memcpy(own.host, mesh->host, sizeof own.host);
    LIST_EACH (contact, mesh->contacts) {
        if (contact->adjacent && own.count < LINK_NEIGHBOURS_MAX)
            neighbours[own.count++] = contact->node;
    }
    LIST_EACH (contact, mesh->contacts) {
        if (contact->suspect && own.count + own.suspect_count < LINK_NEIGHBOURS_MAX)
            neighbours[own.count + own.suspect_count++] = contact->node;
    }
    uint8_t bytes[LINK_COMMAND_MAX];
    struct writer encoded = writer_on(bytes, sizeof bytes);
    link_advert_encode(&own, &encoded);
    struct reader advert = reader_on(bytes, encoded.used);
    if (link_map_take(&mesh->map, &advert))
        mesh->gained_neighbour = mesh->lost_neighbour = false;
    mesh->advertised_at = mesh->now;
}

/* A node tells its own neighbours, so on a switch nobody repeats anything. */
static bool is_news_for(const struct link_advert *advert, const struct link_contact *contact) {
    return advert->stamp > contact->told_stamp && advert->node != contact->node &&
           (advert->node == contact->mesh->map.own || !link_advert_lists(advert, contact->node));
}

static void tell_map(struct link_contact *contact) {
    const struct link_map *map = &contact->mesh->map;
    if (contact->told_stamp == map->stamp || contact->session.tier == LINK_SHM ||
        contact->session.tier == LINK_NO_TIER)
        return;
    for (uint32_t i = 0; i < map->count; i++) {
        if (!is_news_for(&map->adverts[i], contact))
            continue;
        uint8_t bytes[LINK_COMMAND_MAX];
        struct writer message = writer_on(bytes, sizeof bytes);
        put_u8(&message, LINK_SAY_ADVERT);
        link_advert_encode(&map->adverts[i], &message);
        link_session_say(&contact->session, &message);
        contact->session.moved = true;
    }
    contact->told_stamp = map->stamp;
}

static void weigh_management(struct link_contact *contact) {
    struct link_mesh *mesh = contact->mesh;
    struct link_distance distance;
    bool carried = contact->session.tier < LINK_MANAGEMENT;
    bool promised = !carried && link_map_find_distance(&mesh->map, contact->node, &distance);
    /* No relay can be made to a peer that is not running. */
    if (!promised || contact->liveness.in_doubt)
        contact->carried_at = mesh->now;
    contact->session.spares_management =
        carried || (promised && mesh->now - contact->carried_at < RELAY_PATIENCE);
}

static void tend(struct link_mesh *mesh, bool eager) {
    int64_t delay = 0;
    LIST_EACH (contact, mesh->contacts) {
        check_on(contact);
        delay += eager ? 0 : ADVERT_DELAY_EACH;
    }
    if (mesh->lost_neighbour ||
        (mesh->gained_neighbour && mesh->now - mesh->advertised_at >= delay))
        advertise(mesh);
    LIST_EACH (contact, mesh->contacts) {
        if (contact->session.lost[0])
            continue;
        if (contact->adjacent && link_map_joins(&mesh->map, mesh->map.own, contact->node))
            contact->joined_at = mesh->now;
        tell_map(contact);
        link_relay_tend(contact);
        weigh_management(contact);
    }
}

void link_mesh_refresh(struct link_mesh *mesh) {
    tend(mesh, true);
}

#define EACH_LIVE(contact, mesh)                                                                   \
    LIST_EACH (contact, (mesh)->contacts)                                                          \
        if (!contact->session.lost[0])

static void excuse_absence(struct link_mesh *mesh) {
    EACH_LIVE (contact, mesh) {
        int64_t absence = mesh->now - contact->session.now;
        if (absence <= ABSENCE)
            continue;
        link_session_excuse(&contact->session, absence);
        link_liveness_excuse(contact, absence);
        contact->carried_at += absence;
        if (absence > SECOND) {
            mesh->slept = absence;
            mesh->woke_at = mesh->now;
        }
    }
}

bool link_mesh_turn(struct link_mesh *mesh, int64_t now, bool tick) {
    bool moved = false;
    uint64_t stamp = mesh->map.stamp;
    mesh->now = now = MAX(now, mesh->now);
    mesh->turns++;
    excuse_absence(mesh);
    EACH_LIVE (contact, mesh) {
        contact->transit_written = false;
        link_session_begin(&contact->session, now, tick);
    }
    /* A slot for each peer in turn, so that one peer's do not take the threads of the others. */
    for (bool more = true; more;) {
        more = false;
        EACH_LIVE (contact, mesh)
            more |= link_session_put(&contact->session);
    }
    EACH_LIVE (contact, mesh)
        link_session_flush(&contact->session, tick);
    EACH_LIVE (contact, mesh)
        link_session_receive(&contact->session, tick);
    EACH_LIVE (contact, mesh) {
        link_transit_tend(contact);
        link_relay_serve(contact);
    }
    EACH_LIVE (contact, mesh)
        link_session_settle(&contact->session, tick);
    if (tick || stamp != mesh->map.stamp)
        tend(mesh, false);
    EACH_LIVE (contact, mesh) {
        if (contact->transit_written)
            link_session_send(&contact->session, now, false);
        moved |= contact->session.moved;
        contact->session.moved = false;
        mesh->worked_at = MAX(mesh->worked_at, contact->session.worked_at);
    }
    return moved;
}
