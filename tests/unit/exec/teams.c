/* How a program's work falls to the blocks of a kernel, which take its workers in turn. */
#include "comm/private.h"
#include "support/call.h"

static void check_even_shares(struct rank *self) {
    call_try(self, (struct call){ALL_TO_ALL, ncclInt8, .count = 512 << 10});
    const struct exec_program *program = ((struct comm *)self->comm)->exec->program;
    const struct exec_worker *workers = EXEC_ARRAY(program, exec_worker, workers);
    const struct exec_lane *lanes = EXEC_ARRAY(program, exec_lane, lanes);
    uint32_t first = 0;
    CHECK(program->lane_count == 2 * (uint32_t)self->size - 1);
    /* Here each lane has a team of its own. */
    for (uint32_t lane = 0; lane < program->lane_count; lane++) {
        uint64_t chunks[EXEC_BULK_BLOCKS_MIN] = {0};
        for (uint64_t chunk = 0; chunk < lanes[lane].plan.chunks; chunk++) {
            uint64_t member = chunk % lanes[lane].plan.width % workers[first].team_size;
            chunks[(first + member) % EXEC_BULK_BLOCKS_MIN]++;
        }
        for (uint32_t block = 0; block < EXEC_BULK_BLOCKS_MIN; block++)
            CHECK(chunks[block] * EXEC_BULK_BLOCKS_MIN == lanes[lane].plan.chunks);
        first += workers[first].team_size;
    }
    CHECK(first == program->worker_count);
}

RANKS_TEST(each_block_has_an_equal_part_of_every_lane, 2, OVER_TCP) {
    check_even_shares(self);
}

RANKS_TEST(also_among_many_peers, 6, OVER_TCP) {
    check_even_shares(self);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_block_has_an_equal_part_of_every_lane),
        cmocka_unit_test(also_among_many_peers),
    };
    return RUN_TESTS(tests, argc, argv);
}
