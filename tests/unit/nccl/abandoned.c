/* One rank gives a communicator up half made, the others follow, and nothing is left of it.
 * ROUNDS sets how often. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/abandon.h"

static void abandon(const struct rank *self, enum abandon_kind kind) {
    char report[BASE_TEXT_MAX];
    const char *rounds = getenv("ROUNDS");
    abandon_often(self, kind, rounds ? (int)strtol(rounds, NULL, 10) : 300, report, sizeof report);
    (void)printf("rank %d: %s\n", self->rank, report);
}

RANKS_TEST(a_split_whose_parent_is_aborted_leaves_nothing, 3, OVER_TCP) {
    abandon(self, ABANDON_SPLIT);
}

RANKS_TEST(a_split_of_a_revoked_parent_leaves_nothing_in_shared_memory_either, 3, OVER_BOTH) {
    abandon(self, ABANDON_REVOKE);
}

RANKS_TEST(an_aborted_shrink_leaves_nothing_in_its_parent, 4, OVER_TCP) {
    abandon(self, ABANDON_SHRINK);
}

RANKS_TEST(an_aborted_grow_leaves_nothing_in_its_parent, 3, OVER_TCP) {
    abandon(self, ABANDON_GROW);
}

RANKS_TEST(an_aborted_init_leaves_nothing, 3, OVER_TCP) {
    abandon(self, ABANDON_INIT);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_split_whose_parent_is_aborted_leaves_nothing),
        cmocka_unit_test(a_split_of_a_revoked_parent_leaves_nothing_in_shared_memory_either),
        cmocka_unit_test(an_aborted_shrink_leaves_nothing_in_its_parent),
        cmocka_unit_test(an_aborted_grow_leaves_nothing_in_its_parent),
        cmocka_unit_test(an_aborted_init_leaves_nothing),
    };
    if (!getenv("GLIBC_TUNABLES") && setenv("GLIBC_TUNABLES", ABANDON_TUNABLES, true) == 0)
        execv("/proc/self/exe", argv);
    return RUN_TESTS(tests, argc, argv);
}
