/* With BRAID_DETERMINISTIC=1, a sum has the bits that docs/internals/planner.md defines, whatever
 * the call and the wires. Run in host memory and on the GPU against the one reference, this shows
 * that the two executors agree. Under `braid lab`, the program is one rank of the same check on
 * that cluster. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/number.h"
#include "support/rank.h"

/* A message is ROWS sums over and over. That is prime, so each lands at every kind of place. */
enum { ROWS = 251, RUN_MAX = 16, ELEMENT_MAX = 8 };

struct table {
    ncclDataType_t type;
    ncclRedOp_t op;
    size_t size;
    uint8_t own[ROWS * ELEMENT_MAX], sums[ROWS * ELEMENT_MAX];
};

/* Of both signs and many magnitudes, so that nearly every addition rounds. */
static double value_of(uint32_t row, int rank) {
    uint64_t bits = (row * JOB_RANKS_MAX + (uint64_t)rank + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9U;
    return (double)(int64_t)bits / 0x1p60 / (double)(1U << (bits >> 8) % 8);
}

static void sum_row(const struct table *table, const uint8_t *elements, int ranks, uint8_t *total) {
    _Static_assert(JOB_RANKS_MAX <= 2 * RUN_MAX, "there are at most two runs");
    if (ranks <= RUN_MAX) {
        number_reduce(table->type, table->op, elements, NULL, ranks, total);
        return;
    }
    uint8_t runs[2 * ELEMENT_MAX];
    int first = ranks / 2;
    number_reduce(table->type, table->op, elements, NULL, first, runs);
    number_reduce(table->type, table->op, elements + (size_t)first * table->size, NULL,
                  ranks - first, runs + table->size);
    number_reduce(table->type, table->op, runs, NULL, 2, total);
}

static struct table table_of(const struct rank *self, ncclDataType_t type, ncclRedOp_t op) {
    struct table table = {.type = type, .op = op, .size = number_size(type)};
    for (uint32_t row = 0; row < ROWS; row++) {
        uint8_t elements[JOB_RANKS_MAX * ELEMENT_MAX];
        for (int rank = 0; rank < self->size; rank++)
            number_write(type, elements + (size_t)rank * table.size, value_of(row, rank));
        number_write(type, table.own + row * table.size, value_of(row, self->rank));
        sum_row(&table, elements, self->size, table.sums + row * table.size);
    }
    return table;
}

enum operation { ALL_REDUCE, REDUCE_SCATTER, REDUCE, OPERATIONS };

static size_t count_unequal(const uint8_t *left, const uint8_t *right, size_t count, size_t size) {
    size_t unequal = 0;
    if (memcmp(left, right, count * size) == 0)
        return 0;
    for (size_t i = 0; i < count; i++)
        unequal += memcmp(left + i * size, right + i * size, size) != 0;
    return unequal;
}

/* In place. Returns how many elements of the result differ from the table's. */
static size_t count_wrong(const struct rank *self, const struct table *table,
                          enum operation operation, size_t share) {
    size_t size = table->size, count = share * (size_t)self->size, first = 0, end = count;
    int root = (int)(share % (size_t)self->size);
    uint8_t *host = malloc(count * size), *buffer = device_allocate(count * size);
    CHECK(host);
    for (size_t at = 0; at < count; at += ROWS)
        memcpy(host + at * size, table->own, MIN(count - at, ROWS) * size);
    device_put(buffer, host, count * size, self->stream);
    if (operation == ALL_REDUCE) {
        NCCL(
            ncclAllReduce(buffer, buffer, count, table->type, table->op, self->comm, self->stream));
    } else if (operation == REDUCE_SCATTER) {
        first = share * (size_t)self->rank;
        end = first + share;
        NCCL(ncclReduceScatter(buffer, buffer + first * size, share, table->type, table->op,
                               self->comm, self->stream));
    } else {
        end = self->rank == root ? count : 0;
        NCCL(ncclReduce(buffer, buffer, count, table->type, table->op, root, self->comm,
                        self->stream));
    }
    device_get(host, buffer, count * size, self->stream);
    size_t wrong = 0;
    for (size_t at = first, run; at < end; at += run) {
        run = MIN(end - at, ROWS - at % ROWS);
        wrong += count_unequal(host + at * size, table->sums + at % ROWS * size, run, size);
    }
    NCCL(ncclMemFree(buffer));
    free(host);
    return wrong;
}

static void expect_defined_bits(const struct rank *self, ncclDataType_t type, ncclRedOp_t op,
                                size_t most) {
    struct table table = table_of(self, type, op);
    for (size_t share = 1; share * (size_t)self->size * table.size <= most; share = share * 9 + 2)
        for (enum operation operation = 0; operation < OPERATIONS; operation++) {
            size_t wrong = count_wrong(self, &table, operation, share);
            if (wrong)
                JOB_FAIL("type %d, op %d, operation %d, %zu elements a rank: %zu have other bits",
                         type, op, operation, share, wrong);
        }
}

static void check_two_types(struct rank *self) {
    expect_defined_bits(self, ncclBfloat16, ncclSum, 2 << 20);
    expect_defined_bits(self, ncclFloat32, ncclSum, 2 << 20);
}

static void check_every_float(struct rank *self) {
    static const ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclAvg};
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++)
        for (size_t i = 0; number_is_float(type) && i < COUNT_OF(ops); i++)
            expect_defined_bits(self, type, ops[i], i ? 32 << 10 : 4 << 20);
}

static void every_float_has_the_defined_bits_at_any_size_and_place(void **state) {
    (void)state;
    ranks_run(4, OVER_SHM, check_every_float);
}

static void the_wires_do_not_change_the_bits(void **state) {
    (void)state;
    ranks_run(3, OVER_TCP, check_two_types);
    ranks_run(6, OVER_BOTH, check_two_types);
}

RANKS_TEST(more_ranks_than_a_step_reduces_are_summed_in_runs, RUN_MAX + 1, OVER_SHM) {
    expect_defined_bits(self, ncclBfloat16, ncclSum, 512 << 10);
}

RANKS_TEST(a_split_sums_in_the_order_of_its_own_ranks, 5, OVER_SHM) {
    struct rank child = *self;
    child.rank = self->size - 1 - self->rank;
    NCCL(ncclCommSplit(self->comm, 0, child.rank, &child.comm, NULL));
    expect_defined_bits(&child, ncclFloat32, ncclSum, 8 << 20);
    NCCL(ncclCommDestroy(child.comm));
}

/* Otherwise the tests above could pass on values whose sum is the same in any order. */
RANKS_TEST(without_the_setting_large_sums_have_other_bits, 6, OVER_SHM) {
    struct rank plain = *self;
    setenv("BRAID_DETERMINISTIC", "0", true);
    NCCL(ncclCommInitRank(&plain.comm, self->size, rank_share_id(self, 0), self->rank));
    struct table table = table_of(self, ncclFloat32, ncclSum);
    CHECK(count_wrong(&plain, &table, ALL_REDUCE, 1 << 19) > 1 << 16);
    NCCL(ncclCommDestroy(plain.comm));
}

RANKS_TEST(vllm_and_sglang_ask_for_it_through_nccl_algo, 6, OVER_SHM) {
    static const struct {
        const char *algo, *own;
        bool asks;
    } cases[] = {{"ring,tree;allreduce:tree", "", true},
                 {"allreduce:tree", "", true},
                 {"AllReduce: Tree;broadcast:ring", "", true},
                 {"allreduce:tree,ring", "", false},
                 {"Tree", "", false},
                 {"allreduce:tree", "0", false}};
    struct table table = table_of(self, ncclFloat32, ncclSum);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rank other = *self;
        setenv("NCCL_ALGO", cases[i].algo, true);
        setenv("BRAID_DETERMINISTIC", cases[i].own, true);
        NCCL(ncclCommInitRank(&other.comm, self->size, rank_share_id(self, 0), self->rank));
        CHECK((count_wrong(&other, &table, ALL_REDUCE, 1 << 19) == 0) == cases[i].asks);
        NCCL(ncclCommDestroy(other.comm));
    }
}

RANKS_TEST(ranks_that_differ_in_the_setting_all_fail_at_init, 3, OVER_BOTH) {
    ncclComm_t comm;
    if (self->rank == 1)
        unsetenv("BRAID_DETERMINISTIC");
    REFUSED(ncclCommInitRank(&comm, self->size, rank_share_id(self, 0), self->rank),
            ncclInvalidUsage, "BRAID_DETERMINISTIC must be the same on every rank");
}

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    CHECK(text);
    return (int)strtol(text, NULL, 10);
}

static ncclUniqueId share_id_in(const char *folder, int rank) {
    ncclUniqueId id;
    CHECK(chdir(folder) == 0);
    if (rank == 0) {
        NCCL(ncclGetUniqueId(&id));
        FILE *file = fopen("draft", "we");
        CHECK(file && fwrite(&id, sizeof id, 1, file) == 1 && !fclose(file));
        CHECK(rename("draft", "id") == 0);
    }
    while (access("id", R_OK))
        base_sleep(MILLISECOND);
    FILE *file = fopen("id", "re");
    CHECK(file && fread(&id, sizeof id, 1, file) == 1 && !fclose(file));
    return id;
}

static int be_lab_rank(const char *scratch) {
    device_start();
    struct rank self = {number_in("RANK"), number_in("WORLD_SIZE"), .stream = device_stream()};
    NCCL(ncclCommInitRank(&self.comm, self.size, share_id_in(scratch, self.rank), self.rank));
    check_two_types(&self);
    NCCL(ncclCommDestroy(self.comm));
    return 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_float_has_the_defined_bits_at_any_size_and_place),
        cmocka_unit_test(the_wires_do_not_change_the_bits),
        cmocka_unit_test(more_ranks_than_a_step_reduces_are_summed_in_runs),
        cmocka_unit_test(a_split_sums_in_the_order_of_its_own_ranks),
        cmocka_unit_test(without_the_setting_large_sums_have_other_bits),
        cmocka_unit_test(vllm_and_sglang_ask_for_it_through_nccl_algo),
        cmocka_unit_test(ranks_that_differ_in_the_setting_all_fail_at_init),
    };
    const char *scratch = getenv("BRAID_LAB_SCRATCH");
    setenv("BRAID_DETERMINISTIC", "1", true);
    return scratch ? be_lab_rank(scratch) : RUN_TESTS(tests, argc, argv);
}
