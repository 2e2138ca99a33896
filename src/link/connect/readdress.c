/* A spec names its addresses by their places, and a new address takes the place of one that has
 * gone. So the addresses that worked are kept, and looked for again. */
#include "link/connect/readdress.h"

/* A port that flaps gets its addresses back one at a time, and the first may be the worst. */
#define STAND_IN_AFTER (3 * SECOND)

static bool find_proven(const struct link_addressing *addressing,
                        const struct link_peer_info *const infos[2], struct link_nic_pair *found) {
    struct link_nic_pairs all;
    link_nic_pairs_of_devices(infos, *found, true, &all);
    for (uint32_t i = 0; i < all.count; i++) {
        bool matches = true;
        for (int end = 0; end < 2; end++)
            matches &= memcmp(link_nic_pair_address(infos, all.items[i], end)->bytes,
                              addressing->proven[end].bytes, sizeof addressing->proven->bytes) == 0;
        if (matches) {
            *found = all.items[i];
            return true;
        }
    }
    return false;
}

static struct link_nic_pair choose_again(struct link_addressing *addressing,
                                         const struct link_peer_info *const infos[2],
                                         const struct link_conn_spec *spec, int64_t now) {
    struct link_nic_pair nic_pair = spec->nic_pair;
    if (find_proven(addressing, infos, &nic_pair)) {
        addressing->gone_at = 0;
        return nic_pair;
    }
    if (!addressing->gone_at) {
        addressing->gone_at = now;
        addressing->stand_ins = 0;
    }
    if (now - addressing->gone_at < STAND_IN_AFTER)
        return nic_pair;
    bool was_routed = !fabric_address_on_link(&addressing->proven[0], &addressing->proven[1]);
    return link_conn_spec_stand_in(infos, spec, was_routed, addressing->stand_ins++);
}

struct link_nic_pair link_addressing_choose(struct link_addressing *addressing,
                                            const struct link_peer_info *const infos[2],
                                            const struct link_conn_spec *spec, int64_t now) {
    if (!link_nic_pair_is_direct(spec->nic_pair))
        return spec->nic_pair;
    struct link_nic_pair nic_pair =
        addressing->has_worked ? choose_again(addressing, infos, spec, now) : spec->nic_pair;
    for (int end = 0; end < 2; end++)
        addressing->dialled[end] = *link_nic_pair_address(infos, nic_pair, end);
    return nic_pair;
}

void link_addressing_prove(struct link_addressing *addressing) {
    memcpy(addressing->proven, addressing->dialled, sizeof addressing->proven);
    addressing->has_worked = true;
    addressing->gone_at = 0;
}
