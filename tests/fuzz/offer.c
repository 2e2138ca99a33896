/* An offer of a path, with its recipe, as far as the answering end goes before it opens anything.
 */
#include "link/connect/answer.c" /* NOLINT(bugprone-suspicious-include): for its static decoder */

#include "fuzz.h"

bool fuzz_offer(struct reader *input) {
    static struct offer offer;
    const struct link_card *cards[2] = {&offer.caller, &link_engine.card};
    fuzz_make_card(2, &link_engine.card);
    if (!read_offer(input, &offer))
        return false;
    (void)link_recipe_traits(cards, &offer.recipe, 1);
    (void)link_route_place(cards, offer.recipe.call, 1);
    if (offer.recipe.tier == LINK_RDMA)
        FUZZ_CHECK(link_route_address(cards, offer.recipe.route, 1)->prefix);
    return true;
}

void fuzz_offer_seed(uint32_t number, struct writer *seed) {
    static struct link_card caller, callee;
    const struct link_card *cards[2] = {&caller, &callee};
    struct link_routes routes;
    struct link_choice choice;
    fuzz_make_card(1, &caller);
    fuzz_make_card(2, &callee);
    link_routes_direct(cards, &routes);
    link_choose(cards, &routes, &routes, true, &choice);
    if (number >= choice.count)
        return;
    link_card_encode(&caller, seed);
    put_u32(seed, 1);
    put_u8(seed, true);
    put_bytes(seed, (uint32_t[]){number, 1, 0}, 3 * sizeof(uint32_t));
    link_recipe_encode(&choice.recipes[number], seed);
    put_blob(seed, "endpoint", 8);
}
