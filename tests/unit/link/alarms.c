/* What ends a nap, with a pipe behind each path. */
#include "link/alarms.h"

#include <unistd.h>

#include "support/test.h"

enum { OWN, HALF, OTHER_HALF, STANDBY, PIPES };

static int pipes[PIPES][2];
static struct transport_path transports[PIPES];
static struct link_path paths[PIPES];
static struct link_contact contact;
static const struct link_mesh mesh = {.contacts = &contact};
static struct link_alarms alarms;
static uint32_t armings, told_of_ringing;

/* Like a queue pair's, the first call asks for another poll. */
static bool arm(struct transport_path *path, bool was_readable) {
    (void)path;
    told_of_ringing += was_readable;
    return armings++ > 0;
}

static int open_paths(void **state) {
    static const struct transport_ops verbs = {.arm = arm}, tcp = {0};
    (void)state;
    for (int i = 0; i < PIPES; i++) {
        assert_int_equal(pipe(pipes[i]), 0);
        transports[i] =
            (struct transport_path){.ops = i == STANDBY ? &tcp : &verbs, .fd = pipes[i][0]};
        paths[i] = (struct link_path){.next = i == STANDBY ? NULL : &paths[i + 1],
                                      .transport = &transports[i],
                                      .traits.tier = i == STANDBY ? LINK_TCP : LINK_RDMA,
                                      .chosen = i != STANDBY};
    }
    contact.session = (struct link_session){.paths = &paths[HALF], .tier = LINK_RDMA};
    alarms = (struct link_alarms){0};
    armings = told_of_ringing = 0;
    return 0;
}

static int close_paths(void **state) {
    (void)state;
    for (int i = 0; i < 2 * PIPES; i++)
        close(pipes[i / 2][i % 2]);
    return 0;
}

static bool set(bool is_quiet) {
    return link_alarms_set(&alarms, pipes[OWN][0], &mesh, is_quiet);
}

static bool rings(int which, bool is_quiet) {
    char byte = 0;
    set(is_quiet);
    assert_int_equal(write(pipes[which][1], &byte, 1), 1);
    bool has_rung = link_alarms_await(&alarms, 0);
    assert_int_equal(read(pipes[which][0], &byte, 1), 1);
    return has_rung;
}

static void only_a_standby_lets_a_quiet_process_sleep_on(void **state) {
    (void)state;
    for (int i = 0; i < PIPES; i++) {
        assert_true(rings(i, false));
        assert_int_equal(rings(i, true), i != STANDBY);
    }
    contact.session.tier = LINK_TCP;
    assert_true(rings(STANDBY, true));
}

static void every_path_is_armed_and_hears_once_of_a_ringing(void **state) {
    (void)state;
    transports[OTHER_HALF].fd = transports[HALF].fd;
    assert_false(set(true));
    assert_int_equal(armings, 2);
    assert_int_equal(alarms.count, 2);
    assert_true(rings(HALF, true));
    assert_int_equal(told_of_ringing, 0);
    assert_true(set(true));
    assert_true(set(true));
    assert_int_equal(told_of_ringing, 2);
}

static void a_direct_path_in_use_that_cannot_ring_is_told_of(void **state) {
    (void)state;
    transports[STANDBY].fd = -1;
    set(false);
    assert_false(alarms.miss_slots);
    transports[HALF].fd = -1;
    set(false);
    assert_true(alarms.miss_slots);
    paths[HALF].traits.tier = LINK_RELAY;
    set(false);
    assert_false(alarms.miss_slots);
}

#define WITH_PATHS(test) cmocka_unit_test_setup_teardown(test, open_paths, close_paths)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_PATHS(only_a_standby_lets_a_quiet_process_sleep_on),
        WITH_PATHS(every_path_is_armed_and_hears_once_of_a_ringing),
        WITH_PATHS(a_direct_path_in_use_that_cannot_ring_is_told_of),
    };
    return RUN_TESTS(tests, argc, argv);
}
