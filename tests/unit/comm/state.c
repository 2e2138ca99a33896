/* What the rest of src/comm relies on in the table of a communicator's states. */
#include "comm/state.h"

#include "support/test.h"

/* The state that the event leads to, or 0 if it is refused. */
static enum comm_state after(enum comm_state from, enum comm_event event) {
    _Atomic(enum comm_state) current = from;
    enum comm_state before;
    bool applied = comm_state_apply(&current, event, &before);
    assert_int_equal(before, from);
    assert_int_equal(current != from, applied);
    return applied ? current : 0;
}

/* So no event applies twice, and a communicator that has stopped never runs again. */
static void every_transition_goes_forward(void **state) {
    (void)state;
    for (enum comm_state from = COMM_CONNECTING; from < COMM_STATES; from++) {
        for (enum comm_event event = 0; event < COMM_EVENTS; event++) {
            enum comm_state to = after(from, event);
            assert_true(!to || (to > from && !after(to, event)));
        }
    }
}

static void an_abort_applies_in_every_state_until_one_has(void **state) {
    (void)state;
    for (enum comm_state from = COMM_CONNECTING; from < COMM_DESTROYED; from++)
        assert_int_equal(after(from, COMM_ON_DESTROY), COMM_DESTROYED);
    assert_int_equal(after(COMM_DESTROYED, COMM_ON_DESTROY), 0);
}

static void finalize_and_revoke_exclude_each_other_even_across_a_shrink(void **state) {
    (void)state;
    enum comm_state finalized = after(COMM_READY, COMM_ON_FINALIZE);
    enum comm_state stopped = after(COMM_READY, COMM_ON_STOP);
    assert_int_equal(after(finalized, COMM_ON_REVOKE), 0);
    assert_int_equal(after(after(finalized, COMM_ON_STOP), COMM_ON_REVOKE), 0);
    assert_int_equal(after(after(stopped, COMM_ON_FINALIZE), COMM_ON_REVOKE), 0);
    assert_int_equal(after(after(stopped, COMM_ON_REVOKE), COMM_ON_FINALIZE), 0);
    assert_int_equal(after(after(COMM_READY, COMM_ON_REVOKE), COMM_ON_FINALIZE), 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_transition_goes_forward),
        cmocka_unit_test(an_abort_applies_in_every_state_until_one_has),
        cmocka_unit_test(finalize_and_revoke_exclude_each_other_even_across_a_shrink),
    };
    return RUN_TESTS(tests, argc, argv);
}
