/* Times this node's GPU at a fixed matrix product and a copy, and checks both results. */
#include "cmd/doctor/ranks.h"

#include "cmd/doctor/product.h"
#include "exec/host/narrow.h"

enum {
    ELEMENTS = PRODUCT_SIDE * PRODUCT_SIDE,
    STAGE_BYTES = ELEMENTS * sizeof(float),
    COPY_BYTES = 128 << 20, /* several times any GPU's cache */
    BATCH_MAX = 1024,
};
/* Long enough that starting it and waiting for it do not count. */
#define BATCH_TIME (20 * MILLISECOND)

#ifdef PRODUCT_FATBIN
/* The build compiles product.cu into this file. */
__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "product_fatbin: .incbin \"" PRODUCT_FATBIN "\"\n"
        ".popsection");
extern const uint8_t product_fatbin[] __attribute__((visibility("hidden")));
static const void *const fatbin = product_fatbin;
#else
static const void *const fatbin = NULL;
#endif

struct work {
    struct CUfunc_st *kernel; /* NULL for the copy */
    uint8_t *inputs[2], *output;
};

static void issue(const struct device *device, struct work *work) {
    void *arguments[] = {(void *)&work->inputs[0], (void *)&work->inputs[1], (void *)&work->output};
    if (work->kernel)
        device_launch(device, work->kernel, PRODUCT_BLOCKS, PRODUCT_THREADS, arguments);
    else
        device_copy(device, work->output, work->inputs[0], COPY_BYTES);
}

/* Seconds for one run, in the best batch: the first ones only raise the clock. */
static double time_work(struct bench_rank *self, struct work *work, int64_t duration) {
    double best = (double)duration;
    uint32_t count = 1;
    int64_t end = base_now() + duration;
    for (int batches = 0; batches < 4 || base_now() < end; batches++) {
        int64_t start = base_now();
        for (uint32_t i = 0; i < count; i++)
            issue(&self->device, work);
        (void)device_read(&self->device, work->output, 1);
        int64_t spent = base_now() - start;
        double each = (double)spent / SECOND / count;
        best = MIN(best, each);
        if (spent < BATCH_TIME && count < BATCH_MAX)
            count *= 2;
        self->shared->progress++;
    }
    return best;
}

/* Whole numbers from -8 to 8, so that every sum is exact in any order. */
static int8_t *make_rows(uint32_t period) {
    int8_t *rows = cli_new(period, PRODUCT_SIDE);
    for (size_t i = 0; i < (size_t)period * PRODUCT_SIDE; i++)
        rows[i] = (int8_t)((int)(pattern_mix((uint64_t)period << 32 | i) % 17) - 8);
    return rows;
}

static uint8_t *upload(const struct device *device, const int8_t *rows, uint32_t period) {
    uint8_t *matrix = device_allocate(device, ELEMENTS * sizeof(uint16_t));
    uint16_t *elements = (uint16_t *)device_edit(device, matrix);
    for (size_t row = 0; row < PRODUCT_SIDE; row++)
        for (size_t column = 0; column < PRODUCT_SIDE; column++)
            elements[product_index(row, column)] =
                (uint16_t)bfloat16_encode(rows[row % period * PRODUCT_SIDE + column]);
    device_commit(device, matrix, ELEMENTS * sizeof(uint16_t));
    return matrix;
}

static void check_product(const float *found, const int8_t *a, const int8_t *b) {
    static int32_t sums[PRODUCT_A_PERIOD][PRODUCT_B_PERIOD];
    for (size_t row = 0; row < PRODUCT_A_PERIOD; row++)
        for (size_t column = 0; column < PRODUCT_B_PERIOD; column++)
            for (size_t k = 0; k < PRODUCT_SIDE; k++)
                sums[row][column] += a[row * PRODUCT_SIDE + k] * b[column * PRODUCT_SIDE + k];
    for (size_t row = 0; row < PRODUCT_SIDE; row++) {
        for (size_t column = 0; column < PRODUCT_SIDE; column++) {
            int32_t expected = sums[row % PRODUCT_A_PERIOD][column % PRODUCT_B_PERIOD];
            float value = found[product_index(row, column)];
            if (value != (float)expected)
                bench_fail(CLI_FAULT,
                           "the GPU's matrix product is wrong: row %zu, column %zu is %g, and "
                           "should be %d",
                           row, column, (double)value, expected);
        }
    }
}

/* In TFLOP/s. */
static double time_product(struct bench_rank *self, int64_t duration) {
    const struct device *device = &self->device;
    const int8_t *a = make_rows(PRODUCT_A_PERIOD);
    const int8_t *b = make_rows(PRODUCT_B_PERIOD);
    struct work work = {.kernel = device_load(fatbin, PRODUCT_KERNEL)};
    work.inputs[0] = upload(device, a, PRODUCT_A_PERIOD);
    work.inputs[1] = upload(device, b, PRODUCT_B_PERIOD);
    work.output = device_allocate(device, STAGE_BYTES);
    double seconds = time_work(self, &work, duration);
    check_product((const float *)device_read(device, work.output, STAGE_BYTES), a, b);
    device_free(device, work.inputs[0]);
    device_free(device, work.inputs[1]);
    device_free(device, work.output);
    return 2.0 * ELEMENTS * PRODUCT_SIDE / seconds / 1e12;
}

/* In GB/s, of bytes read and bytes written together, as a memory's bandwidth is stated. */
static double time_copy(struct bench_rank *self, int64_t duration) {
    const struct device *device = &self->device;
    struct pattern pattern;
    struct pattern_mismatch first;
    struct pattern_share piece = {.count = STAGE_BYTES / sizeof(uint64_t)};
    struct work work = {0};
    work.inputs[0] = device_allocate(device, COPY_BYTES);
    work.output = device_allocate(device, COPY_BYTES);
    pattern_make(ncclUint64, REDUCTION_NONE, 1, &pattern);
    for (piece.seed = 0; piece.seed < COPY_BYTES / STAGE_BYTES; piece.seed++) {
        uint8_t *place = work.inputs[0] + piece.seed * STAGE_BYTES;
        pattern_write(&pattern, piece, device_edit(device, place));
        device_commit(device, place, STAGE_BYTES);
    }
    double seconds = time_work(self, &work, duration);
    for (piece.seed = 0; piece.seed < COPY_BYTES / STAGE_BYTES; piece.seed++) {
        size_t offset = piece.seed * STAGE_BYTES;
        const uint8_t *bytes = device_read(device, work.output + offset, STAGE_BYTES);
        if (pattern_compare(&pattern, piece, bytes, &first))
            bench_fail(CLI_FAULT,
                       "the GPU's copy is wrong: the word at byte %zu is %#jx, and should be %#jx",
                       offset + first.index * sizeof(uint64_t), first.found, first.expected);
    }
    pattern_free(&pattern);
    device_free(device, work.inputs[0]);
    device_free(device, work.output);
    return 2.0 * COPY_BYTES / seconds / 1e9;
}

int doctor_gpu_rank(struct bench_rank *self) {
    struct device *device = &self->device;
    struct result_gpu line = {0};
    device_open(0, device);
    if (device->is_gpu) {
        device_make_stage(device, STAGE_BYTES);
        line.model = cli_format("%s", device->identity.name);
        line.watchdog = device->has_watchdog;
        if (fatbin)
            line.product_tflops = CLI_BOX(double, time_product(self, doctor_rank_duration / 3 * 2));
        line.copy_gb_per_second = time_copy(self, doctor_rank_duration / 3);
    }
    doctor_rank_print(stdout, &result_gpu_schema, &line);
    return CLI_OK;
}
