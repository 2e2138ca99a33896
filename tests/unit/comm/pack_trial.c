/* The trial of packing, which init runs in host memory only on slow paths. Its verdict depends on
 * the machine, and so these tests only hold the ranks to the same one. */
#include <stdlib.h>

#include "comm/private.h"
#include "support/job.h"
#include "support/test.h"

enum { RANKS = 3, PATH_KIND = 77 };

static void try_packing(int rank, void *context) {
    char host[] = {(char)('a' + rank), '\0'};
    struct bootstrap_id id = {0};
    struct comm *comm;
    (void)context;
    setenv("NCCL_HOSTID", host, true);
    setenv("BRAID_DEVICE", "cpu", true);
    CHECK(rank || bootstrap_id_create(&id) == OK);
    job_share(&id, sizeof id, 0);
    struct comm_target target = {&comm, {.blocking = true}};
    CHECK(comm_create(&target, &id, RANKS, (uint32_t)rank, EXEC_CURRENT_DEVICE) == OK);
    CHECK(comm_pack_verdict_latest().path_kind == 0);

    for (int peer = 0; peer < RANKS; peer++)
        comm->exec->packing.peers[peer] = peer != rank;
    comm->untried.path_kind = PATH_KIND;
    CHECK(comm_packing_try(comm) == OK);
    struct comm_pack_verdict first = comm_pack_verdict_latest();
    job_share(&first, sizeof first, 0);
    CHECK(comm_pack_verdict_latest().path_kind == PATH_KIND);
    CHECK(memcmp(comm->exec->packing.blocks, first.blocks, sizeof first.blocks) == 0);
    /* The user's first collective is still number 0. */
    CHECK(comm->exec->status->collectives == 0);
    /* Three of a round's four calls are packed, and the sample shrinks as real data does. */
    uint64_t payload;
    uint64_t wire;
    comm_traffic(comm, &payload, &wire);
    CHECK(wire > payload * 3 / 4 && wire < payload * 4 / 5);
    CHECK(comm_destroy(comm) == OK);
}

static void all_ranks_come_to_one_verdict_and_no_call_is_logged(void **state) {
    (void)state;
    job_run(RANKS, try_packing, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_ranks_come_to_one_verdict_and_no_call_is_logged),
    };
    return RUN_TESTS(tests, argc, argv);
}
