/* The small print of the interface: structs of every age, queries, and calls that do little. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/call.h"

#define BAD(call, words) REFUSED(call, ncclInvalidArgument, words)

/* A copy of a struct's first bytes, after which any access faults. */
static void *at_edge(const void *bytes, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages =
        mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return memcpy(pages + page - size, bytes, size);
}

RANKS_TEST(every_generation_of_the_config_is_read_to_its_own_end, 1, OVER_SHM) {
    static const unsigned generations[][2] = {{21400, 24}, {21700, 40},  {21800, 48},
                                              {22700, 72}, {22809, 80},  {22902, 88},
                                              {23007, 96}, {23203, 120}, {30000, 200}};
    for (size_t i = 0; i < COUNT_OF(generations); i++) {
        ncclComm_t comm;
        union {
            ncclConfig_t config;
            uint8_t bytes[200];
        } given = {NCCL_CONFIG_INITIALIZER};
        given.config.version = generations[i][0];
        given.config.size = generations[i][1];
        given.config.blocking = 0;
        given.config.maxCTAs = 4;
        ncclConfig_t *config = at_edge(&given, given.config.size);
        CHECK(ncclCommInitRankConfig(&comm, 1, rank_share_id(self, 0), 0, config) ==
              ncclInProgress);
        NCCL(rank_settle(comm, ncclInProgress));
        NCCL(ncclCommDestroy(comm));
    }
}

RANKS_TEST(a_name_appears_in_errors_if_the_configs_version_has_one, 2, OVER_SHM) {
    void *word = device_allocate(sizeof(int));
    for (unsigned version = 22600; version <= 22700; version += 100) {
        ncclComm_t comm;
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.version = version;
        config.commName = "tensor-parallel";
        NCCL(ncclCommSplit(self->comm, 0, 0, &comm, &config));
        job_barrier();
        if (self->rank == 0) {
            REFUSED(rank_await_error(comm, ncclRecv(word, 1, ncclInt32, 1, comm, self->stream)),
                    ncclRemoteError, "needs rank 1");
            CHECK(!strstr(ncclGetLastError(NULL), "tensor-parallel: ") == (version < 22700));
        }
        NCCL(ncclCommAbort(comm));
        device_wait(self->stream);
    }
    NCCL(ncclMemFree(word));
}

RANKS_TEST(properties_say_that_there_is_no_device_api_and_fit_the_caller, 2, OVER_SHM) {
    ncclCommProperties_t all = NCCL_COMM_PROPERTIES_INITIALIZER;
    all.deviceApiSupport = all.hostRmaSupport = all.cftSupport = true;
    all.ginType = 77;
    ncclCommProperties_t *old = at_edge(&all, 40);
    NCCL(ncclCommQueryProperties(self->comm, &all));
    CHECK(all.rank == self->rank && all.nRanks == 2 && all.cudaDev == 0 && all.nLsaTeams == 2);
    CHECK(!all.deviceApiSupport && !all.hostRmaSupport && !all.cftSupport && !all.ginType);
    int device = -1;
    NCCL(ncclCommCuDevice(self->comm, &device));
    CHECK(device == all.cudaDev);
    uint64_t hash = all.commHash;
    job_share(&hash, sizeof hash, 0);
    CHECK(hash && hash == all.commHash);

    const unsigned head[] = {40, 0, NCCL_API_MAGIC, NCCL_VERSION(2, 29, 3)};
    NCCL(ncclCommQueryProperties(self->comm, memcpy(old, head, sizeof head)));
    memcpy(&all, old, 40);
    CHECK(all.nRanks == 2 && !all.deviceApiSupport && all.ginType == 77);
    all.magic = 0;
    BAD(ncclCommQueryProperties(self->comm, &all), "NCCL_COMM_PROPERTIES_INITIALIZER");
}

static uint64_t stat_of(const struct rank *self, ncclCommMemStat_t stat) {
    uint64_t value = UINT64_MAX;
    NCCL(ncclCommMemStats(self->comm, stat, &value));
    return value;
}

static void count_memory(struct rank *self) {
    uint64_t idle = stat_of(self, ncclStatGpuMemTotal);
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 1 << 20});
    CHECK(idle > 0 && stat_of(self, ncclStatGpuMemTotal) > idle + (1 << 20));
    CHECK(stat_of(self, ncclStatGpuMemPersist) == stat_of(self, ncclStatGpuMemTotal));
    NCCL(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    CHECK(stat_of(self, ncclStatGpuMemSuspended) == 1 && !stat_of(self, ncclStatGpuMemSuspend));
    NCCL(ncclCommResume(self->comm));
    CHECK(stat_of(self, ncclStatGpuMemSuspended) == 0);
    BAD(ncclCommMemStats(self->comm, (ncclCommMemStat_t)4, &idle), "stat is 4");
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
}

/* A process's first communicator has bulk rings already, if it has tried packing. */
RANKS_TEST(memory_is_counted_as_rings_are_made_and_survives_a_suspend, 2, OVER_TCP) {
    struct rank child = *self;
    NCCL(ncclCommSplit(self->comm, 0, 0, &child.comm, NULL));
    count_memory(&child);
    NCCL(ncclCommDestroy(child.comm));
}

RANKS_TEST(registered_buffers_and_windows_are_null_and_still_work, 2, OVER_SHM) {
    struct call call = {ALL_REDUCE, ncclInt32, .count = 1000};
    void *handle = &call;
    void *pointer = &call;
    ncclWindow_t window = handle;
    call_open(&call, self);
    NCCL(ncclGroupStart());
    NCCL(ncclCommRegister(self->comm, call.memory, call.bytes, &handle));
    NCCL(ncclCommWindowRegister(self->comm, call.memory, call.bytes, &window,
                                NCCL_WIN_COLL_SYMMETRIC));
    NCCL(ncclGroupEnd());
    NCCL(ncclWinGetUserPtr(self->comm, window, &pointer));
    CHECK(!handle && !window && !pointer);
    call_fill(&call);
    call_issue(&call, self->stream);
    call_check(&call);
    NCCL(ncclCommWindowDeregister(self->comm, window));
    NCCL(ncclCommDeregister(self->comm, handle));
    call_close(&call);
    NCCL(ncclMemAlloc(&pointer, 0));
    NCCL(ncclMemFree(pointer));
}

/* Rank 1 makes the plain calls, so the signatures show that each pair is the same call. */
RANKS_TEST(a_collective_with_a_config_is_the_plain_one, 2, OVER_SHM) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    int *in = device_allocate(4 * sizeof(int));
    int *out = in + 2;
    int values[4] = {3 + self->rank, 5};
    device_put(in, values, sizeof values, self->stream);
#define EITHER(plain, with_config, given, ...)                                                     \
    NCCL(self->rank ? plain(in, out, 1, __VA_ARGS__, self->comm, self->stream)                     \
                    : with_config(in, out, 1, __VA_ARGS__, self->comm, self->stream, given))
    EITHER(ncclAllGather, ncclAllGatherConfig, NULL, ncclInt32);
    EITHER(ncclReduceScatter, ncclReduceScatterConfig, &config, ncclInt32, ncclMax);
    EITHER(ncclBroadcast, ncclBroadcastConfig, &config, ncclInt32, 1);
    EITHER(ncclReduce, ncclReduceConfig, &config, ncclInt32, ncclMin, 1);
    EITHER(ncclAlltoAll, ncclAlltoAllConfig, &config, ncclInt32);
    EITHER(ncclGather, ncclGatherConfig, &config, ncclInt32, 1);
    EITHER(ncclScatter, ncclScatterConfig, &config, ncclInt32, 1);
    /* As it was before it had an event. */
    config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
    EITHER(ncclAllReduce, ncclAllReduceConfig, at_edge(&config, config.size), ncclInt32, ncclProd);
    device_get(values, in, sizeof values, self->stream);
    CHECK(values[2] == 12);
    config.magic = 0;
    BAD(ncclAllGatherConfig(in, out, 1, ncclInt32, self->comm, self->stream, &config),
        "NCCL_COLLCONFIG_INITIALIZER");
    NCCL(ncclMemFree(in));
}

GPU_RANKS_TEST(a_configs_event_fires_when_its_call_starts_and_not_before, 2, OVER_SHM) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    void *word = device_allocate(sizeof(int));
    config.launchCompletionEvent = device_event();
    for (int call = 0; call < 2; call++) {
        if (self->rank == 1)
            job_barrier();
        NCCL(ncclAllReduceConfig(word, word, 1, ncclInt32, ncclSum, self->comm, self->stream,
                                 call ? &config : NULL));
    }
    if (self->rank == 0) {
        CHECK(device_query_event(config.launchCompletionEvent) == DEVICE_BUSY);
        job_barrier();
        while (device_query_event(config.launchCompletionEvent) == DEVICE_BUSY)
            base_sleep(MILLISECOND);
        CHECK(device_query(self->stream) == DEVICE_BUSY);
        job_barrier();
    }
    device_wait(self->stream);
}

static float simulate(const struct rank *self, size_t count) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    NCCL(ncclGroupStart());
    NCCL(ncclAllReduce(&info, &info, count, ncclInt8, ncclSum, self->comm, self->stream));
    NCCL(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

RANKS_TEST(a_simulated_group_is_predicted_closed_and_never_run, 2, OVER_SHM) {
    if (self->rank == 0) {
        float small = simulate(self, 1000);
        CHECK(small > 0 && simulate(self, 1 << 28) > 100 * small);
        NCCL(ncclGroupStart());
        BAD(ncclGroupSimulateEnd(NULL), "simInfo is NULL");
        REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no ncclGroupStart");
    }
    call_try(self, (struct call){ALL_GATHER, ncclInt32, .count = 5});
}

static void *use_outside_the_group(void *self) {
    device_start();
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "on this thread");
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 5});
    return NULL;
}

RANKS_TEST(a_group_belongs_to_its_thread_and_a_communicator_to_none, 2, OVER_SHM) {
    pthread_t thread;
    NCCL(ncclGroupStart());
    CHECK(pthread_create(&thread, NULL, use_outside_the_group, self) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    NCCL(ncclGroupEnd());
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 5});
}

RANKS_TEST(an_empty_collective_needs_no_peer_and_alltoall_in_place_ends, 2, OVER_SHM) {
    void *both = device_allocate(2 << 20);
    if (self->rank == 0)
        NCCL(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclSum, self->comm, self->stream));
    NCCL(ncclAlltoAll(both, both, 1 << 20, ncclInt8, self->comm, self->stream));
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 5});
    NCCL(ncclMemFree(both));
}

RANKS_TEST(one_rank_alone_still_scales, 1, OVER_SHM) {
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    int *word = device_allocate(sizeof(int));
    int value = 7;
    ncclRedOp_t op;
    device_put(word, &value, sizeof value, self->stream);
    NCCL(ncclRedOpCreatePreMulSum(&op, &value, ncclInt32, ncclScalarHostImmediate, self->comm));
    value = 0;
    NCCL(ncclAllReduce(word, word, 1, ncclInt32, op, self->comm, self->stream));
    device_get(&value, word, sizeof value, self->stream);
    CHECK(op >= ncclNumOps && value == 49);
    NCCL(ncclMemFree(word));
}

RANKS_TEST(a_forked_child_cannot_harm_its_parents_communicator, 2, OVER_TCP) {
    int status;
    pid_t child = fork();
    if (!child) {
        REFUSED(ncclSend(NULL, 0, ncclInt8, 0, self->comm, NULL), ncclInvalidUsage, "forked");
        NCCL(ncclCommAbort(self->comm));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
}

GPU_RANKS_TEST(a_thread_with_no_context_inits_and_calls_and_still_has_none, 2, OVER_SHM) {
    struct rank other = *self;
    struct call call = {ALL_REDUCE, ncclInt32, .count = 100};
    ncclUniqueId id = rank_share_id(self, 0);
    call_open(&call, &other);
    call_fill(&call);
    device_drop_context();
    NCCL(ncclCommInitRank(&other.comm, 2, id, self->rank));
    call_issue(&call, self->stream);
    NCCL(ncclCommDestroy(other.comm));
    CHECK(!device_has_context());
    device_start();
    call_check(&call);
}

GPU_RANKS_TEST(a_group_cannot_mix_captured_and_eager_streams, 1, OVER_SHM) {
    cudaStream_t streams[] = {self->stream, device_stream()};
    int *words = device_allocate(2 * sizeof(int));
    device_capture(streams[0]);
    NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        NCCL(ncclAllReduce(words, words + 1, 1, ncclInt32, ncclSum, self->comm, streams[i]));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "captured");
    device_forget(device_end_capture(streams[0]));
}

static void ask_the_library(int rank, void *unused) {
    (void)rank, (void)unused;
    int version;
    CHECK(strcmp(ncclGetLastError(NULL), "") == 0);
    CHECK(ncclGetErrorString((ncclResult_t)-1)[0] && ncclGetErrorString(ncclInProgress)[0]);
    NCCL(ncclGetVersion(&version));
    CHECK(version == NCCL_VERSION_CODE);
    setenv("BRAID_NCCL_VERSION", "23203", true);
    NCCL(ncclGetVersion(&version));
    CHECK(version == 23203);
    ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    NCCL(ncclSetEncryption(&encryption));
    encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
    REFUSED(ncclSetEncryption(&encryption), ncclInvalidUsage, "does not encrypt");
}

static void the_library_gives_its_version_and_will_not_pretend_to_encrypt(void **state) {
    (void)state;
    job_run(1, ask_the_library, NULL);
}

static void read_numbers(void) {
    ncclParamHandle_t timeout;
    int16_t number;
    const char *text;
    NCCL(ncclParamBind(&timeout, "BRAID_TIMEOUT"));
    NCCL(ncclParamGetI16(timeout, &number));
    NCCL(ncclParamGetStr(timeout, &text));
    CHECK(number == 300 && strcmp(text, "300") == 0);
    BAD(ncclParamGetI8(timeout, &(int8_t){0}), "does not fit");
    BAD(ncclParamGetU8(timeout, &(uint8_t){0}), "BRAID_TIMEOUT is 300, which does not fit");
    BAD(ncclParamGetU8((ncclParamHandle_t)&number, &(uint8_t){0}), "did not come from");
    BAD(ncclParamBind(&timeout, "NCCL_PROTO"), "no setting called NCCL_PROTO");
}

static void read_wider_numbers(void) {
    ncclParamHandle_t index;
    int32_t narrow;
    int64_t wide;
    NCCL(ncclParamBind(&index, "NCCL_IB_GID_INDEX"));
    NCCL(ncclParamGetI32(index, &narrow));
    NCCL(ncclParamGetI64(index, &wide));
    CHECK(narrow == -1 && wide == -1);
    BAD(ncclParamGetU16(index, &(uint16_t){0}), "is -1, which does not fit");
    BAD(ncclParamGetU32(index, &(uint32_t){0}), "is -1, which does not fit");
    BAD(ncclParamGetU64(index, &(uint64_t){0}), "is -1, which does not fit");
}

/* Whether `words` are among what a function of the library's writes to stdout. */
static bool prints(void (*function)(void), const char *words) {
    char text[4096] = "";
    int file = memfd_create("stdout", 0);
    CHECK(dup2(file, STDOUT_FILENO) == STDOUT_FILENO);
    function();
    CHECK(pread(file, text, sizeof text - 1, 0) >= 0 && close(file) == 0);
    return strstr(text, words);
}

static void read_parameters(int rank, void *unused) {
    (void)rank, (void)unused;
    ncclParamHandle_t net;
    const char **keys;
    const char *text;
    char raw[7];
    int count;
    int length;
    setenv("BRAID_TIMEOUT", "300", true);
    setenv("NCCL_NET", "Socket", true);
    read_numbers();
    read_wider_numbers();
    CHECK(prints(ncclParamDumpAll, "\nNCCL_NET=Socket\n"));
    setenv("NCCL_DEBUG", "VERSION", true);
    CHECK(prints(ncclResetDebugInit, "stands in for NCCL"));
    NCCL(ncclParamBind(&net, "NCCL_NET"));
    BAD(ncclParamGetI64(net, &(int64_t){0}), "NCCL_NET is text");
    BAD(ncclParamGet(net, raw, 6, &length), "takes 7 bytes");
    NCCL(ncclParamGet(net, raw, sizeof raw, &length));
    CHECK(length == 7 && strcmp(raw, "Socket") == 0);
    NCCL(ncclParamGetAllParameterKeys(&keys, &count));
    CHECK(count == SETTING_COUNT);
    for (int i = 0; i < count; i++) {
        NCCL(ncclParamGetParameter(keys[i], &text, &length));
        CHECK((size_t)length == strlen(text));
    }
}

static void parameters_are_the_settings(void **state) {
    (void)state;
    job_run(1, read_parameters, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_generation_of_the_config_is_read_to_its_own_end),
        cmocka_unit_test(a_name_appears_in_errors_if_the_configs_version_has_one),
        cmocka_unit_test(properties_say_that_there_is_no_device_api_and_fit_the_caller),
        cmocka_unit_test(memory_is_counted_as_rings_are_made_and_survives_a_suspend),
        cmocka_unit_test(registered_buffers_and_windows_are_null_and_still_work),
        cmocka_unit_test(a_collective_with_a_config_is_the_plain_one),
        cmocka_unit_test(a_configs_event_fires_when_its_call_starts_and_not_before),
        cmocka_unit_test(a_simulated_group_is_predicted_closed_and_never_run),
        cmocka_unit_test(a_group_belongs_to_its_thread_and_a_communicator_to_none),
        cmocka_unit_test(an_empty_collective_needs_no_peer_and_alltoall_in_place_ends),
        cmocka_unit_test(one_rank_alone_still_scales),
        cmocka_unit_test(a_forked_child_cannot_harm_its_parents_communicator),
        cmocka_unit_test(a_thread_with_no_context_inits_and_calls_and_still_has_none),
        cmocka_unit_test(a_group_cannot_mix_captured_and_eager_streams),
        cmocka_unit_test(the_library_gives_its_version_and_will_not_pretend_to_encrypt),
        cmocka_unit_test(parameters_are_the_settings),
    };
    return RUN_TESTS(tests, argc, argv);
}
