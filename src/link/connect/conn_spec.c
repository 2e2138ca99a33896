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
    bool can_rdma, device_excluded, address_excluded, scoped, ambiguous, routed;
    bool banned; /* excluded by name, which is never overridden */
    bool barred; /* excluded and off the fabric, where no setting is overridden */
};

static bool leaves_fabric(const struct link_peer_info *const infos[2],
                          struct link_nic_pair nic_pair) {
    bool is_loopback = !link_nic_pair_nic(infos, nic_pair, 1);
    return !is_loopback && !link_nic_pair_is_on_fabric(infos, nic_pair);
}

static bool both_trust_their_lan(const struct link_peer_info *const infos[2]) {
    return infos[0]->trusts_lan && infos[1]->trusts_lan;
}

bool link_nic_pair_is_banned(const struct link_peer_info *const infos[2],
                             struct link_nic_pair nic_pair, int end, bool rdma) {
    const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, end);
    return nic && (rdma ? nic->excluded_rdma && infos[end]->fabric.bans_rdma
                        : nic->excluded_tcp && infos[end]->fabric.bans_tcp);
}

bool link_nic_pair_exposes_rdma(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair) {
    return infos[0]->namespace != infos[1]->namespace && leaves_fabric(infos, nic_pair) &&
           !both_trust_their_lan(infos);
}

bool link_conn_spec_leaves_fabric(const struct link_peer_info *const infos[2],
                                  const struct link_conn_spec *spec) {
    return spec->tier >= LINK_TCP && leaves_fabric(infos, spec->nic_pair);
}

bool link_conn_spec_is_sealed(const struct link_peer_info *const infos[2],
                              const struct link_conn_spec *spec) {
    /* Nothing keeps a routed socket off the default route, once its own has gone. */
    bool is_routed = spec->tier >= LINK_TCP && link_nic_pair_is_routed(infos, spec->nic_pair);
    return (link_conn_spec_leaves_fabric(infos, spec) || is_routed) && !both_trust_their_lan(infos);
}

static struct quality quality_of(const struct chooser *chooser, struct link_nic_pair nic_pair) {
    struct quality quality = {.can_rdma = link_nic_pair_is_direct(nic_pair) &&
                                          !link_nic_pair_exposes_rdma(chooser->infos, nic_pair),
                              .routed = link_nic_pair_is_routed(chooser->infos, nic_pair)};
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_nic_pair_nic(chooser->infos, nic_pair, end);
        if (!nic)
            continue;
        const struct fabric_address *address = link_nic_pair_address(chooser->infos, nic_pair, end);
        /* A route through other hosts' kernels is no cable, so a relay comes before it. */
        quality.role = link_nic_pair_is_direct(nic_pair)
                           ? link_nic_pair_role(chooser->infos, nic_pair)
                           : MAX(nic->role, FABRIC_MANAGEMENT);
        quality.can_rdma &= nic->rdma_name[0] && address->gid_index != FABRIC_NO_GID;
        quality.device_excluded |= chooser->rdma ? nic->excluded_rdma : nic->excluded_tcp;
        quality.banned |= link_nic_pair_is_banned(chooser->infos, nic_pair, end, chooser->rdma);
        quality.address_excluded |= chooser->rdma ? address->excluded_rdma : address->excluded_tcp;
        quality.scoped |= fabric_address_is_scoped(address);
        quality.ambiguous |= fabric_is_ambiguous(&chooser->infos[end]->fabric, address);
    }
    if (!chooser->rdma && leaves_fabric(chooser->infos, nic_pair))
        quality.barred = quality.device_excluded;
    if (quality.barred)
        quality.role = FABRIC_LAST_RESORT;
    return quality;
}

/* Lower is better. A subnet that somebody gave to one device says more than a link-local address
 * does. One that several devices share says less: ARP may then swap them at any moment. A
 * router comes last. */
static uint32_t rank_nic_pair(const struct chooser *chooser, struct link_nic_pair nic_pair) {
    struct quality quality = quality_of(chooser, nic_pair);
    uint32_t doubt = quality.routed ? 3 : quality.scoped ? 1 : quality.ambiguous ? 2 : 0;
    return (uint32_t)quality.role << 20 | (quality.device_excluded ? 1U << 19 : 0) |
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

bool link_choice_takes(const struct link_choice *choice, bool rdma, struct link_nic_pair nic_pair) {
    bool has_been_used[2] = {false, false};
    for (const struct link_conn_spec *spec = choice->specs; spec < choice->specs + choice->count;
         spec++) {
        for (int end = 0; end < 2 && (spec->tier == LINK_RDMA) == rdma; end++) {
            if (spec->nic_pair.nics[end] != nic_pair.nics[end])
                continue;
            if (!spec->is_out)
                return true;
            has_been_used[end] = true;
        }
    }
    return has_been_used[0] && has_been_used[1];
}

/* Whether a conn of the kind being chosen has a role up to `worst`, on devices that are allowed. */
static bool has_an_allowed_conn(const struct chooser *chooser, enum fabric_role worst) {
    for (uint32_t i = 0; i < chooser->choice->count; i++) {
        const struct link_conn_spec *spec = &chooser->choice->specs[i];
        struct quality quality = quality_of(chooser, spec->nic_pair);
        if ((spec->tier == LINK_RDMA) == chooser->rdma && quality.role <= worst &&
            !quality.device_excluded)
            return true;
    }
    return false;
}

/* The latest, which is the best. */
static const struct link_conn_spec *find_standby(const struct chooser *chooser) {
    for (uint32_t i = chooser->choice->count; i-- > 0;) {
        const struct link_conn_spec *spec = &chooser->choice->specs[i];
        if (spec->tier != LINK_RDMA && quality_of(chooser, spec->nic_pair).role != FABRIC_DATA)
            return spec;
    }
    return NULL;
}

bool link_choice_has_standby(const struct link_peer_info *const infos[2],
                             struct link_choice *choice) {
    return find_standby(&(struct chooser){infos, choice, false});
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
    chooser->rdma = true;
    link_nic_pairs_add_unproved(chooser->infos, &nic_pairs);
    sort(chooser, &nic_pairs);
    for (uint32_t i = 0; i < nic_pairs.count && choice->count < LINK_CONNS_MAX; i++) {
        struct quality quality = quality_of(chooser, nic_pairs.items[i]);
        if (!quality.can_rdma || quality.banned ||
            link_choice_takes(choice, true, nic_pairs.items[i]) ||
            (quality.device_excluded && has_an_allowed_conn(chooser, FABRIC_LAST_RESORT)))
            continue;
        struct link_conn_spec *spec = add(chooser, &nic_pairs, i);
        spec->tier = LINK_RDMA;
    }
}

static enum link_tier socket_tier(const struct link_peer_info *const infos[2],
                                  enum fabric_role role) {
    if (role == FABRIC_DATA)
        return LINK_TCP;
    return infos[0]->spares_management || infos[1]->spares_management ? LINK_CONTROL_ONLY
                                                                      : LINK_MANAGEMENT;
}

static void choose_sockets(struct chooser *chooser, const struct link_nic_pairs *answered) {
    struct link_choice *choice = chooser->choice;
    struct link_nic_pairs nic_pairs = *answered;
    chooser->rdma = false;
    sort(chooser, &nic_pairs);
    for (uint32_t i = 0; i < nic_pairs.count && choice->count < LINK_CONNS_MAX; i++) {
        struct quality quality = quality_of(chooser, nic_pairs.items[i]);
        bool for_data = quality.role == FABRIC_DATA;
        bool is_unwanted =
            for_data && quality.device_excluded && has_an_allowed_conn(chooser, FABRIC_DATA);
        /* Beside RDMA its heartbeats tell a lost packet from a dead cable. */
        bool is_heartbeat_only = is_unwanted && link_choice_takes(choice, true, nic_pairs.items[i]);
        /* A standby that may carry no data does not keep out one that answers later, and may. */
        const struct link_conn_spec *standby = find_standby(chooser);
        bool is_spare = !for_data && standby &&
                        (quality.barred || !quality_of(chooser, standby->nic_pair).barred);
        is_heartbeat_only |= quality.barred || (quality.banned && !is_unwanted);
        if (link_choice_takes(choice, false, nic_pairs.items[i]) ||
            (is_unwanted && !is_heartbeat_only) || is_spare)
            continue;
        struct link_conn_spec *spec = add(chooser, &nic_pairs, i);
        spec->tier =
            is_heartbeat_only ? LINK_CONTROL_ONLY : socket_tier(chooser->infos, quality.role);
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

/* The same number on each NIC pair for data. The specs from `first` on are new. */
static void add_streams(const struct link_peer_info *const infos[2], uint32_t sharers,
                        uint32_t first, struct link_choice *choice) {
    struct link_conn_spec *added[LINK_CONNS_MAX];
    const struct link_conn_spec *earlier = NULL;
    uint32_t count = 0;
    uint32_t streams = 0; /* that the earlier specs have, bulk or not */
    uint32_t for_bulk = 0;
    for (struct link_conn_spec *spec = choice->specs; spec < choice->specs + choice->count;
         spec++) {
        if (spec->tier == LINK_RDMA && !earlier && !choice->rdma_rests)
            sharers = 0;
        if (spec->tier == LINK_TCP && spec >= choice->specs + first) {
            added[count++] = spec;
        } else if (spec->tier == LINK_TCP) {
            earlier = spec;
            streams++;
            for_bulk += spec->stream.for_bulk;
        }
    }
    uint32_t threads = earlier            ? earlier->stream.threads
                       : count && sharers ? thread_count(infos, added[0]->nic_pair, sharers)
                                          : 0;
    if (!threads || !count)
        return;
    uint32_t each = earlier ? for_bulk / MAX(streams - for_bulk, 1) : MAX(threads / count, 1);
    for (uint32_t i = 0; i < count; i++)
        added[i]->stream =
            (struct transport_tcp_stream){(uint8_t)threads, (uint8_t)streams++, false};
    for (uint32_t i = 0; i < each * count && choice->count < LINK_CONNS_MAX; i++) {
        struct link_conn_spec *spec = &choice->specs[choice->count++];
        *spec = *added[i % count];
        spec->stream.number = (uint8_t)streams++;
        spec->stream.for_bulk = true;
    }
}

/* An RDMA conn's handshake takes TCP, between its own devices if those have answered. */
static void choose_setup(const struct chooser *chooser, const struct link_nic_pairs *answered,
                         struct link_conn_spec *rdma) {
    const struct link_choice *choice = chooser->choice;
    const struct link_conn_spec *standby = find_standby(chooser);
    const struct link_conn_spec *first = NULL;
    for (const struct link_conn_spec *spec = choice->specs; spec < choice->specs + choice->count;
         spec++) {
        if (spec->tier == LINK_RDMA)
            continue;
        first = first ? first : spec;
        rdma->spare_setup = standby ? standby->nic_pair : spec->nic_pair;
    }
    if (first && !link_nic_pairs_have(answered, rdma->nic_pair))
        rdma->setup = first->nic_pair;
}

void link_choose_conns(const struct link_peer_info *const infos[2],
                       const struct link_nic_pairs *answered, const struct link_nic_pairs *cabled,
                       uint32_t sharers, struct link_choice *choice) {
    struct chooser chooser = {infos, choice, false};
    uint32_t first = choice->count;
    if (!answered->count)
        return;
    if (link_peers_share_memory(infos[0], infos[1])) {
        if (!first)
            add(&chooser, answered, 0)->tier = LINK_SHM;
        return;
    }
    choose_rdma(&chooser, cabled);
    uint32_t first_socket = choice->count;
    choose_sockets(&chooser, answered);
    for (uint32_t i = first; i < first_socket; i++)
        choose_setup(&chooser, answered, &choice->specs[i]);
    add_streams(infos, sharers, first, choice);
}

struct link_nic_pair link_conn_spec_stand_in(const struct link_peer_info *const infos[2],
                                             const struct link_conn_spec *spec, bool with_routed,
                                             uint32_t turn) {
    const struct chooser chooser = {infos, NULL, spec->tier == LINK_RDMA};
    struct link_nic_pairs all;
    struct link_nic_pairs fit = {0};
    link_nic_pairs_of_devices(infos, spec->nic_pair, with_routed, &all);
    for (uint32_t i = 0; i < all.count; i++)
        if (!chooser.rdma || quality_of(&chooser, all.items[i]).can_rdma)
            link_nic_pairs_add(&fit, all.items[i]);
    sort(&chooser, &fit);
    return fit.count ? fit.items[turn % fit.count] : spec->nic_pair;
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
    put_u8(writer, spec->traffic_class);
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
    spec.traffic_class = get_u8(reader);
    bool shm = spec.tier == LINK_SHM;
    reader->failed |= spec.tier == LINK_RELAY ||
                      shm != link_peers_share_memory(infos[0], infos[1]) ||
                      (spec.tier == LINK_RDMA && !link_nic_pair_is_direct(spec.nic_pair));
    return spec;
}
