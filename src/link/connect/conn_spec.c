#include "link/connect/conn_spec.h"

enum {
    /* Nominal, where a device does not say. */
    SHM_SPEED = 400000,
    LOOPBACK_SPEED = 24000,
    UNKNOWN_SPEED = 10000,
};

struct chooser {
    const struct link_peer_info *const *infos;
    struct link_choice *choice;
    bool rdma; /* which of the two kinds is being chosen */
};

/* What a NIC pair is like, taking the worse of its two ends. */
struct quality {
    enum fabric_role role;
    bool can_rdma, device_excluded, address_excluded, scoped, ambiguous;
};

static struct quality quality_of(const struct chooser *chooser, struct link_nic_pair nic_pair) {
    struct quality quality = {.can_rdma = link_nic_pair_is_direct(nic_pair)};
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_nic_pair_nic(chooser->infos, nic_pair, end);
        if (!nic)
            continue;
        const struct fabric_address *address = link_nic_pair_address(chooser->infos, nic_pair, end);
        /* A route through other hosts' kernels is no cable, so a relay comes before it. */
        quality.role =
            MAX(quality.role,
                link_nic_pair_is_direct(nic_pair) ? nic->role : MAX(nic->role, FABRIC_MANAGEMENT));
        quality.can_rdma &= nic->rdma_name[0] && address->gid_index != FABRIC_NO_GID;
        quality.device_excluded |= chooser->rdma ? nic->excluded_rdma : nic->excluded_tcp;
        quality.address_excluded |= chooser->rdma ? address->excluded_rdma : address->excluded_tcp;
        quality.scoped |= fabric_address_is_scoped(address);
        quality.ambiguous |= fabric_is_ambiguous(&chooser->infos[end]->fabric, address);
    }
    return quality;
}

/* Lower is better. A subnet that somebody gave to one device says more than a link-local address
 * does. One that several devices share says less: ARP may then swap them at any moment. */
static uint32_t rank_nic_pair(const struct chooser *chooser, struct link_nic_pair nic_pair) {
    struct quality quality = quality_of(chooser, nic_pair);
    uint32_t doubt = quality.scoped ? 1 : quality.ambiguous ? 2 : 0;
    return (uint32_t)quality.role << 20 | (uint32_t)quality.device_excluded << 19 |
           (uint32_t)quality.address_excluded << 18 | doubt << 16 |
           (uint32_t)nic_pair.nics[0] << 8 | nic_pair.nics[1];
}

static void sort(const struct chooser *chooser, struct link_nic_pairs *nic_pairs) {
    for (uint32_t i = 1; i < nic_pairs->count; i++) {
        struct link_nic_pair nic_pair = nic_pairs->items[i];
        uint32_t at = i;
        for (; at &&
               rank_nic_pair(chooser, nic_pairs->items[at - 1]) > rank_nic_pair(chooser, nic_pair);
             at--)
            nic_pairs->items[at] = nic_pairs->items[at - 1];
        nic_pairs->items[at] = nic_pair;
    }
}

static bool is_taken(const struct link_choice *choice, uint32_t from, uint32_t to,
                     struct link_nic_pair nic_pair) {
    for (uint32_t i = from; i < to; i++) {
        const uint8_t *nics = choice->specs[i].nic_pair.nics;
        if (nics[0] == nic_pair.nics[0] || nics[1] == nic_pair.nics[1])
            return true;
    }
    return false;
}

static struct link_conn_spec *add(const struct chooser *chooser,
                                  const struct link_nic_pairs *nic_pairs, uint32_t index) {
    struct link_nic_pair nic_pair = nic_pairs->items[index];
    struct link_conn_spec *spec = &chooser->choice->specs[chooser->choice->count++];
    *spec = (struct link_conn_spec){.nic_pair = nic_pair, .setup = nic_pair};
    for (uint32_t i = index + 1; i < nic_pairs->count && !spec->has_alternative; i++) {
        spec->alternative = nic_pairs->items[i];
        spec->has_alternative =
            link_nic_pair_is_direct(nic_pair) &&
            memcmp(nic_pair.nics, nic_pairs->items[i].nics, sizeof nic_pair.nics) == 0 &&
            (!chooser->rdma || quality_of(chooser, nic_pairs->items[i]).can_rdma);
    }
    return spec;
}

static void choose_rdma(struct chooser *chooser, const struct link_nic_pairs *cabled) {
    struct link_choice *choice = chooser->choice;
    struct link_nic_pairs nic_pairs = *cabled;
    bool overriding = false;
    chooser->rdma = true;
    link_nic_pairs_add_unproved(chooser->infos, &nic_pairs);
    sort(chooser, &nic_pairs);
    for (uint32_t i = 0; i < nic_pairs.count; i++) {
        struct quality quality = quality_of(chooser, nic_pairs.items[i]);
        if (!quality.can_rdma || is_taken(choice, 0, choice->count, nic_pairs.items[i]) ||
            (quality.device_excluded && choice->count && !overriding))
            continue;
        struct link_conn_spec *spec = add(chooser, &nic_pairs, i);
        spec->tier = LINK_RDMA;
        overriding |= quality.device_excluded;
    }
}

static enum link_tier socket_tier(const struct link_peer_info *const infos[2],
                                  enum fabric_role role) {
    if (infos[0]->rdma_only || infos[1]->rdma_only)
        return LINK_CONTROL_ONLY;
    if (role == FABRIC_DATA)
        return LINK_TCP;
    return infos[0]->spares_management || infos[1]->spares_management ? LINK_CONTROL_ONLY
                                                                      : LINK_MANAGEMENT;
}

static void choose_sockets(struct chooser *chooser, const struct link_nic_pairs *answered) {
    struct link_choice *choice = chooser->choice;
    struct link_nic_pairs nic_pairs = *answered;
    uint32_t first = choice->count;
    bool overriding = false;
    chooser->rdma = false;
    sort(chooser, &nic_pairs);
    for (uint32_t i = 0; i < nic_pairs.count; i++) {
        struct quality quality = quality_of(chooser, nic_pairs.items[i]);
        bool for_data = quality.role == FABRIC_DATA;
        overriding |= i == 0 && quality.device_excluded;
        bool is_unwanted = for_data && quality.device_excluded && !overriding;
        /* Beside RDMA its heartbeats tell a lost packet from a dead cable. */
        bool is_heartbeat_only = is_unwanted && is_taken(choice, 0, first, nic_pairs.items[i]);
        if (is_taken(choice, first, choice->count, nic_pairs.items[i]) ||
            (is_unwanted && !is_heartbeat_only))
            continue;
        struct link_conn_spec *spec = add(chooser, &nic_pairs, i);
        spec->tier =
            is_heartbeat_only ? LINK_CONTROL_ONLY : socket_tier(chooser->infos, quality.role);
        if (!for_data)
            break;
    }
}

static uint32_t speed_of(const struct link_peer_info *const infos[2],
                         struct link_nic_pair nic_pair) {
    uint32_t speed = UINT32_MAX;
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, end);
        if (nic)
            speed = MIN(speed, nic->speed ? nic->speed : UNKNOWN_SPEED);
    }
    return speed == UINT32_MAX ? LOOPBACK_SPEED : speed;
}

/* The lesser of what the two ends can spare. */
static uint32_t thread_count(const struct link_peer_info *const infos[2],
                             struct link_nic_pair nic_pair, uint32_t sharers) {
    uint32_t count = LINK_CONNS_MAX - 2 * FABRIC_NICS_MAX;
    for (int end = 0; end < 2; end++) {
        uint32_t usual =
            transport_tcp_usual_threads(infos[end]->cores, sharers, speed_of(infos, nic_pair));
        count = MIN(count, infos[end]->tcp_threads < 0 ? usual : (uint32_t)infos[end]->tcp_threads);
    }
    return count;
}

/* The same number on each NIC pair for data. */
static void add_streams(const struct link_peer_info *const infos[2], uint32_t sharers,
                        struct link_choice *choice) {
    uint32_t nic_pairs = 0;
    while (nic_pairs < choice->count && choice->specs[nic_pairs].tier == LINK_TCP)
        nic_pairs++;
    uint32_t count = nic_pairs ? thread_count(infos, choice->specs[0].nic_pair, sharers) : 0;
    for (uint32_t i = 0; count && i < nic_pairs; i++) {
        choice->specs[i].stream.threads = (uint8_t)count;
        choice->specs[i].stream.number = (uint8_t)i;
    }
    for (uint32_t i = 0; count && i < MAX(count / nic_pairs, 1) * nic_pairs; i++) {
        choice->specs[choice->count] = choice->specs[i % nic_pairs];
        choice->specs[choice->count].stream.number = (uint8_t)(nic_pairs + i);
        choice->specs[choice->count++].stream.for_bulk = true;
    }
}

void link_choose_conns(const struct link_peer_info *const infos[2],
                       const struct link_nic_pairs *answered, const struct link_nic_pairs *cabled,
                       uint32_t sharers, struct link_choice *choice) {
    struct chooser chooser = {infos, choice, false};
    *choice = (struct link_choice){0};
    if (!answered->count)
        return;
    if (link_peers_share_memory(infos[0], infos[1])) {
        struct link_conn_spec *spec = add(&chooser, answered, 0);
        spec->tier = LINK_SHM;
        return;
    }
    choose_rdma(&chooser, cabled);
    uint32_t first_socket = choice->count;
    choose_sockets(&chooser, answered);
    for (struct link_conn_spec *rdma = choice->specs; rdma < choice->specs + first_socket; rdma++) {
        if (!link_nic_pairs_have(answered, rdma->nic_pair))
            rdma->setup = choice->specs[first_socket].nic_pair;
        /* The management network, if there is one. */
        rdma->spare_setup = choice->specs[choice->count - 1].nic_pair;
    }
    if (sharers)
        add_streams(infos, sharers, choice);
}

struct link_traits link_conn_spec_traits(const struct link_peer_info *const infos[2],
                                         const struct link_conn_spec *spec, int own) {
    const struct fabric_nic *nic = link_nic_pair_nic(infos, spec->nic_pair, own);
    struct link_traits traits = {.tier = spec->tier, .speed = SHM_SPEED, .name = "SHM"};
    if (spec->tier == LINK_SHM)
        return traits;
    traits.speed = speed_of(infos, spec->nic_pair);
    if (link_nic_pair_is_direct(spec->nic_pair))
        traits.half = 1U + spec->nic_pair.nics[0];
    /* A device whose PCIe link is not known has one to itself. */
    traits.bus = !nic ? 0 : nic->bus ? nic->bus : UINT32_MAX - spec->nic_pair.nics[own];
    traits.bus_speed = nic ? nic->bus_speed : 0;
    traits.for_bulk = spec->stream.for_bulk;
    link_nic_pair_name(infos, spec->nic_pair, spec->tier == LINK_RDMA, own, traits.name,
                       sizeof traits.name);
    if (spec->roce_v1)
        base_append(traits.name, sizeof traits.name, " (RoCE v1)");
    return traits;
}

void link_conn_spec_encode(const struct link_conn_spec *spec, struct writer *writer) {
    put_u32(writer, spec->tier);
    put_u8(writer, spec->stream.threads);
    put_u8(writer, spec->stream.number);
    put_u8(writer, spec->stream.for_bulk);
    put_u32(writer, spec->packet_max);
    link_nic_pair_encode(spec->nic_pair, writer);
    link_nic_pair_encode(spec->setup, writer);
    put_u8(writer, spec->has_alternative);
    put_u8(writer, spec->roce_v1);
}

struct link_conn_spec link_conn_spec_decode(const struct link_peer_info *const infos[2],
                                            struct reader *reader) {
    struct link_conn_spec spec = {.tier = get_count(reader, LINK_CONTROL_ONLY)};
    spec.stream.threads = get_u8(reader);
    spec.stream.number = get_u8(reader);
    spec.stream.for_bulk = get_u8(reader);
    spec.packet_max = get_count(reader, LINK_PACKET_MAX);
    spec.nic_pair = link_nic_pair_decode(infos, reader);
    spec.setup = link_nic_pair_decode(infos, reader);
    spec.has_alternative = get_u8(reader);
    spec.roce_v1 = get_u8(reader);
    bool shm = spec.tier == LINK_SHM;
    reader->failed |= spec.tier == LINK_RELAY ||
                      shm != link_peers_share_memory(infos[0], infos[1]) ||
                      (spec.tier == LINK_RDMA && !link_nic_pair_is_direct(spec.nic_pair));
    return spec;
}
