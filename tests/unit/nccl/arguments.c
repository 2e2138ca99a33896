/* Bad input gets NCCL's code and a message that names the argument, and harms nothing. */
#include <dlfcn.h>

#include "support/call.h"

#define BAD(call, words) REFUSED(call, ncclInvalidArgument, words)

RANKS_TEST(bad_arguments_to_calls_are_named, 2, OVER_SHM) {
    ncclComm_t comm = self->comm;
    uint8_t *p = device_allocate(64);
    BAD(ncclAllReduce(p, p, 1, ncclInt32, ncclSum, NULL, NULL), "ncclAllReduce: comm is NULL");
    BAD(ncclAllGather(p, p, 1, ncclInt32, (ncclComm_t) & (uint64_t[64]){0}, NULL), "comm is not");
    BAD(ncclAllReduce(p, p, 1, ncclNumTypes, ncclSum, comm, NULL), "datatype is 12");
    BAD(ncclSend(p, 1, (ncclDataType_t)-1, 0, comm, NULL), "datatype is -1");
    BAD(ncclReduceScatter(p, p, 1, ncclInt32, ncclNumOps, comm, NULL), "op is 5");
    BAD(ncclReduce(p, p, 1, ncclInt32, (ncclRedOp_t)-3, 0, comm, NULL), "op is -3");
    BAD(ncclBroadcast(p, p, 1, ncclInt32, 2, comm, NULL), "root is 2");
    BAD(ncclReduce(p, p, 1, ncclInt32, ncclSum, -1, comm, NULL), "root is -1");
    BAD(ncclSend(p, 1, ncclInt32, 2, comm, NULL), "ncclSend: peer is 2");
    BAD(ncclRecv(p, 1, ncclInt32, -1, comm, NULL), "ncclRecv: peer is -1");
    BAD(ncclAllReduce(NULL, p, 1, ncclInt32, ncclSum, comm, NULL), "sendbuff is NULL");
    BAD(ncclAllGather(p, NULL, 1, ncclInt32, comm, NULL), "recvbuff is NULL");
    BAD(ncclAllReduce(p + 1, p, 1, ncclInt32, ncclSum, comm, NULL), "not aligned");
    BAD(ncclAllGather(p, p, SIZE_MAX / 2, ncclInt32, comm, NULL), "count is");
    BAD(ncclCommCount(comm, NULL), "count is NULL");
    BAD(ncclCommUserRank(NULL, &(int){0}), "comm is NULL");
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 5});
    NCCL(ncclMemFree(p));
}

RANKS_TEST(an_operator_serves_one_type_until_it_is_destroyed, 1, OVER_SHM) {
    ncclComm_t comm = self->comm;
    void *p = device_allocate(64);
    float scale = 2;
    ncclRedOp_t op;
    BAD(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat32, (ncclScalarResidence_t)2, comm),
        "residence is 2");
    NCCL(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat32, ncclScalarHostImmediate, comm));
    BAD(ncclAllReduce(p, p, 1, ncclInt32, op, comm, NULL), "op was made for float32");
    NCCL(ncclRedOpDestroy(op, comm));
    BAD(ncclAllReduce(p, p, 1, ncclFloat32, op, comm, NULL), "op is");
    BAD(ncclRedOpDestroy(ncclSum, comm), "op 0");
    NCCL(ncclMemFree(p));
}

RANKS_TEST(bad_arguments_to_init_are_named, 1, OVER_SHM) {
    ncclComm_t comm;
    ncclUniqueId id = rank_share_id(self, 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    BAD(ncclGetUniqueId(NULL), "uniqueId is NULL");
    BAD(ncclCommInitRank(NULL, 1, id, 0), "comm is NULL");
    BAD(ncclCommInitRank(&comm, 0, id, 0), "nranks is 0");
    BAD(ncclCommInitRank(&comm, 2, id, 2), "rank is 2");
    BAD(ncclCommInitRank(&comm, 1, (ncclUniqueId){"\x93\x17"}, 0), "not made by Braid");
    CHECK(!comm);
    config.blocking = 2;
    BAD(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking is 2");
    config.magic = 0;
    BAD(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "NCCL_CONFIG_INITIALIZER");
    NCCL(ncclCommInitRank(&comm, 1, id, 0));
    NCCL(ncclCommDestroy(comm));
    CHECK(ncclCommInitRank(&comm, 1, id, 0) != ncclSuccess);
    CHECK(strstr(ncclGetLastError(NULL), "an id serves only once"));
}

RANKS_TEST(paths_are_described_within_the_buffer, 2, OVER_SHM) {
    char text[4] = "xxx";
    NCCL(braidCommDescribePaths(self->comm, 1 - self->rank, text, 3));
    CHECK(strcmp(text, "SH") == 0 || strcmp(text, "P2") == 0);
    job_barrier(); /* A peer that has ended has no paths. */
    NCCL(braidCommDescribePaths(self->comm, self->rank, text, sizeof text));
    CHECK(!text[0]);
    BAD(braidCommDescribePaths(self->comm, 2, text, sizeof text), "peer is 2");
    BAD(braidCommDescribePaths(self->comm, -1, text, sizeof text), "peer is -1");
    BAD(braidCommDescribePaths(self->comm, 0, NULL, 1), "text is NULL");
    BAD(braidCommDescribePaths(self->comm, 0, text, 0), "size is 0");
}

RANKS_TEST(a_function_that_braid_lacks_says_so, 1, OVER_SHM) {
    ncclResult_t (*create)(ncclComm_t, void *, void *) = dlsym(RTLD_DEFAULT, "ncclDevCommCreate");
    REFUSED(create(self->comm, NULL, NULL), ncclInvalidUsage, "ncclDevCommCreate: Braid has no");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_arguments_to_calls_are_named),
        cmocka_unit_test(an_operator_serves_one_type_until_it_is_destroyed),
        cmocka_unit_test(paths_are_described_within_the_buffer),
        cmocka_unit_test(bad_arguments_to_init_are_named),
        cmocka_unit_test(a_function_that_braid_lacks_says_so),
    };
    return RUN_TESTS(tests, argc, argv);
}
