/* The trial of packing, which init runs in host memory only on slow paths. Its times depend on
 * the machine, so the choice is tested on given ones. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/private.h"
#include "support/job.h"
#include "support/test.h"

enum { PATH_KIND = 77, TRIES_MAX = 200 };

/* Gives the bytes that the trial sent. While the machine is busy the ranks only probe it, which
 * sends less than one of the trial's calls, so they try again. */
static void run_trial(struct comm *comm, uint64_t *payload, uint64_t *wire) {
    bool has_run = false;
    for (int tries = 0; !has_run; tries++) {
        uint64_t payload_before;
        uint64_t wire_before;
        CHECK(tries < TRIES_MAX);
        comm_traffic(comm, &payload_before, &wire_before);
        CHECK(comm_packing_try(comm) == OK);
        comm_traffic(comm, payload, wire);
        *payload -= payload_before;
        *wire -= wire_before;
        has_run = *payload > exec_pack_size(0);
        job_share(&has_run, sizeof has_run, 0);
    }
}

static void try_packing(int rank, void *size) {
    char host[] = {(char)('a' + rank), '\0'};
    struct bootstrap_id id = {0};
    struct comm *comm;
    const int ranks = *(int *)size;
    setenv("NCCL_HOSTID", host, true);
    setenv("BRAID_DEVICE", "cpu", true);
    CHECK(rank || bootstrap_id_create(&id) == OK);
    job_share(&id, sizeof id, 0);
    struct comm_target target = {&comm, {.blocking = true}};
    CHECK(comm_create(&target, &id, (uint32_t)ranks, (uint32_t)rank, EXEC_CURRENT_DEVICE) == OK);
    CHECK(comm_pack_verdict_latest().path_kind == 0);

    for (int peer = 0; peer < ranks; peer++)
        comm->exec->packing.peers[peer] = peer != rank;
    comm->untried.path_kind = PATH_KIND;
    uint64_t payload;
    uint64_t wire;
    run_trial(comm, &payload, &wire);
    struct comm_pack_verdict first = comm_pack_verdict_latest();
    job_share(&first, sizeof first, 0);
    CHECK(comm_pack_verdict_latest().path_kind == PATH_KIND);
    CHECK(memcmp(comm->exec->packing.blocks, first.blocks, sizeof first.blocks) == 0);
    /* The user's first collective is still number 0. */
    CHECK(comm->exec->status->collectives == 0);
    /* Four of a round's five calls are packed, and the sample shrinks as real data does. */
    CHECK(wire > payload * 74 / 100 && wire < payload * 79 / 100);
    CHECK(comm_destroy(comm) == OK);
}

static void all_ranks_come_to_one_verdict_and_no_call_is_logged(void **state) {
    (void)state;
    job_run(3, try_packing, &(int){3});
}

/* A deterministic sum sends each rank its share, as any sum does over RDMA. */
static void try_packing_shares(int rank, void *log_path) {
    setenv("BRAID_DETERMINISTIC", "1", true);
    setenv("BRAID_TCP_THREADS", "0", true); /* Or the plan would depend on the cores. */
    setenv("NCCL_DEBUG", "INFO", true);
    setenv("NCCL_DEBUG_FILE", log_path, true);
    base_log_refresh();
    try_packing(rank, &(int){4});
}

static void a_sum_whose_shares_are_too_small_to_pack_is_not_what_is_timed(void **state) {
    (void)state;
    char path[] = "/tmp/braid-trial-XXXXXX";
    char log[1 << 16] = "";
    FILE *file = fdopen(mkstemp(path), "r");
    assert_non_null(file);
    job_run(4, try_packing_shares, path);
    unlink(path);
    assert_true(fread(log, 1, sizeof log - 1, file) > 0);
    assert_int_equal(fclose(file), 0);
    assert_non_null(strstr(log, "tried packing 1024 KiB"));
    assert_null(strstr(log, "tried packing 512 KiB"));
}

static uint8_t chosen_for(bool is_long, int64_t plain, int64_t two, int64_t four, int64_t eight,
                          int64_t sixteen) {
    return comm_pack_choose((int64_t[]){plain, two, four, eight, sixteen}, is_long);
}

static void the_fewest_blocks_that_keep_up_are_chosen(void **state) {
    (void)state;
    for (int is_long = 0; is_long < 2; is_long++) {
        assert_int_equal(chosen_for(is_long, 1400, 1030, 1010, 1000, 1000), is_long ? 2 : 4);
        assert_int_equal(chosen_for(is_long, 1400, 3600, 1850, 1020, 1000), 8);
        assert_int_equal(chosen_for(is_long, 1400, 7000, 3550, 1800, 1000), 16);
    }
}

static void a_short_call_is_not_held_to_the_time_of_two_blocks(void **state) {
    (void)state;
    assert_int_equal(chosen_for(false, 164, 110, 137, 135, 140), 4);
}

static void a_gain_of_under_a_tenth_leaves_calls_plain(void **state) {
    (void)state;
    for (int is_long = 0; is_long < 2; is_long++) {
        assert_int_equal(chosen_for(is_long, 1090, 1000, 1000, 1000, 1000), 0);
        assert_int_equal(chosen_for(is_long, 1000, 9000, 4500, 2300, 1200), 0);
    }
}

static void one_lucky_time_does_not_give_a_long_call_more_blocks(void **state) {
    (void)state;
    assert_int_equal(chosen_for(true, 1550, 1180, 1150, 1190, 1000), 4);
    /* But they must themselves have beaten the plain call. */
    assert_int_equal(chosen_for(true, 1150, 1600, 1260, 1090, 1000), 16);
    /* A short call's time is mostly latency, so it says little of what blocks can pack. */
    assert_int_equal(chosen_for(false, 155, 118, 115, 119, 100), 16);
}

static void a_few_stalls_do_not_make_a_path_count_as_slow(void **state) {
    (void)state;
    int64_t times[16] = {SECOND};
    uint32_t count = 1;
    while (count < COUNT_OF(times) && comm_pack_probes_again(times, count))
        times[count++] = 5 * MILLISECOND;
    assert_int_equal(count, 7);
    times[3] = MILLISECOND;
    assert_false(comm_pack_probes_again(times, 4));
    /* A path that really is slow does not hold init up. */
    times[1] = SECOND;
    assert_false(comm_pack_probes_again(times, 2));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_ranks_come_to_one_verdict_and_no_call_is_logged),
        cmocka_unit_test(a_sum_whose_shares_are_too_small_to_pack_is_not_what_is_timed),
        cmocka_unit_test(the_fewest_blocks_that_keep_up_are_chosen),
        cmocka_unit_test(a_short_call_is_not_held_to_the_time_of_two_blocks),
        cmocka_unit_test(a_gain_of_under_a_tenth_leaves_calls_plain),
        cmocka_unit_test(one_lucky_time_does_not_give_a_long_call_more_blocks),
        cmocka_unit_test(a_few_stalls_do_not_make_a_path_count_as_slow),
    };
    return RUN_TESTS(tests, argc, argv);
}
