/* Who gets the next slot of a transit ring that is full. */
#include "link/protocol/private.h"
#include "link/protocol/relay.h"
#include "support/test.h"

static struct link_mesh mesh;
static struct link_contact contact;
static uint64_t freed;

static void open_ring(void) {
    static struct link_block block;
    static struct link_pair pair;
    free(block.bytes);
    block.bytes = calloc(1, link_ring_bytes(LINK_TRANSIT));
    mesh = (struct link_mesh){0};
    contact = (struct link_contact){.mesh = &mesh, .transits_wanted = 1, .transits_open = 1};
    contact.transits[0] = (struct link_transit){.pair = &pair, .blocks = {NULL, &block}};
    freed = 0;
}

static bool offer(uint64_t *ticket) {
    struct link_frame frame = {.head = reader_on("head", 4), .body = reader_on("body", 4)};
    return link_transit_write(&contact, 0, &frame, ticket);
}

static void start_turn_with_room_for_one(void) {
    uint8_t *ring = contact.transits[0].blocks[1]->bytes;
    word_publish(ring + link_freed_at(link_place(LINK_TRANSIT, freed)),
                 link_lap(LINK_TRANSIT, freed) + 1);
    freed++;
    mesh.turns++;
}

static void sources_share_a_full_ring_though_one_always_asks_first(void **state) {
    (void)state;
    uint64_t tickets[3] = {0};
    uint32_t taken[COUNT_OF(tickets)] = {0};
    open_ring();
    while (offer(&tickets[0]))
        continue;
    for (uint32_t turn = 0; turn < 90; turn++) {
        start_turn_with_room_for_one();
        for (size_t source = 0; source < COUNT_OF(tickets); source++)
            while (offer(&tickets[source]))
                taken[source]++;
    }
    for (size_t source = 0; source < COUNT_OF(tickets); source++)
        assert_in_range(taken[source], 28, 32);
}

static void a_source_that_stops_asking_loses_its_claim(void **state) {
    (void)state;
    uint64_t busy = 0, gone = 0;
    open_ring();
    while (offer(&busy))
        continue;
    assert_false(offer(&gone));
    start_turn_with_room_for_one();
    assert_false(offer(&busy));
    mesh.turns++;
    assert_true(offer(&busy));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sources_share_a_full_ring_though_one_always_asks_first),
        cmocka_unit_test(a_source_that_stops_asking_loses_its_claim),
    };
    return RUN_TESTS(tests, argc, argv);
}
