/* From what a replayed graph leaves in its executor's status, through the real ticks and page, to
 * what `braid top` makes of it. The GPU and the clock are simulated. */
#include <stdlib.h>
#include <sys/mman.h>

#include "cmd/top/top.h"
#include "comm/watchdog.h"
#include "support/test.h"

enum { RANKS = 4 };
#define US MICROSECOND
#define MS MILLISECOND

/* A step is each rank's work, its wait in another communicator, and an all-reduce. */
struct job {
    int64_t work[RANKS], held[RANKS], transfer;
    bool takes_turns; /* the ranks' work goes round at each step */
    int64_t hiccup;   /* of rank 0, once */
    int64_t lag;      /* by which one rank after another gets its data later than the rest */
    int64_t length, quiet;
};

static const struct telemetry_page *page;

static struct comm *make_comm(uint32_t rank, uint8_t secret) {
    struct comm *comm = cli_new(1, sizeof *comm);
    *comm = (struct comm){.state = COMM_READY,
                          .size = RANKS,
                          .rank = rank,
                          .device = cli_new(1, sizeof *comm->device),
                          .exec = cli_new(1, sizeof *comm->exec),
                          .secret = {secret},
                          .watchdog = cli_new(1, sizeof *comm->watchdog)};
    comm->device->is_asynchronous = true;
    comm->exec->status = cli_new(1, sizeof *comm->exec->status);
    return comm;
}

/* One rank's process. */
struct process {
    struct comm *comms[2];
    struct exec_log_position positions[2];
    int64_t tick_at;
    uint64_t ticks;
};

static void pass_time(struct process *process, int64_t until) {
    while (process->tick_at < until) {
        comm_telemetry(process->comms[0], process->tick_at);
        comm_telemetry(process->comms[1], process->tick_at);
        process->tick_at += MS + (int64_t)(exec_hash_mix(1, process->ticks++) % (50 * US));
    }
}

static void run_kernel(struct process *process, int which, int64_t start, int64_t end) {
    struct exec_status *status = process->comms[which]->exec->status;
    pass_time(process, start);
    status->started++;
    exec_call_log_add(status, &process->positions[which], status->started,
                      (struct link_signature){{4096, PLAN_ALL_REDUCE}}, 0, 1);
    pass_time(process, end);
    status->finished++;
}

/* Returns when the job ended. */
static int64_t run_steps(const struct job *job, struct process *process, uint32_t own) {
    int64_t now = process->tick_at;
    for (int64_t step = 0, end = now + job->length; now < end; step++) {
        int64_t arrivals[RANKS];
        int64_t last = 0;
        for (uint32_t rank = 0; rank < RANKS; rank++) {
            arrivals[rank] = now + job->work[(rank + (job->takes_turns ? step : 0)) % RANKS];
            arrivals[rank] += job->held[rank] + (rank == step % RANKS ? job->lag : 0);
            arrivals[rank] += rank == 0 && step == 10 ? job->hiccup : 0;
            last = MAX(last, arrivals[rank]);
        }
        if (job->held[own])
            run_kernel(process, 1, arrivals[own] - job->held[own], arrivals[own]);
        now = last + job->transfer;
        run_kernel(process, 0, arrivals[own], now + (own == (step + 1) % RANKS ? job->lag : 0));
    }
    return now;
}

static struct top_rank run_rank(const struct job *job, uint32_t rank) {
    /* No two nodes' clocks agree. */
    struct process process = {.comms = {make_comm(rank, 0), make_comm(rank, 1)},
                              .tick_at = (rank + 1) * 1000 * SECOND,
                              .ticks = (uint64_t)rank << 32};
    struct ARRAY_OF(struct telemetry_timing) timings = {0};
    struct sample_process *sample = cli_new(1, sizeof *sample);
    uint64_t first = page->timing_count;
    pass_time(&process, run_steps(job, &process, rank) + job->quiet);
    uint64_t count = page->timing_count;
    sample->has_earlier_timings = count - first > TELEMETRY_TIMINGS;
    for (uint64_t i = count - MIN(count - first, TELEMETRY_TIMINGS); i < count; i++)
        *ARRAY_ADD(timings) = page->timings[i % TELEMETRY_TIMINGS];
    sample->timings = base64_encode(timings.items, timings.count * sizeof *timings.items);
    const struct telemetry_comm *shown = &process.comms[0]->watchdog->shown;
    return (struct top_rank){
        .sample = {.rank = rank,
                   .size = RANKS,
                   .tag = telemetry_rank_tag(shown),
                   .collectives = (int64_t)shown->collectives,
                   .running = shown->running,
                   .seconds = (double)(process.tick_at - shown->since) / SECOND},
        .process = sample,
        .sampled_at = (double)process.tick_at / SECOND};
}

/* `slow` has a character for each rank: 's' for those that must be named. */
static const struct top_rank *judge(struct job job, const char *slow) {
    struct top_comm comm = {.size = RANKS};
    char named[RANKS + 1] = "";
    job.length = job.length ? job.length : 12 * SECOND;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        *ARRAY_ADD(comm.ranks) = run_rank(&job, rank);
    top_find_stragglers(&comm);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        named[rank] = top_is_straggler(&comm, &comm.ranks.items[rank]) ? 's' : '-';
    assert_string_equal(named, slow);
    return comm.ranks.items;
}

static void assert_shares(const struct top_rank *rank, float waiting, float moving, float delay) {
    const float error = 0.02F;
    assert_true(rank->waiting && rank->moving && rank->delay);
    assert_float_equal(*rank->waiting, waiting, error);
    assert_float_equal(*rank->moving, moving, error);
    assert_float_equal(*rank->delay, delay, error);
}

static void calls_far_shorter_than_a_tick_are_split_and_the_line_is_a_tenth(void **state) {
    (void)state;
    struct job job = {.work = {380 * US, 380 * US, 450 * US, 380 * US}, .transfer = 50 * US};
    const struct top_rank *ranks = judge(job, "--s-");
    assert_shares(&ranks[0], 0.14F, 0.1F, 0);
    assert_shares(&ranks[2], 0, 0.1F, 0.14F);
    job = (struct job){.work = {415 * US, 415 * US, 450 * US, 415 * US}, .transfer = 50 * US};
    assert_shares(&judge(job, "----")[2], 0, 0.1F, 0.07F);
}

static void a_rank_that_no_tick_finds_in_a_call_is_named(void **state) {
    (void)state;
    struct job job = {.work = {4 * SECOND, 5 * SECOND, 4 * SECOND, 4 * SECOND},
                      .transfer = US,
                      .length = 60 * SECOND,
                      .quiet = 3 * SECOND};
    assert_shares(&judge(job, "-s--")[1], 0, 0, 0.2F);
}

static void equal_ranks_on_a_slow_network_only_move_data(void **state) {
    (void)state;
    for (int64_t time = 300 * US; time < SECOND; time *= 10) {
        struct job job = {.work = {time, time, time, time}, .transfer = 3 * time};
        assert_shares(&judge(job, "----")[1], 0, 0.75F, 0);
    }
    struct job uneven = {
        .work = {5 * MS, 5 * MS, 5 * MS, 5 * MS}, .transfer = 5 * MS, .lag = 10 * MS};
    assert_shares(&judge(uneven, "----")[1], 0, 0.75F, 0);
}

static void ranks_that_take_turns_to_be_late_wait_and_none_is_named(void **state) {
    (void)state;
    struct job job = {
        .work = {40 * MS, 20 * MS, 20 * MS, 20 * MS}, .transfer = 10 * MS, .takes_turns = true};
    assert_shares(&judge(job, "----")[3], 0.3F, 0.2F, 0);
}

static void two_slow_ranks_are_both_named_unless_one_waits_for_the_other(void **state) {
    (void)state;
    judge((struct job){.work = {9 * MS, 6 * MS, 6 * MS, 9 * MS}, .transfer = MS}, "s--s");
    judge((struct job){.work = {9 * MS, 4 * MS, 4 * MS, 7 * MS}, .transfer = MS}, "s---");
}

static void a_rank_with_little_to_do_makes_no_other_slow(void **state) {
    (void)state;
    judge((struct job){.work = {MS, 9 * MS, 9 * MS, 9 * MS}, .transfer = MS}, "----");
}

static void a_rank_that_was_held_up_in_another_communicator_is_not_named(void **state) {
    (void)state;
    struct job job = {.work = {5 * MS, 5 * MS, 5 * MS, 5 * MS}, .held = {4 * MS}, .transfer = MS};
    assert_shares(&judge(job, "----")[1], 0.4F, 0.1F, 0);
}

static void one_hiccup_names_nobody_and_nor_does_a_job_that_has_gone_quiet(void **state) {
    (void)state;
    struct job job = {.work = {9 * MS, 9 * MS, 9 * MS, 9 * MS},
                      .transfer = MS,
                      .hiccup = 2 * SECOND,
                      .length = 8 * SECOND};
    assert_shares(&judge(job, "----")[0], 0, 0.075F, 0.25F);
    job = (struct job){.work = {9 * MS, MS, MS, MS}, .transfer = MS, .quiet = 6 * SECOND};
    assert_null(judge(job, "----")->waiting);
}

static const struct telemetry_page *find_page(void) {
    ARRAY_EACH (name, texts_in_folder("/proc/self/fd", "*"))
        if (strstr(cli_link_target(cli_format("/proc/self/fd/%s", *name)), TELEMETRY_NAME))
            return mmap(NULL, sizeof *page, PROT_READ, MAP_SHARED, (int)strtol(*name, NULL, 10), 0);
    return MAP_FAILED;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_far_shorter_than_a_tick_are_split_and_the_line_is_a_tenth),
        cmocka_unit_test(a_rank_that_no_tick_finds_in_a_call_is_named),
        cmocka_unit_test(equal_ranks_on_a_slow_network_only_move_data),
        cmocka_unit_test(ranks_that_take_turns_to_be_late_wait_and_none_is_named),
        cmocka_unit_test(two_slow_ranks_are_both_named_unless_one_waits_for_the_other),
        cmocka_unit_test(a_rank_with_little_to_do_makes_no_other_slow),
        cmocka_unit_test(a_rank_that_was_held_up_in_another_communicator_is_not_named),
        cmocka_unit_test(one_hiccup_names_nobody_and_nor_does_a_job_that_has_gone_quiet),
    };
    if (telemetry_start(1) != OK || (page = find_page()) == MAP_FAILED)
        return 1;
    return RUN_TESTS(tests, argc, argv);
}
