/* A rank that meets a limit names it, and nobody waits for that rank for ever. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "link/pool.h"
#include "support/call.h"
#include "wire/verbs_device.h"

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

static struct ibv_device mock_device = {.name = "mock0"};
static struct ibv_context mock_context = {.device = &mock_device, .cmd_fd = -1};

static struct ibv_device **list_devices(int *count) { // NOLINT(readability-non-const-parameter)
    static struct ibv_device *list[] = {&mock_device, NULL};
    (void)count;
    return list;
}

static void free_devices(struct ibv_device **list) {
    (void)list;
}

static struct ibv_context *open_device(struct ibv_device *device) {
    CHECK(device == &mock_device);
    mock_context.async_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return &mock_context;
}

static int query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    (void)context, (void)limits;
    return 0;
}

static struct ibv_pd *make_protection(struct ibv_context *context) {
    static struct ibv_pd protection;
    protection.context = context;
    return &protection;
}

static int get_no_event(struct ibv_context *context, struct ibv_async_event *event) {
    (void)context, (void)event;
    errno = EAGAIN;
    return -1;
}

/* As the kernel answers beyond the limit. */
static struct ibv_mr *refuse_memory(struct ibv_pd *protection, void *at, size_t size, int access) {
    (void)protection, (void)at, (void)size, (void)access;
    errno = ENOMEM;
    return NULL;
}

static void register_beyond_memlock(int rank, void *unused) {
    char why[BASE_TEXT_MAX];
    struct link_pool pool;
    struct link_block *ring;
    (void)rank, (void)unused;
    CHECK(!wire_verbs_prepare("absent0", why) && verbs.reg_mr);
    verbs = (struct verbs_library){.get_device_list = list_devices,
                                   .free_device_list = free_devices,
                                   .open_device = open_device,
                                   .query_device = query_device,
                                   .alloc_pd = make_protection,
                                   .get_async_event = get_no_event,
                                   .reg_mr = refuse_memory};
    CHECK(wire_verbs_prepare("mock0", why));
    set_limit(RLIMIT_MEMLOCK, 32 << 10);
    link_pool_init(&pool, 0, link_pool_map, NULL);
    CHECK(link_pool_take(&pool, 1 << 20, true, &ring) == ERR_SYSTEM && !ring);
    CHECK(strstr(base_last_error(), "cannot register 1024 KiB with mock0"));
    CHECK(strstr(base_last_error(), "the memlock limit is 32 KiB: run `ulimit -l unlimited`"));
}

static void a_ring_that_the_nic_cannot_register_names_the_memlock_limit(void **state) {
    (void)state;
    job_run(1, register_beyond_memlock, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_with_no_memory_for_its_rings_fails_on_every_rank),
        cmocka_unit_test(a_rank_with_too_few_descriptors_to_connect_names_the_limit),
        cmocka_unit_test(a_ring_that_the_nic_cannot_register_names_the_memlock_limit),
    };
    return RUN_TESTS(tests, argc, argv);
}
