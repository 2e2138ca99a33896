/* A peer's card, with its fabric, and all that the dialling end works out from it. */
#include "fuzz.h"
#include "link/connect/choice.h"

void fuzz_make_card(uint8_t node, struct link_card *card) {
    *card = (struct link_card){.node = node,
                               .port = 1,
                               .namespace = node,
                               .host = "spark",
                               .shares_memory = true,
                               .tcp_threads = -1,
                               .cores = 20,
                               .fabric.count = 3};
    for (uint8_t i = 0; i < 3; i++) {
        struct fabric_nic *nic = &card->fabric.nics[i];
        *nic = (struct fabric_nic){.name = "net", .index = i, .speed = 100000, .address_count = 2};
        nic->role = i < 2 ? FABRIC_DATA : FABRIC_MANAGEMENT;
        nic->addresses[0] = (struct fabric_address){
            .bytes = {[10] = 0xff, 0xff, 192, 0, 2, (uint8_t)(16 * i + node)}, .prefix = 124};
        nic->addresses[1] =
            (struct fabric_address){.bytes = {0xfe, 0x80, [14] = i, node}, .prefix = 64};
        base_format(nic->rdma_name, sizeof nic->rdma_name, "%s", i < 2 ? "roce" : "");
    }
}

static void use_recipe(const struct link_card *const cards[2], const struct link_recipe *recipe) {
    for (int own = 0; own < 2; own++) {
        (void)link_recipe_traits(cards, recipe, own);
        (void)link_route_place(cards, recipe->call, own);
    }
}

bool fuzz_card(struct reader *input) {
    static struct link_card own, peer;
    const struct link_card *cards[2] = {&own, &peer};
    fuzz_make_card(1, &own);
    link_card_decode(input, &peer);
    if (input->failed)
        return false;
    bool chose = false;
    for (int direct = 0; direct < 2; direct++) {
        struct link_routes routes;
        struct link_choice choice;
        (direct ? link_routes_direct : link_routes_indirect)(cards, &routes);
        link_choose(cards, &routes, &routes, 1, &choice);
        FUZZ_CHECK(choice.count <= LINK_RECIPES_MAX);
        for (uint32_t i = 0; i < choice.count; i++)
            use_recipe(cards, &choice.recipes[i]);
        chose |= choice.count > 0;
    }
    return chose;
}

void fuzz_card_seed(uint32_t number, struct writer *seed) {
    struct link_card card;
    fuzz_make_card(2, &card);
    card.namespace = number == 1 || number == 2 ? 1 : 2;
    card.shares_memory = number == 1;
    for (; number == 3 && card.fabric.count < FABRIC_NICS_MAX; card.fabric.count++)
        card.fabric.nics[card.fabric.count] = card.fabric.nics[card.fabric.count % 3];
    if (number < 4)
        link_card_encode(&card, seed);
}
