/* When the maker of a relayed path gives it up. Node 1 makes the path, through 2 and 3, to 4. */
#include "link/protocol/relay.h"
#include "link/protocol/private.h"
#include "support/test.h"

static struct link_mesh mesh;
static struct link_contact contact;

static void advertise(uint64_t node, uint64_t version, bool has_next) {
    uint64_t neighbours[] = {node - 1, node + 1};
    struct link_advert advert = {
        .node = node, .version = version, .count = 1 + has_next, .neighbours = neighbours};
    uint8_t bytes[LINK_COMMAND_MAX];
    struct writer writer = writer_on(bytes, sizeof bytes);
    link_advert_encode(&advert, &writer);
    struct reader reader = reader_on(bytes, writer.used);
    assert_int_equal(link_map_take(&mesh.map, &reader), node);
}

static struct link_contact *make_contact(struct link_mesh *owner) {
    (void)owner;
    contact = (struct link_contact){0};
    return &contact;
}

static bool has_a_path_after_tending(void) {
    link_relay_tend(&contact);
    return contact.session.paths && !transport_is_broken(contact.session.paths->transport);
}

static int make_path(void **state) {
    static const struct link_mesh_owner owner = {.make_contact = make_contact};
    (void)state;
    mesh = (struct link_mesh){.owner = &owner, .now = SECOND, .map.own = 1};
    for (uint64_t node = 1; node <= 4; node++)
        advertise(node, 7, true);
    link_contact_set_probed(link_mesh_meet(&mesh, 4));
    return !has_a_path_after_tending();
}

static int free_mesh(void **state) {
    (void)state;
    link_mesh_forget(&contact);
    link_map_free(&mesh.map);
    return 0;
}

static void a_lost_hop_ends_the_path(void **state) {
    (void)state;
    advertise(3, 8, false);
    assert_false(has_a_path_after_tending());
}

static void so_does_one_that_is_back_before_the_maker_looks(void **state) {
    (void)state;
    advertise(3, 8, false);
    advertise(3, 9, true);
    assert_false(has_a_path_after_tending());
}

static void but_not_a_path_whose_first_frame_has_been_answered(void **state) {
    (void)state;
    contact.session.paths->heard = true;
    advertise(2, 9, true);
    assert_true(has_a_path_after_tending());
}

static void adverts_that_are_each_seen_to_allow_it_end_nothing(void **state) {
    (void)state;
    for (uint64_t version = 8; version < 12; version++) {
        advertise(2, version, true);
        assert_true(has_a_path_after_tending());
    }
}

#define WITH_A_PATH(test) cmocka_unit_test_setup_teardown(test, make_path, free_mesh)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_A_PATH(a_lost_hop_ends_the_path),
        WITH_A_PATH(so_does_one_that_is_back_before_the_maker_looks),
        WITH_A_PATH(but_not_a_path_whose_first_frame_has_been_answered),
        WITH_A_PATH(adverts_that_are_each_seen_to_allow_it_end_nothing),
    };
    return RUN_TESTS(tests, argc, argv);
}
