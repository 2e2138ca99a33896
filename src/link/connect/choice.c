#include "link/connect/choice.h"

enum {
    /* Nominal, where a device does not say. */
    SHM_SPEED = 400000,
    LOOPBACK_SPEED = 24000,
    UNKNOWN_SPEED = 10000,
};

struct chooser {
    const struct link_card *const *cards;
    struct link_choice *choice;
    bool rdma; /* which of the two kinds is being chosen */
};

/* What a route is like, taking the worse of its two ends. */
struct merits {
    enum fabric_role role;
    bool can_rdma, device_excluded, address_excluded, scoped, ambiguous;
};

static struct merits merits_of(const struct chooser *chooser, struct link_route route) {
    struct merits merits = {.can_rdma = link_route_is_direct(route)};
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_route_nic(chooser->cards, route, end);
        if (!nic)
            continue;
        const struct fabric_address *address = link_route_address(chooser->cards, route, end);
        /* A route through other hosts' kernels is no cable, so a relay comes before it. */
        merits.role =
            MAX(merits.role,
                link_route_is_direct(route) ? nic->role : MAX(nic->role, FABRIC_MANAGEMENT));
        merits.can_rdma &= nic->rdma_name[0] && address->gid_index != FABRIC_NO_GID;
        merits.device_excluded |= chooser->rdma ? nic->excluded_rdma : nic->excluded_tcp;
        merits.address_excluded |= chooser->rdma ? address->excluded_rdma : address->excluded_tcp;
        merits.scoped |= fabric_address_is_scoped(address);
        merits.ambiguous |= fabric_is_ambiguous(&chooser->cards[end]->fabric, address);
    }
    return merits;
}

/* Lower is better. A subnet that somebody gave to one device says more than a link-local address
 * does. One that several devices share says less: ARP may then swap them at any moment. */
static uint32_t rank_route(const struct chooser *chooser, struct link_route route) {
    struct merits merits = merits_of(chooser, route);
    uint32_t doubt = merits.scoped ? 1 : merits.ambiguous ? 2 : 0;
    return (uint32_t)merits.role << 20 | (uint32_t)merits.device_excluded << 19 |
           (uint32_t)merits.address_excluded << 18 | doubt << 16 | (uint32_t)route.nics[0] << 8 |
           route.nics[1];
}

static void sort(const struct chooser *chooser, struct link_routes *routes) {
    for (uint32_t i = 1; i < routes->count; i++) {
        struct link_route route = routes->items[i];
        uint32_t at = i;
        for (; at && rank_route(chooser, routes->items[at - 1]) > rank_route(chooser, route); at--)
            routes->items[at] = routes->items[at - 1];
        routes->items[at] = route;
    }
}

static bool is_taken(const struct link_choice *choice, uint32_t from, uint32_t to,
                     struct link_route route) {
    for (uint32_t i = from; i < to; i++) {
        const uint8_t *nics = choice->recipes[i].route.nics;
        if (nics[0] == route.nics[0] || nics[1] == route.nics[1])
            return true;
    }
    return false;
}

static struct link_recipe *add(const struct chooser *chooser, const struct link_routes *routes,
                               uint32_t index) {
    struct link_route route = routes->items[index];
    struct link_recipe *recipe = &chooser->choice->recipes[chooser->choice->count++];
    *recipe = (struct link_recipe){.route = route, .call = route};
    for (uint32_t i = index + 1; i < routes->count && !recipe->has_alternative; i++) {
        recipe->alternative = routes->items[i];
        recipe->has_alternative =
            link_route_is_direct(route) &&
            memcmp(route.nics, routes->items[i].nics, sizeof route.nics) == 0 &&
            (!chooser->rdma || merits_of(chooser, routes->items[i]).can_rdma);
    }
    return recipe;
}

static void choose_rdma(struct chooser *chooser, const struct link_routes *cabled) {
    struct link_choice *choice = chooser->choice;
    struct link_routes routes = *cabled;
    bool overriding = false;
    chooser->rdma = true;
    link_routes_add_unproved(chooser->cards, &routes);
    sort(chooser, &routes);
    for (uint32_t i = 0; i < routes.count; i++) {
        struct merits merits = merits_of(chooser, routes.items[i]);
        if (!merits.can_rdma || is_taken(choice, 0, choice->count, routes.items[i]) ||
            (merits.device_excluded && choice->count && !overriding))
            continue;
        struct link_recipe *recipe = add(chooser, &routes, i);
        recipe->tier = LINK_RDMA;
        overriding |= merits.device_excluded;
    }
}

static enum link_tier socket_tier(const struct link_card *const cards[2], enum fabric_role role) {
    if (cards[0]->rdma_only || cards[1]->rdma_only)
        return LINK_CONTROL_ONLY;
    if (role == FABRIC_DATA)
        return LINK_TCP;
    return cards[0]->spares_management || cards[1]->spares_management ? LINK_CONTROL_ONLY
                                                                      : LINK_MANAGEMENT;
}

static void choose_sockets(struct chooser *chooser, const struct link_routes *answered) {
    struct link_choice *choice = chooser->choice;
    struct link_routes routes = *answered;
    uint32_t first = choice->count;
    bool overriding = false;
    chooser->rdma = false;
    sort(chooser, &routes);
    for (uint32_t i = 0; i < routes.count; i++) {
        struct merits merits = merits_of(chooser, routes.items[i]);
        bool for_data = merits.role == FABRIC_DATA;
        overriding |= i == 0 && merits.device_excluded;
        bool is_unwanted = for_data && merits.device_excluded && !overriding;
        /* Beside RDMA its heartbeats tell a lost packet from a dead cable. */
        bool is_witness = is_unwanted && is_taken(choice, 0, first, routes.items[i]);
        if (is_taken(choice, first, choice->count, routes.items[i]) || (is_unwanted && !is_witness))
            continue;
        struct link_recipe *recipe = add(chooser, &routes, i);
        recipe->tier = is_witness ? LINK_CONTROL_ONLY : socket_tier(chooser->cards, merits.role);
        if (!for_data)
            break;
    }
}

static uint32_t speed_of(const struct link_card *const cards[2], struct link_route route) {
    uint32_t speed = UINT32_MAX;
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_route_nic(cards, route, end);
        if (nic)
            speed = MIN(speed, nic->speed ? nic->speed : UNKNOWN_SPEED);
    }
    return speed == UINT32_MAX ? LOOPBACK_SPEED : speed;
}

/* The lesser of what the two ends can spare. */
static uint32_t thread_count(const struct link_card *const cards[2], struct link_route route,
                             uint32_t sharers) {
    uint32_t count = LINK_RECIPES_MAX - 2 * FABRIC_NICS_MAX;
    for (int end = 0; end < 2; end++) {
        uint32_t usual =
            transport_tcp_usual_threads(cards[end]->cores, sharers, speed_of(cards, route));
        count = MIN(count, cards[end]->tcp_threads < 0 ? usual : (uint32_t)cards[end]->tcp_threads);
    }
    return count;
}

/* The same number on each route for data. */
static void add_streams(const struct link_card *const cards[2], uint32_t sharers,
                        struct link_choice *choice) {
    uint32_t routes = 0;
    while (routes < choice->count && choice->recipes[routes].tier == LINK_TCP)
        routes++;
    uint32_t count = routes ? thread_count(cards, choice->recipes[0].route, sharers) : 0;
    for (uint32_t i = 0; count && i < routes; i++) {
        choice->recipes[i].stream.threads = (uint8_t)count;
        choice->recipes[i].stream.number = (uint8_t)i;
    }
    for (uint32_t i = 0; count && i < MAX(count / routes, 1) * routes; i++) {
        choice->recipes[choice->count] = choice->recipes[i % routes];
        choice->recipes[choice->count].stream.number = (uint8_t)(routes + i);
        choice->recipes[choice->count++].stream.for_bulk = true;
    }
}

void link_choose(const struct link_card *const cards[2], const struct link_routes *answered,
                 const struct link_routes *cabled, uint32_t sharers, struct link_choice *choice) {
    struct chooser chooser = {cards, choice, false};
    *choice = (struct link_choice){0};
    if (!answered->count)
        return;
    if (link_cards_share_memory(cards[0], cards[1])) {
        struct link_recipe *recipe = add(&chooser, answered, 0);
        recipe->tier = LINK_SHM;
        return;
    }
    choose_rdma(&chooser, cabled);
    uint32_t first_socket = choice->count;
    choose_sockets(&chooser, answered);
    for (struct link_recipe *rdma = choice->recipes; rdma < choice->recipes + first_socket;
         rdma++) {
        if (!link_routes_have(answered, rdma->route))
            rdma->call = choice->recipes[first_socket].route;
        /* The management network, if there is one. */
        rdma->spare_call = choice->recipes[choice->count - 1].route;
    }
    if (sharers)
        add_streams(cards, sharers, choice);
}

struct link_traits link_recipe_traits(const struct link_card *const cards[2],
                                      const struct link_recipe *recipe, int own) {
    const struct fabric_nic *nic = link_route_nic(cards, recipe->route, own);
    struct link_traits traits = {.tier = recipe->tier, .speed = SHM_SPEED, .name = "SHM"};
    if (recipe->tier == LINK_SHM)
        return traits;
    traits.speed = speed_of(cards, recipe->route);
    if (link_route_is_direct(recipe->route))
        traits.half = 1U + recipe->route.nics[0];
    /* A device whose PCIe link is not known has one to itself. */
    traits.bus = !nic ? 0 : nic->bus ? nic->bus : UINT32_MAX - recipe->route.nics[own];
    traits.bus_speed = nic ? nic->bus_speed : 0;
    traits.for_bulk = recipe->stream.for_bulk;
    link_route_name(cards, recipe->route, recipe->tier == LINK_RDMA, own, traits.name,
                    sizeof traits.name);
    if (recipe->roce_v1)
        base_append(traits.name, sizeof traits.name, " (RoCE v1)");
    return traits;
}

void link_recipe_encode(const struct link_recipe *recipe, struct writer *writer) {
    put_u32(writer, recipe->tier);
    put_u8(writer, recipe->stream.threads);
    put_u8(writer, recipe->stream.number);
    put_u8(writer, recipe->stream.for_bulk);
    put_u32(writer, recipe->packet_max);
    link_route_encode(recipe->route, writer);
    link_route_encode(recipe->call, writer);
    put_u8(writer, recipe->has_alternative);
    put_u8(writer, recipe->roce_v1);
}

struct link_recipe link_recipe_decode(const struct link_card *const cards[2],
                                      struct reader *reader) {
    struct link_recipe recipe = {.tier = get_count(reader, LINK_CONTROL_ONLY)};
    recipe.stream.threads = get_u8(reader);
    recipe.stream.number = get_u8(reader);
    recipe.stream.for_bulk = get_u8(reader);
    recipe.packet_max = get_count(reader, LINK_PACKET_MAX);
    recipe.route = link_route_decode(cards, reader);
    recipe.call = link_route_decode(cards, reader);
    recipe.has_alternative = get_u8(reader);
    recipe.roce_v1 = get_u8(reader);
    bool shm = recipe.tier == LINK_SHM;
    reader->failed |= recipe.tier == LINK_RELAY ||
                      shm != link_cards_share_memory(cards[0], cards[1]) ||
                      (recipe.tier == LINK_RDMA && !link_route_is_direct(recipe.route));
    return recipe;
}
