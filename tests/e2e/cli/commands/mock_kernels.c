/* The mock GPU's work for `braid doctor --deep`: the matrix product, and copies. Each takes
 * $MOCK_MILLISECONDS, and $MOCK_SPOILS may name the one whose result is wrong. Also the spin of
 * `braid bench --gap`. */
#include "mock_gpu.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cmd/bench/cuda_driver.h"
#include "cmd/doctor/product.h"

#define DECLARE(name, ...) unsigned name(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

enum { INVALID_VALUE = 1, NOT_FOUND = 500 };

struct job {
    void *to;
    const void *from, *other;
    size_t size;
};

static bool spoils(const char *what) {
    const char *chosen = getenv("MOCK_SPOILS");
    return chosen && strcmp(chosen, what) == 0;
}

static void take_time(void) {
    const char *text = getenv("MOCK_MILLISECONDS");
    long milliseconds = text ? strtol(text, NULL, 10) : 10;
    nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, NULL);
}

/* The same work again would change nothing, and its time would depend on the machine's load. */
static bool is_done(const struct job *job) {
    return memcmp(job->to, job->from, 64) == 0;
}

static float element(const uint16_t *matrix, size_t row, size_t column) {
    uint32_t bits = (uint32_t)matrix[product_index(row, column)] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float dot(const struct job *job, size_t row, size_t column) {
    float sum = 0;
    for (size_t k = 0; k < PRODUCT_SIDE; k++)
        sum += element(job->from, row, k) * element(job->other, column, k);
    return sum;
}

static void run_product(const void *argument) {
    const struct job *job = argument;
    float *c = job->to;
    take_time();
    if (c[0] == dot(job, 0, 0) && c[1] == dot(job, 0, 1))
        return;
    for (size_t row = 0; row < PRODUCT_SIDE; row++) {
        for (size_t column = 0; column < PRODUCT_SIDE; column++) {
            bool is_new = row < PRODUCT_A_PERIOD && column < PRODUCT_B_PERIOD;
            c[product_index(row, column)] =
                is_new ? dot(job, row, column)
                       : c[product_index(row % PRODUCT_A_PERIOD, column % PRODUCT_B_PERIOD)];
        }
    }
    if (spoils("product"))
        c[product_index(2000, 1000)] += 1;
}

static void run_copy(const void *argument) {
    const struct job *job = argument;
    take_time();
    if (!is_done(job))
        memcpy(job->to, job->from, job->size - spoils("copy"));
}

static bool is_ptx(const void *image) {
    return strncmp(image, ".version", strlen(".version")) == 0;
}

static void run_spin(const void *nanoseconds) {
    nanosleep(&(struct timespec){.tv_nsec = *(const long *)nanoseconds}, NULL);
}

unsigned cuModuleLoadData(struct CUmod_st **module, const void *image) {
    static const uint8_t fatbin_magic[] = {0x50, 0xed, 0x55, 0xba};
    *module = (struct CUmod_st *)image;
    return is_ptx(image) || memcmp(image, fatbin_magic, sizeof fatbin_magic) == 0 ? 0
                                                                                  : INVALID_VALUE;
}

unsigned cuModuleGetFunction(struct CUfunc_st **kernel, struct CUmod_st *module, const char *name) {
    *kernel = (struct CUfunc_st *)module;
    return strcmp(name, is_ptx(module) ? "spin" : PRODUCT_KERNEL) == 0 ? 0 : NOT_FOUND;
}

unsigned cuLaunchKernel(struct CUfunc_st *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        struct CUstream_st *stream, void **arguments, void **extra) {
    void *pointers[3];
    if (kernel && is_ptx(kernel)) {
        mock_gpu_enqueue(run_spin, arguments[0], sizeof(long));
        return 0;
    }
    if (!kernel || !stream || shared || extra || grid_x != PRODUCT_BLOCKS ||
        block_x != PRODUCT_THREADS || grid_y * grid_z * block_y * block_z != 1)
        return INVALID_VALUE;
    for (size_t i = 0; i < 3; i++) {
        driver_pointer pointer;
        memcpy(&pointer, arguments[i], sizeof pointer);
        pointers[i] = mock_gpu_memory(pointer);
    }
    struct job job = {.to = pointers[2], .from = pointers[0], .other = pointers[1]};
    mock_gpu_enqueue(run_product, &job, sizeof job);
    return 0;
}

unsigned cuMemcpyDtoDAsync_v2(driver_pointer to, driver_pointer from, size_t size,
                              struct CUstream_st *stream) {
    struct job job = {.to = mock_gpu_memory(to), .from = mock_gpu_memory(from), .size = size};
    mock_gpu_enqueue(run_copy, &job, sizeof job);
    return stream ? 0 : INVALID_VALUE;
}
