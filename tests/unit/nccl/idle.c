/* Communicators that are not in use sleep, and wake for whatever concerns them. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "comm/private.h"
#include "link/group.h"
#include "support/call.h"

enum { IDLE = 512 };

#define AWAIT(condition)                                                                           \
    for (int64_t until_ = base_now() + 60 * SECOND; !(condition); CHECK(base_now() < until_))      \
    base_sleep(MILLISECOND)

static ncclComm_t idle[IDLE];
static atomic_uint ticks;

static struct link_group *group_of(ncclComm_t comm) {
    return ((struct comm *)comm)->links;
}

static void await_sleep(const ncclComm_t *comms, int count) {
    for (int i = 0; i < count; i++)
        AWAIT(group_of(comms[i])->asleep);
    job_barrier();
}

static void sum(const struct rank *self, ncclComm_t comm) {
    struct rank made = rank_in(self, comm);
    call_try(&made, (struct call){ALL_REDUCE, ncclInt32, .count = 10});
}

static bool count_tick(void *unused) {
    (void)unused;
    ticks++;
    return false;
}

static uint32_t pairs_polled(ncclComm_t comm, int peer) {
    const struct link_session *session = link_session_of(&group_of(comm)->members[peer]);
    uint32_t count = 0;
    for (size_t i = 0; i < COUNT_OF(session->awake); i++)
        count += (uint32_t)__builtin_popcountll(session->awake[i]);
    return count;
}

/* The page that `braid top` reads. */
static const struct telemetry_page *find_page(void) {
    for (int fd = 0;; fd++) {
        char path[32];
        char name[BASE_TEXT_MAX] = "";
        CHECK(fd < 1024);
        base_format(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, name, sizeof name - 1) > 0 && strstr(name, TELEMETRY_NAME))
            return mmap(NULL, sizeof(struct telemetry_page), PROT_READ, MAP_SHARED, fd, 0);
    }
}

/* Of one communicator, or with NULL of all. */
static uint32_t count_shown(const struct telemetry_page *page, ncclComm_t comm) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < page->comm_count; i++)
        count += page->at - page->comms[i].at <= TELEMETRY_EXPIRY &&
                 (!comm || page->comms[i].id == comm_hash((struct comm *)comm));
    return count;
}

RANKS_TEST(idle_communicators_get_no_tick_and_no_poll_and_still_work, 2, OVER_TCP) {
    for (int i = 0; i < IDLE; i++) {
        NCCL(ncclCommSplit(self->comm, 0, 0, &idle[i], NULL));
        sum(self, idle[i]);
    }
    await_sleep(idle, IDLE);
    bool (*on_tick)(void *) = group_of(idle[0])->request.on_tick;
    for (int i = 0; i < IDLE; i++)
        group_of(idle[i])->request.on_tick = count_tick;
    const struct telemetry_page *page = find_page();
    int64_t until = page->at + 2 * TELEMETRY_EXPIRY;
    for (int i = 0; i < 200; i++)
        sum(self, self->comm);
    CHECK(pairs_polled(self->comm, !self->rank) <= 1);
    AWAIT(page->at > until);
    CHECK(ticks == 0);
    AWAIT(count_shown(page, NULL) == TELEMETRY_COMMS_MAX && count_shown(page, self->comm));
    for (int i = 0; i < IDLE; i++)
        group_of(idle[i])->request.on_tick = on_tick;
    job_barrier();

    /* The page was full long before the last of them was made. */
    sum(self, idle[IDLE / 2]);
    AWAIT(count_shown(page, idle[IDLE / 2]));
    for (int i = 0; i < IDLE; i++) {
        sum(self, idle[i]);
        NCCL(ncclCommDestroy(idle[i]));
    }
    AWAIT(count_shown(page, NULL) <= 1);
}

/* This is all that the host sees of a replayed graph. */
RANKS_TEST(a_program_that_starts_with_no_call_wakes_its_communicator, 2, OVER_TCP) {
    struct exec_status *status = ((struct comm *)self->comm)->exec->status;
    await_sleep(&self->comm, 1);
    word_publish(&status->started, status->started + 1);
    AWAIT(!group_of(self->comm)->asleep);
    word_publish(&status->finished, status->started);
    await_sleep(&self->comm, 1);
}

GPU_RANKS_TEST(a_graph_is_replayed_on_a_sleeping_communicator, 2, OVER_TCP) {
    struct call call = {ALL_REDUCE, ncclInt32, .count = 100000};
    call_open(&call, self);
    device_capture(self->stream);
    call_issue(&call, self->stream);
    struct device_graph graph = device_end_capture(self->stream);
    for (int round = 0; round < 2; round++) {
        await_sleep(&self->comm, 1);
        call_fill(&call);
        device_replay(graph, self->stream);
        call_check(&call);
    }
    device_forget(graph);
    call_close(&call);
}

/* Rank 1 makes no call until rank 0 has had its answers, so its links must give them. */
RANKS_TEST(a_sleeper_acknowledges_slots_and_compares_call_logs, 2, OVER_TCP) {
    int *word = device_allocate(sizeof *word);
    for (int i = 0; i < 2; i++)
        NCCL(ncclCommSplit(self->comm, 0, 0, &idle[i], NULL));
    await_sleep(idle, 2);
    if (self->rank == 0) {
        NCCL(ncclSend(word, 1, ncclInt32, 1, idle[0], self->stream));
        NCCL(ncclCommFinalize(idle[0]));
    }
    job_barrier();
    if (self->rank == 1)
        NCCL(ncclRecv(word, 1, ncclInt32, 0, idle[0], self->stream));
    device_wait(self->stream);
    NCCL(ncclCommDestroy(idle[0]));

    /* Each only sends, so nothing but the call logs can show it. */
    ncclResult_t got = ncclBroadcast(word, word, 1, ncclInt32, self->rank, idle[1], self->stream);
    REFUSED(rank_await_error(idle[1], got), ncclInvalidUsage, "calls differ");
    NCCL(ncclCommAbort(idle[1]));
    NCCL(ncclMemFree(word));
}

RANKS_TEST(a_destroyed_communicator_sleeps_until_its_peer_lets_go_too, 2, OVER_TCP) {
    NCCL(ncclCommSplit(self->comm, 0, 0, &idle[0], NULL));
    const struct link_session *session =
        link_session_of(&group_of(self->comm)->members[!self->rank]);
    job_barrier();
    if (self->rank == 0)
        NCCL(ncclCommDestroy(idle[0]));
    job_barrier();
    AWAIT(pairs_polled(self->comm, !self->rank) == 0);
    CHECK(session->pair_count == 2);
    job_barrier();
    if (self->rank == 1)
        NCCL(ncclCommDestroy(idle[0]));
    AWAIT(session->pair_count == 1);
    job_barrier();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(idle_communicators_get_no_tick_and_no_poll_and_still_work),
        cmocka_unit_test(a_program_that_starts_with_no_call_wakes_its_communicator),
        cmocka_unit_test(a_graph_is_replayed_on_a_sleeping_communicator),
        cmocka_unit_test(a_sleeper_acknowledges_slots_and_compares_call_logs),
        cmocka_unit_test(a_destroyed_communicator_sleeps_until_its_peer_lets_go_too),
    };
    return RUN_TESTS(tests, argc, argv);
}
