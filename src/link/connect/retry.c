/* What follows a failed attempt at a way. One that has worked is simply made again. One that never
 * has holds up an init, so it gets a second attempt, at other addresses if it can, and is then
 * given up. */
#include "link/connect/connect.h"

#define RETRY_FIRST (10 * MILLISECOND)
#define RETRY_LONGEST (400 * MILLISECOND)
/* For RDMA that has been given up. An attempt can block the control thread for a second. */
#define ROUND_FIRST SECOND
#define ROUND_LONGEST (60 * SECOND)

enum { CALLS_MAX = 3 }; /* that ARP may break before the way is given up */

static bool is_dialled_from_here(const struct link_way *way) {
    return link_contact_is_dialled_from_here(&way->peer->contact);
}

/* RoCE v1 has no congestion notices, so it is only the way round ARP where IPv6 is off. */
static bool can_turn_to_v1(const struct link_way *way) {
    const struct link_recipe *recipe = &way->recipe;
    const struct link_card *cards[2];
    link_peer_cards(way->peer, cards);
    return recipe->tier == LINK_RDMA && !recipe->roce_v1 && !way->v1_failed &&
           fabric_address_is_v4(link_route_address(cards, recipe->route, 0)) &&
           link_route_nic(cards, recipe->route, 0)->has_roce_v1 &&
           link_route_nic(cards, recipe->route, 1)->has_roce_v1;
}

bool link_way_has_alternative(const struct link_way *way) {
    return is_dialled_from_here(way) && (way->recipe.has_alternative || can_turn_to_v1(way));
}

bool link_way_try_alternative(struct link_way *way) {
    struct link_recipe *recipe = &way->recipe;
    if (!link_way_has_alternative(way))
        return false;
    link_lock();
    if (!recipe->has_alternative) {
        recipe->roce_v1 = true;
    } else {
        if (memcmp(&recipe->call, &recipe->route, sizeof recipe->call) == 0)
            recipe->call = recipe->alternative;
        recipe->route = recipe->alternative;
        recipe->has_alternative = false;
    }
    link_unlock();
    return true;
}

bool link_way_is_retried(const struct link_way *way) {
    return way->given_up && way->recipe.tier == LINK_RDMA && is_dialled_from_here(way) &&
           way->peer->contact.session.ever_heard;
}

/* The two calls take turns, so that a path can be mended by whichever works. */
static bool try_spare_call(struct link_way *way) {
    struct link_recipe *recipe = &way->recipe;
    const struct link_card *cards[2];
    link_peer_cards(way->peer, cards);
    if (recipe->tier != LINK_RDMA || !is_dialled_from_here(way) ||
        (!link_route_is_at_arps_mercy(cards, recipe->call) &&
         !link_route_is_at_arps_mercy(cards, recipe->spare_call)))
        return false;
    struct link_route failed = recipe->call;
    recipe->call = recipe->spare_call;
    recipe->spare_call = failed;
    return true;
}

static bool has_another_attempt(struct link_way *way, enum link_failure failure) {
    if (failure != LINK_PATH_UNHEARD) {
        /* Connecting a queue pair fails if one request of ARP's is lost. */
        bool may_be_chance = failure == LINK_SETUP_FAILED && way->recipe.tier == LINK_RDMA &&
                             is_dialled_from_here(way) && !way->failures;
        return (way->recipe.has_alternative && link_way_try_alternative(way)) || may_be_chance;
    }
    if (link_way_try_alternative(way))
        return true;
    /* From here on the two versions take turns. */
    way->v1_failed = way->recipe.roce_v1;
    way->recipe.roce_v1 = false;
    return false;
}

void link_way_fail(struct link_way *way, enum link_failure failure, const char *why) {
    int64_t delay = MIN(RETRY_FIRST << MIN(way->failures, 10), RETRY_LONGEST);
    link_lock();
    bool has_spare =
        failure == LINK_CALL_FAILED && try_spare_call(way) && way->failures < CALLS_MAX;
    if (!way->worked) {
        base_format(way->why, sizeof way->why, "%s", why);
        base_format(way->peer->trouble, sizeof way->peer->trouble, "%s", why);
        way->drops_packets = failure == LINK_PATH_UNHEARD;
        if (!has_spare && !has_another_attempt(way, failure)) {
            way->given_up = true;
            delay = MIN(ROUND_FIRST << MIN(way->rounds, 10), ROUND_LONGEST);
            way->rounds++;
        }
    }
    way->retry_at = base_now() + delay;
    way->failures++;
    way->strikes = 0;
    link_unlock();
}
