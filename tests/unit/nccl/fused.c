/* braidAllReduceRmsNorm, against the unfused steps in double. */
#include <math.h>
#include <sodium.h>
#include <stdlib.h>

#include "support/number.h"
#include "support/rank.h"

#define EPSILON 1e-5F

enum buffer { SEND, RECEIVE, RESIDUAL, WEIGHT, BUFFERS };

struct norm {
    const struct rank *self;
    ncclDataType_t type;
    size_t rows, width, size;
    bool in_place;
    uint32_t round;
    uint8_t *device[BUFFERS], *host[BUFFERS];
};

/* Sixteenths, so that the sum over the ranks is exact in any order. */
static double value_of(const struct norm *norm, enum buffer buffer, int rank, size_t index) {
    uint32_t word =
        ((uint32_t)index * 8 + (uint32_t)rank + norm->round * 977 + buffer * 131071U) * 2654435761U;
    double value = (double)((int)(word >> 27) - 16) / 16;
    return buffer == RESIDUAL ? value * (double)(1 + index / norm->width % 7 * 5) : value;
}

static size_t bytes_of(const struct norm *norm, enum buffer buffer) {
    return (buffer == WEIGHT ? 1 : norm->rows) * norm->width * norm->size;
}

static void open_norm(struct norm *norm) {
    norm->size = number_size(norm->type);
    for (enum buffer b = 0; b < BUFFERS; b++) {
        norm->host[b] = malloc(bytes_of(norm, b));
        norm->device[b] = b == RECEIVE && norm->in_place ? norm->device[SEND]
                                                         : device_allocate(bytes_of(norm, b));
    }
}

static void close_norm(struct norm *norm) {
    for (enum buffer b = 0; b < BUFFERS; b++) {
        free(norm->host[b]);
        if (b != RECEIVE || !norm->in_place)
            NCCL(ncclMemFree(norm->device[b]));
    }
}

static void fill(struct norm *norm) {
    norm->round++;
    for (enum buffer b = 0; b < BUFFERS; b++) {
        for (size_t i = 0; b != RECEIVE && i * norm->size < bytes_of(norm, b); i++)
            number_write(norm->type, norm->host[b] + i * norm->size,
                         value_of(norm, b, b == SEND ? norm->self->rank : 0, i));
        if (b != RECEIVE)
            device_put(norm->device[b], norm->host[b], bytes_of(norm, b), norm->self->stream);
    }
}

static void issue(const struct norm *norm) {
    NCCL(braidAllReduceRmsNorm(norm->device[SEND], norm->device[RECEIVE], norm->device[RESIDUAL],
                               norm->device[WEIGHT], norm->rows, norm->width, EPSILON, norm->type,
                               norm->self->comm, norm->self->stream));
}

static double rounded(const struct norm *norm, double value) {
    uint64_t element;
    number_write(norm->type, &element, value);
    return number_read(norm->type, &element);
}

static double got(const struct norm *norm, enum buffer buffer, size_t index) {
    return number_read(norm->type, norm->host[buffer] + index * norm->size);
}

static void check_row(const struct norm *norm, size_t first) {
    /* Half a unit in the last place, and what float32 loses on the way. */
    double tolerance = 0x1p-20 + (norm->type == ncclBfloat16  ? 0x1p-8
                                  : norm->type == ncclFloat16 ? 0x1p-11
                                                              : 0);
    double squares = 0;
    for (size_t i = first; i < first + norm->width; i++) {
        double sum = rounded(norm, value_of(norm, RESIDUAL, 0, i));
        for (int rank = 0; rank < norm->self->size; rank++)
            sum += value_of(norm, SEND, rank, i);
        CHECK(got(norm, RESIDUAL, i) == (sum = rounded(norm, sum)));
        squares += sum * sum;
    }
    double root = sqrt(squares / (double)norm->width + EPSILON);
    for (size_t i = first; i < first + norm->width; i++) {
        double wanted = got(norm, RESIDUAL, i) / root * value_of(norm, WEIGHT, 0, i - first);
        if (!(fabs(got(norm, RECEIVE, i) - wanted) <= tolerance * fabs(wanted) + 0x1p-24))
            JOB_FAIL("element %zu of %zu rows of %zu is %g, not %g", i, norm->rows, norm->width,
                     got(norm, RECEIVE, i), wanted);
    }
}

static void check(const struct norm *norm) {
    uint8_t digests[2][crypto_generichash_BYTES_MIN];
    for (enum buffer b = RECEIVE; b <= RESIDUAL; b++)
        device_get(norm->host[b], norm->device[b], bytes_of(norm, b), norm->self->stream);
    /* The ranks share the rows out, since all must have the same bits. */
    for (size_t row = (size_t)norm->self->rank; row < norm->rows; row += (size_t)norm->self->size)
        check_row(norm, row * norm->width);
    for (enum buffer b = RECEIVE; b <= RESIDUAL; b++) {
        crypto_generichash(digests[0], sizeof digests[0], norm->host[b], bytes_of(norm, b), NULL,
                           0);
        job_share(memcpy(digests[1], digests[0], sizeof digests[0]), sizeof digests[1], 0);
        CHECK(memcmp(digests[0], digests[1], sizeof digests[0]) == 0);
    }
}

static void try_shapes(struct rank *self) {
    static const ncclDataType_t types[] = {ncclBfloat16, ncclFloat16, ncclFloat32};
    static const size_t shapes[][2] = {{1, 4096}, {3, 5120},  {37, 256},  {5, 8},
                                       {4, 2880}, {1, 32768}, {41, 2560}, {8200, 8}};
    for (size_t i = 0; i < COUNT_OF(types) * COUNT_OF(shapes); i++) {
        struct norm norm = {.self = self,
                            .type = types[i % 3],
                            .rows = shapes[i / 3][0],
                            .width = shapes[i / 3][1],
                            .in_place = i % 2};
        open_norm(&norm);
        fill(&norm);
        issue(&norm);
        check(&norm);
        close_norm(&norm);
    }
}

RANKS_TEST(one_rank_normalises_its_own, 1, OVER_SHM) {
    try_shapes(self);
}

RANKS_TEST(five_ranks_match_the_unfused_steps, 5, OVER_BOTH) {
    try_shapes(self);
}

/* On a GPU machine the second rank is in host memory, and must still get the first one's bits. */
static void be_packing_rank(int rank, void *context) {
    (void)context;
    setenv("NCCL_HOSTID", rank ? "b" : "a", true);
    setenv("BRAID_DEVICE", "cpu", rank);
    setenv("BRAID_PACK", "lossless", true);
    device_start();
    struct rank self = {.rank = rank, .size = 2, .stream = device_stream()};
    NCCL(ncclCommInitRank(&self.comm, self.size, rank_share_id(&self, 0), rank));
    try_shapes(&self);
    NCCL(ncclCommDestroy(self.comm));
}

static void a_pair_that_packs_gets_the_same_bits_on_either_executor(void **state) {
    (void)state;
    job_run(2, be_packing_rank, NULL);
}

GPU_RANKS_TEST(it_replays_on_changing_data, 2, OVER_TCP) {
    for (size_t rows = 1; rows < 100; rows *= 40) {
        struct norm norm = {.self = self, .type = ncclBfloat16, .rows = rows, .width = 4096};
        open_norm(&norm);
        device_capture(self->stream);
        issue(&norm);
        struct device_graph graph = device_end_capture(self->stream);
        for (int replay = 0; replay < 5; replay++) {
            fill(&norm);
            device_replay(graph, self->stream);
            check(&norm);
        }
        device_forget(graph);
        close_norm(&norm);
    }
}

RANKS_TEST(bad_arguments_are_named, 1, OVER_SHM) {
    uint8_t *a = device_allocate(64), *b = a + 16, *c = a + 32;
#define NORM(...) braidAllReduceRmsNorm(__VA_ARGS__, self->comm, self->stream)
    REFUSED(NORM(a, a, b, c, 1, 8, 0, ncclInt32), ncclInvalidArgument, "datatype is int32");
    REFUSED(NORM(a, a, b, c, 1, 12, 0, ncclHalf), ncclInvalidArgument, "width is 12");
    REFUSED(NORM(a, a, b, c, 1, 1 << 16, 0, ncclFloat), ncclInvalidArgument, "up to 32768");
    REFUSED(NORM(a, a, b, c, 1, 8, -1, ncclHalf), ncclInvalidArgument, "epsilon");
    REFUSED(NORM(a, a, b, c + 2, 1, 8, 0, ncclHalf), ncclInvalidArgument, "weight is");
    REFUSED(NORM(a, a, NULL, c, 1, 8, 0, ncclHalf), ncclInvalidArgument, "residual");
    REFUSED(NORM(a, b, b, c, 1, 8, 0, ncclHalf), ncclInvalidArgument, "apart");
    NCCL(NORM(NULL, NULL, NULL, NULL, 0, 8, 0, ncclHalf));
    NCCL(ncclMemFree(a));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_rank_normalises_its_own),
        cmocka_unit_test(five_ranks_match_the_unfused_steps),
        cmocka_unit_test(a_pair_that_packs_gets_the_same_bits_on_either_executor),
        cmocka_unit_test(it_replays_on_changing_data),
        cmocka_unit_test(bad_arguments_are_named),
    };
    return RUN_TESTS(tests, argc, argv);
}
