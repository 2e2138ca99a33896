/* How a program's work falls to the blocks of a kernel, which take its workers in turn. */
#include "comm/private.h"
#include "support/call.h"

enum { BLOCKS = EXEC_BULK_BLOCKS_MIN };

/* Gives how many of the chunks of the latest call's lane each block has. Here each lane has a team
 * of its own, and all teams have one size. */
static void count_chunks(const struct exec_program *program, uint32_t index, uint64_t *chunks) {
    const struct exec_worker *workers = EXEC_ARRAY(program, exec_worker, workers);
    const struct plan_lane *lane = &EXEC_ARRAY(program, exec_lane, lanes)[index].plan;
    uint32_t size = workers->team_size;
    CHECK(program->worker_count == program->lane_count * size);
    for (uint32_t worker = index * size; worker < (index + 1) * size; worker++)
        for (uint64_t chunk = 0; chunk < lane->chunks; chunk++)
            chunks[worker % BLOCKS] += chunk % lane->width % size == workers[worker].member;
}

static uint64_t spread_of(const uint64_t chunks[BLOCKS]) {
    uint64_t least = UINT64_MAX;
    uint64_t most = 0;
    for (uint32_t block = 0; block < BLOCKS; block++) {
        least = MIN(least, chunks[block]);
        most = MAX(most, chunks[block]);
    }
    CHECK(least > 0);
    return most - least;
}

static const struct exec_program *all_to_all(struct rank *self, size_t bytes) {
    call_try(self, (struct call){ALL_TO_ALL, ncclInt8, .count = bytes});
    const struct exec_program *program = ((struct comm *)self->comm)->exec->program;
    CHECK(program->lane_count == 2 * (uint32_t)self->size - 1);
    return program;
}

static void check_shares(struct rank *self) {
    const struct exec_program *program = all_to_all(self, 512 << 10);
    for (uint32_t lane = 0; lane < program->lane_count; lane++) {
        uint64_t chunks[BLOCKS] = {0};
        count_chunks(program, lane, chunks);
        CHECK(spread_of(chunks) == 0);
    }
    uint64_t of_all_lanes[BLOCKS] = {0};
    program = all_to_all(self, 160 << 10);
    CHECK(EXEC_ARRAY(program, exec_lane, lanes)->plan.chunks % BLOCKS == 1);
    for (uint32_t lane = 0; lane < program->lane_count; lane++)
        count_chunks(program, lane, of_all_lanes);
    CHECK(spread_of(of_all_lanes) == 1);
}

RANKS_TEST(each_block_has_an_equal_part_of_every_lane, 2, OVER_TCP) {
    check_shares(self);
}

RANKS_TEST(also_among_many_peers, 6, OVER_TCP) {
    check_shares(self);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_block_has_an_equal_part_of_every_lane),
        cmocka_unit_test(also_among_many_peers),
    };
    return RUN_TESTS(tests, argc, argv);
}
