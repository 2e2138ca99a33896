/* A rank that meets a limit names it, and nobody waits for that rank for ever. */
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/call.h"

static rlim_t set_limit(unsigned resource, rlim_t value) {
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    CHECK(setrlimit(resource, &(struct rlimit){value, limit.rlim_max}) == 0);
    return limit.rlim_cur;
}

RANKS_TEST(a_call_with_no_memory_for_its_rings_fails_on_every_rank, 2, OVER_TCP) {
    enum { COUNT = 1 << 20 };
    char pages[64];
    void *buffer = device_allocate(COUNT * sizeof(int));
    job_barrier();
    CHECK(base_read_line(pages, sizeof pages, "/proc/self/statm"));
    rlim_t used = strtoull(pages, NULL, 10) * (rlim_t)sysconf(_SC_PAGESIZE);
    rlim_t before = set_limit(RLIMIT_AS, self->rank ? used + (1 << 20) : used << 8);
    ncclResult_t got = ncclAllReduce(buffer, buffer, COUNT, ncclInt32, ncclSum, self->comm, NULL);
    set_limit(RLIMIT_AS, before);
    REFUSED(got, self->rank ? ncclSystemError : ncclRemoteError, "`ulimit -v`");
    CHECK(self->rank || strstr(ncclGetLastError(NULL), "needs rank 1 (host host1"));
    /* It must not be taken for the call that the other rank made. */
    REFUSED(ncclAllReduce(buffer, buffer, COUNT, ncclInt32, ncclSum, self->comm, NULL), got,
            "this communicator has failed");
    job_barrier();
}

/* Rank 0 has descriptors enough to make the id, and to give the init up once rank 1 has failed. */
static void connect_with_few_descriptors(int rank, void *spare) {
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    char words[64];
    config.blocking = rank;
    setenv("BRAID_DEVICE", "cpu", true);
    setenv("NCCL_HOSTID", rank && *(int *)spare % 2 ? "far" : "near", true);
    ncclUniqueId id = rank_share_id(&(struct rank){.rank = rank}, 0);
    int limit = dup(STDERR_FILENO);
    close(limit);
    limit += *(int *)spare / 2;
    if (rank)
        set_limit(RLIMIT_NOFILE, (rlim_t)limit);
    base_format(words, sizeof words, "the limit is %d descriptors", limit);
    ncclResult_t got = ncclCommInitRankConfig(&comm, 2, id, rank, &config);
    if (rank && (got != ncclSuccess || *(int *)spare < 2))
        REFUSED(got, got == ncclRemoteError ? got : ncclSystemError, words);
    job_barrier();
    NCCL(ncclCommAbort(comm));
}

static void a_rank_with_too_few_descriptors_to_connect_names_the_limit(void **state) {
    (void)state;
    for (int spare = 0; spare < 2 * 14; spare++)
        job_run(2, connect_with_few_descriptors, &spare);
}

static ncclResult_t init_alone(void) {
    ncclComm_t comm;
    ncclResult_t got = ncclCommInitAll(&comm, 1, NULL);
    return got == ncclSuccess ? ncclCommDestroy(comm) : got;
}

struct limit {
    unsigned resource;
    rlim_t spare;
    const char *words;
};

static void init_within(int rank, void *context) {
    const struct limit *limit = context;
    struct rlimit before;
    char pages[64];
    (void)rank;
    setenv("BRAID_DEVICE", "cpu", true);
    CHECK(base_read_line(pages, sizeof pages, "/proc/self/statm"));
    rlim_t used = limit->resource == RLIMIT_AS
                      ? strtoull(pages, NULL, 10) * (rlim_t)sysconf(_SC_PAGESIZE)
                      : 1;
    /* The limit on threads does not bind root. It counts all of a user's, and this one has none. */
    if (limit->resource == RLIMIT_NPROC && geteuid() == 0)
        (void)!setuid(61234);
    CHECK(getrlimit(limit->resource, &before) == 0);
    CHECK(!setrlimit(limit->resource, &(struct rlimit){used + limit->spare, before.rlim_max}));
    ncclResult_t got = init_alone();
    CHECK(setrlimit(limit->resource, &before) == 0);
    if (got != ncclSuccess && !strstr(ncclGetLastError(NULL), "memory"))
        REFUSED(got, ncclSystemError, limit->words);
    CHECK(got != ncclSuccess || limit->spare || geteuid() == 0);
    NCCL(init_alone());
}

static void an_init_that_lacks_threads_or_address_space_says_so_and_can_be_repeated(void **state) {
    (void)state;
    for (rlim_t spare = 0; spare < 7; spare++)
        job_run(1, init_within, &(struct limit){RLIMIT_NPROC, spare, "`ulimit -u`"});
    for (rlim_t spare = 0; spare < 16 << 20; spare += 1 << 20)
        job_run(1, init_within, &(struct limit){RLIMIT_AS, spare, "`ulimit -v`"});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_with_no_memory_for_its_rings_fails_on_every_rank),
        cmocka_unit_test(a_rank_with_too_few_descriptors_to_connect_names_the_limit),
        cmocka_unit_test(an_init_that_lacks_threads_or_address_space_says_so_and_can_be_repeated),
    };
    return RUN_TESTS(tests, argc, argv);
}
