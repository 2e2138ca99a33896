/* A split, a shrink or a grow that fails on one rank, which then lives on and keeps the parent. */
#include <stdlib.h>
#include <unistd.h>

#include "comm/private.h"
#include "exec/backend.h"
#include "support/call.h"

#define CAUSE "see `ulimit -v`"

static const struct exec_backend *sound;
static struct exec_backend faulty;
static atomic_int opens_left;

static result open_or_fail(struct exec *exec) {
    const struct link_pool *pool = &exec->device->local_pool;
    uint8_t *bytes;
    return opens_left-- == 0 ? pool->allocate(pool->owner, SIZE_MAX / 4, &bytes)
                             : sound->open(exec);
}

/* One of this process's next communicators cannot be made: the one after `good` others. */
static void fail_after(const struct rank *self, int good) {
    struct exec_device *device = ((struct comm *)self->comm)->device;
    opens_left = good;
    if (sound)
        return;
    faulty = *(sound = device->backend);
    faulty.open = open_or_fail;
    device->backend = &faulty;
}

static void expect_failure(const struct rank *self, int culprit, ncclResult_t got) {
    char name[32];
    base_format(name, sizeof name, "needs rank %d (host", culprit);
    REFUSED(got, self->rank == culprit ? ncclSystemError : ncclRemoteError, CAUSE);
    CHECK(self->rank == culprit || strstr(ncclGetLastError(NULL), name));
}

static void use_and_destroy(const struct rank *self, ncclComm_t comm) {
    struct rank child = rank_in(self, comm);
    call_try(&child, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(comm));
}

RANKS_TEST(a_split_fails_for_that_color_alone_and_can_be_made_again, 5, OVER_BOTH) {
    ncclComm_t child;
    if (self->rank == 2)
        fail_after(self, 0);
    ncclResult_t got = ncclCommSplit(self->comm, self->rank % 2, 0, &child, NULL);
    if (self->rank % 2 == 0) {
        expect_failure(self, 2, got);
        CHECK(!child);
    } else {
        NCCL(got);
        use_and_destroy(self, child);
    }
    NCCL(ncclCommSplit(self->comm, 0, 0, &child, NULL));
    use_and_destroy(self, child);
}

RANKS_TEST(a_split_that_fails_in_the_background_is_polled_for, 2, OVER_TCP) {
    ncclComm_t parent;
    ncclComm_t child;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    NCCL(ncclCommSplit(self->comm, 0, 0, &parent, &config));
    if (self->rank == 1)
        fail_after(self, 0);
    expect_failure(self, 1, rank_settle(parent, ncclCommSplit(parent, 0, 0, &child, NULL)));
    job_barrier();
    NCCL(ncclCommDestroy(parent));
}

static ncclResult_t shrink(const struct rank *self, ncclComm_t *child) {
    return ncclCommShrink(self->comm, (int[]){self->size - 1}, 1, child, NULL, 0);
}

RANKS_TEST(a_shrink_fails_on_every_survivor_and_takes_its_group_along, 4, OVER_TCP) {
    ncclComm_t children[2];
    if (self->rank == 3)
        return;
    if (self->rank == 1)
        fail_after(self, 0);
    expect_failure(self, 1, shrink(self, &children[0]));

    if (self->rank == 0) {
        fail_after(self, 1);
        NCCL(ncclGroupStart());
        NCCL(shrink(self, &children[0]));
        expect_failure(self, 0, shrink(self, &children[1]));
        expect_failure(self, 0, ncclGroupEnd());
    }
    for (int i = 0; i < 2; i++) {
        if (self->rank != 0)
            expect_failure(self, 0, shrink(self, &children[i]));
        CHECK(!children[i]);
    }
    NCCL(shrink(self, &children[0]));
    use_and_destroy(self, children[0]);
}

#define WARNING "=seven is not a whole number"

/* Each setting is warned of only once. */
static void *init_with_a_warning(void *unused) {
    static const char *const settings[] = {"NCCL_COMM_BLOCKING", "NCCL_SOCKET_RETRY_CNT",
                                           "NCCL_SOCKET_RETRY_SLEEP_MSEC"};
    static size_t used;
    ncclUniqueId id;
    ncclComm_t comm;
    CHECK(used < COUNT_OF(settings) && setenv(settings[used++], "seven", true) == 0);
    NCCL(ncclGetUniqueId(&id));
    NCCL(ncclCommInitRank(&comm, 1, id, 0));
    NCCL(ncclCommDestroy(comm));
    return unused;
}

static void warn_on_another_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, init_with_a_warning, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(strstr(ncclGetLastError(NULL), WARNING));
}

/* Runs after an `open` has failed, and before the partners are told. */
static void close_after_a_warning(struct exec *exec) {
    faulty.close = sound->close;
    warn_on_another_thread();
    sound->close(exec);
}

RANKS_TEST(the_warning_of_another_thread_is_not_sent_as_the_cause, 3, OVER_TCP) {
    enum { SPLIT, SHRINK, SHRINK_IN_A_GROUP };
    for (int call = SPLIT; call <= (self->rank < 2 ? SHRINK_IN_A_GROUP : SPLIT); call++) {
        ncclComm_t child;
        bool grouped = self->rank == 1 && call == SHRINK_IN_A_GROUP;
        if (self->rank == 1) {
            fail_after(self, 0);
            faulty.close = grouped ? sound->close : close_after_a_warning;
        }
        if (grouped)
            NCCL(ncclGroupStart());
        ncclResult_t got =
            call == SPLIT ? ncclCommSplit(self->comm, 0, 0, &child, NULL) : shrink(self, &child);
        if (grouped) {
            warn_on_another_thread();
            got = ncclGroupEnd();
        }
        if (self->rank == 1)
            REFUSED(got, ncclSystemError, WARNING);
        else
            expect_failure(self, 1, got);
    }
    job_barrier();
}

RANKS_TEST(a_rank_that_is_late_for_a_shrink_does_not_hide_one_that_is_lost, 4, OVER_TCP) {
    ncclComm_t child;
    job_barrier();
    if (self->rank == 2) {
        NCCL(ncclCommAbort(self->comm));
        self->comm = NULL;
    }
    if (self->rank == 1)
        REFUSED(shrink(self, &child), ncclRemoteError, "needs rank 2 (host");
    job_barrier();
}

/* Of all ranks but the last, which plays the newcomer. */
static ncclComm_t members_of(const struct rank *self) {
    ncclComm_t members;
    int color = self->rank < self->size - 1 ? 0 : NCCL_SPLIT_NOCOLOR;
    NCCL(ncclCommSplit(self->comm, color, 0, &members, NULL));
    return members;
}

static ncclResult_t grow(const struct rank *self, ncclComm_t members, const ncclUniqueId *id) {
    ncclComm_t grown;
    ncclResult_t got = ncclCommGrow(members, self->size, members && self->rank ? NULL : id,
                                    members ? -1 : self->rank, &grown, NULL);
    if (got == ncclSuccess)
        use_and_destroy(self, grown);
    return got;
}

/* It has ended either before the rank called there, or while it waited. */
static void expect_no_rendezvous(ncclResult_t got) {
    REFUSED(got, got == ncclSystemError ? got : ncclRemoteError, "rendezvous");
}

RANKS_TEST(a_grow_fails_on_the_members_and_the_newcomer, 3, OVER_BOTH) {
    ncclComm_t members = members_of(self);
    for (int culprit = 0; culprit < 2; culprit++) {
        ncclUniqueId id = rank_share_id(self, 0);
        if (self->rank == culprit)
            fail_after(self, 0);
        ncclResult_t got = grow(self, members, &id);
        /* When the id's maker fails, the end of its rendezvous can overtake its message. */
        if (self->rank == 0 || self->rank == culprit ||
            (members && !strstr(ncclGetLastError(NULL), "rendezvous")))
            expect_failure(self, culprit, got);
        else
            expect_no_rendezvous(got);
    }
    ncclUniqueId id = rank_share_id(self, 0);
    NCCL(grow(self, members, &id));
    NCCL(ncclCommDestroy(members));
}

RANKS_TEST(a_grow_needs_exactly_one_id, 3, OVER_SHM) {
    ncclComm_t members = members_of(self);
    ncclComm_t grown;
    ncclUniqueId id;
    if (!members)
        return;
    REFUSED(ncclCommGrow(members, 3, NULL, -1, &grown, NULL), ncclInvalidUsage, "no member passed");
    NCCL(ncclCommGetUniqueId(members, &id));
    REFUSED(ncclCommGrow(members, 3, &id, -1, &grown, NULL), ncclInvalidUsage, "another uniqueId");
    NCCL(ncclCommDestroy(members));
}

static result die(struct exec *exec) {
    (void)exec;
    _exit(0);
}

RANKS_TEST(a_grow_names_a_member_that_dies_before_the_rendezvous, 3, OVER_TCP) {
    ncclComm_t members = members_of(self);
    ncclUniqueId id = rank_share_id(self, 0);
    if (self->rank == 1) {
        fail_after(self, 0);
        faulty.open = die;
    }
    ncclResult_t got = grow(self, members, &id);
    if (members)
        REFUSED(got, ncclRemoteError, "ncclCommGrow needs rank 1 (host host1");
    else
        expect_no_rendezvous(got);
    NCCL(ncclCommAbort(members));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_split_fails_for_that_color_alone_and_can_be_made_again),
        cmocka_unit_test(a_split_that_fails_in_the_background_is_polled_for),
        cmocka_unit_test(a_shrink_fails_on_every_survivor_and_takes_its_group_along),
        cmocka_unit_test(the_warning_of_another_thread_is_not_sent_as_the_cause),
        cmocka_unit_test(a_rank_that_is_late_for_a_shrink_does_not_hide_one_that_is_lost),
        cmocka_unit_test(a_grow_fails_on_the_members_and_the_newcomer),
        cmocka_unit_test(a_grow_needs_exactly_one_id),
        cmocka_unit_test(a_grow_names_a_member_that_dies_before_the_rendezvous),
    };
    return RUN_TESTS(tests, argc, argv);
}
