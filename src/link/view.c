/* The graph that a group agrees on. Each rank tells all the others how it sees every rank, and
 * where two ranks differ about each other, all take the worse view. A view is:
 *
 *   u32  what the rank's devices move together
 *   for each rank: u8 tier, u8 whether it is fast TCP, u8 hops, u32 speed
 *   the rank config of its request */
#include "link/view.h"

#include "link/group.h"
#include "link/state.h"

enum { ENTRY_BYTES = 7 };

static size_t entry_at(uint32_t rank) {
    return sizeof(uint32_t) + (size_t)rank * ENTRY_BYTES;
}

size_t link_view_bytes(uint32_t size) {
    return entry_at(size) + LINK_RANK_CONFIG_BYTES;
}

/* Not by the streams that it has: that also depends on cores and on the process's other peers, and
 * the order of a sum must be the same on the next run. */
static bool is_fast(const struct link_session *session, uint32_t size) {
    LIST_EACH (path, session->paths) {
        if (path->chosen && transport_tcp_outruns_a_stream(path->traits.speed))
            return transport_tcp_suits_streams(size - 1);
    }
    return false;
}

static struct link_reach reach_by(const struct link_session *session, uint32_t size,
                                  uint32_t hops) {
    enum link_tier tier = session->tier < LINK_RELAY ? session->tier : LINK_MANAGEMENT;
    bool is_fast_tcp = tier == LINK_TCP && is_fast(session, size);
    return (struct link_reach){tier, is_fast_tcp, hops, link_session_speed(session)};
}

static struct link_reach see(const struct link_member *member, uint32_t size) {
    struct link_distance distance;
    if (!member->peer)
        return (struct link_reach){.tier = LINK_SHM};
    const struct link_contact *contact = &member->peer->contact;
    if (contact->session.tier < LINK_RELAY ||
        !link_map_find_distance(&contact->mesh->map, contact->node, &distance))
        return reach_by(&contact->session, size, 1);
    const struct link_contact *first = link_mesh_find(contact->mesh, distance.first);
    return reach_by(&(first ? first : contact)->session, size, distance.hops);
}

/* A port whose router may be a peer has a cable's speed to that peer. */
static bool may_carry_data(const struct fabric_nic *nic) {
    return nic->role == FABRIC_DATA || nic->has_router;
}

/* Devices that share a PCIe link get no more than it carries. */
static uint32_t fabric_speed(const struct fabric *fabric) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < fabric->count; i++) {
        const struct fabric_nic *nic = &fabric->nics[i];
        uint64_t together = 0;
        for (uint32_t j = 0; j < fabric->count; j++)
            if (may_carry_data(&fabric->nics[j]) &&
                (j == i || (nic->bus && fabric->nics[j].bus == nic->bus)))
                together += fabric->nics[j].speed;
        if (may_carry_data(nic))
            total += nic->bus_speed && together > nic->bus_speed
                         ? (uint64_t)nic->speed * nic->bus_speed / together
                         : nic->speed;
    }
    return (uint32_t)MIN(total, UINT32_MAX);
}

bool link_view_make(struct link_group *group) {
    BASE_ASSERT(link_lock_is_held());
    size_t size = link_view_bytes(group->request.size);
    struct writer view = writer_on(queue_extend(&group->view, size), size);
    if (!view.bytes)
        return false;
    put_u32(&view, fabric_speed(&link_self()->fabric));
    for (uint32_t rank = 0; rank < group->request.size; rank++) {
        struct link_reach reach = see(&group->members[rank], group->request.size);
        put_u8(&view, (uint8_t)reach.tier);
        put_u8(&view, reach.is_fast_tcp);
        put_u8(&view, (uint8_t)reach.hops);
        put_u32(&view, reach.speed);
    }
    put_bytes(&view, group->request.rank_config, LINK_RANK_CONFIG_BYTES);
    return true;
}

/* A hello that is whole no longer changes, so this needs no lock. */
static struct reader view_of(const struct link_group *group, uint32_t rank) {
    const struct link_pair *pair = group->members[rank].pair;
    return reader_on(pair ? queue_front(&pair->hello) + LINK_VIEW_AT : queue_front(&group->view),
                     link_view_bytes(group->request.size));
}

static struct link_reach seen_by(const struct link_group *group, uint32_t rank, uint32_t other) {
    struct reader view = view_of(group, rank);
    get_view(&view, entry_at(other));
    uint8_t tier = get_u8(&view);
    bool is_fast_tcp = get_u8(&view);
    uint8_t hops = get_u8(&view);
    return (struct link_reach){tier < LINK_RELAY ? tier : LINK_MANAGEMENT, is_fast_tcp,
                               MAX(hops, 1), get_u32(&view)};
}

static bool is_slow_tcp(struct link_reach reach) {
    return reach.tier == LINK_TCP && !reach.is_fast_tcp;
}

struct link_reach link_group_reach(const struct link_group *group, uint32_t a, uint32_t b) {
    struct link_reach there = seen_by(group, a, b);
    struct link_reach back = seen_by(group, b, a);
    enum link_tier tier = MAX(there.tier, back.tier);
    bool is_fast_tcp = tier == LINK_TCP && !is_slow_tcp(there) && !is_slow_tcp(back);
    return (struct link_reach){tier, is_fast_tcp, MAX(there.hops, back.hops),
                               MAX(MIN(there.speed, back.speed), 1)};
}

uint32_t link_group_speed(const struct link_group *group, uint32_t rank) {
    struct reader view = view_of(group, rank);
    return get_u32(&view);
}

struct reader link_group_rank_config(const struct link_group *group, uint32_t rank) {
    struct reader view = view_of(group, rank);
    get_view(&view, entry_at(group->request.size));
    return view;
}
