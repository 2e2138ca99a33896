/* Ids that nobody uses, or not for a long time. */
#include <sys/resource.h>

#include "support/usage.h"
#include "unit/bootstrap/ranks.h"

enum { IDS = 5000, HEAP_EACH = 64 };

static ncclUniqueId ids[IDS];

static void init_and_use(ncclUniqueId id, int rank) {
    ncclComm_t comm;
    job_share(&id, sizeof id, 0);
    NCCL(ncclCommInitRank(&comm, 2, id, rank));
    check_sum(comm, 2, rank);
    NCCL(ncclCommDestroy(comm));
}

JOB_TEST(thousands_of_unused_ids_cost_no_thread_or_descriptor_and_all_still_work, 2) {
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}) == 0);
    if (rank == 0) {
        NCCL(ncclGetUniqueId(&ids[0]));
        struct usage first = usage_now();
        for (int i = 1; i < IDS; i++)
            NCCL(ncclGetUniqueId(&ids[i]));
        struct usage all = usage_now();
        CHECK(all.threads == first.threads && all.descriptors == first.descriptors);
        CHECK(all.heap < first.heap + (size_t)IDS * HEAP_EACH);
    }
    const int chosen[] = {0, IDS - 1, IDS / 2, 1};
    for (size_t i = 0; i < COUNT_OF(chosen); i++)
        init_and_use(ids[chosen[i]], rank);
    ncclComm_t comm;
    if (rank == 0)
        REFUSED(ncclCommInitRank(&comm, 1, ids[0], 0), ncclSystemError, "an id serves only once");
}

static void *fail_to_join(void *id) {
    struct bootstrap_roster roster;
    CHECK(bootstrap_join(id, 2, 1, &(struct writer){0}, NULL, &roster) != OK);
    return NULL;
}

JOB_TEST(the_listener_and_its_thread_end_with_the_last_id, 1) {
    struct bootstrap_id made[3];
    struct bootstrap_roster roster;
    pthread_t waiter;
    uint16_t ports[PORTS_MAX];
    struct usage before = usage_now();
    for (size_t i = 0; i < COUNT_OF(made); i++)
        CHECK(bootstrap_id_create(&made[i]) == OK);
    CHECK(listening_ports(ports) == 1);
    CHECK(pthread_create(&waiter, NULL, fail_to_join, &made[0]) == 0);
    CHECK(bootstrap_join(&made[1], 1, 0, &(struct writer){0}, NULL, &roster) == OK);
    free(roster.storage);
    bootstrap_id_discard(&made[0]);
    CHECK(pthread_join(waiter, NULL) == 0);
    CHECK(listening_ports(ports) == 1);
    bootstrap_id_discard(&made[2]);
    AWAIT(usage_now().threads == before.threads && usage_now().descriptors == before.descriptors);
    CHECK(bootstrap_join(&made[2], 1, 0, &(struct writer){0}, NULL, &roster) == ERR_SYSTEM);
    CHECK(strstr(base_last_error(), "Connection refused"));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(thousands_of_unused_ids_cost_no_thread_or_descriptor_and_all_still_work),
        cmocka_unit_test(the_listener_and_its_thread_end_with_the_last_id),
    };
    return RUN_TESTS(tests, argc, argv);
}
