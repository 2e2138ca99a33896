/* Host memory that CUDA cannot pin, on a mock driver that agrees to everything else. */
#include <sys/resource.h>

#include "exec/cuda/gpu.h"
#include "support/test.h"

static CUresult agree(void) {
    return CUDA_SUCCESS;
}

static CUresult refuse(void) {
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult get_context(CUcontext *context) {
    *context = (CUcontext)&cuda;
    return CUDA_SUCCESS;
}

static CUresult get_id(CUcontext context, unsigned long long *id) {
    *id = (uintptr_t)context;
    return CUDA_SUCCESS;
}

static CUresult get_number(int *number) {
    *number = 1;
    return CUDA_SUCCESS;
}

/* The caller passes the arguments in registers and clears them up, so a mock may ignore them. */
#define MOCK(name, function) cuda.name = (__typeof__(cuda.name))(void (*)(void))(function);
#define AGREE(name) MOCK(name, agree)

static void expect_limits(result outcome, const char *words) {
    assert_int_equal(outcome, ERR_CUDA);
    assert_non_null(strstr(base_last_error(), words));
    assert_non_null(strstr(base_last_error(), "MiB free of"));
    assert_non_null(strstr(base_last_error(), "`ulimit -l` is 32 KiB"));
}

static void memory_that_cannot_be_pinned_names_the_limits(void **state) {
    struct exec_device *device;
    struct link_block *ring;
    uint8_t shared[1];
    uint8_t *view;
    (void)state;
    CUDA_FUNCTIONS(AGREE)
    MOCK(cuCtxGetCurrent, get_context)
    MOCK(cuCtxGetId, get_id)
    MOCK(cuCtxGetDevice, get_number)
    MOCK(cuDeviceGetAttribute, get_number)
    MOCK(cuMemHostAlloc, refuse)
    MOCK(cuMemHostRegister, refuse)
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){32 << 10, 32 << 10}), 0);
    assert_int_equal(gpu_device_find(EXEC_CURRENT_DEVICE, &device), OK);
    expect_limits(link_pool_take(&device->memory.rings, 4 << 20, &ring),
                  "cuMemHostAlloc cannot pin 4096 KiB");
    expect_limits(device->memory.pin(&device->memory, shared, 64 << 10, &view),
                  "cuMemHostRegister cannot pin 64 KiB");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(memory_that_cannot_be_pinned_names_the_limits),
    };
    return RUN_TESTS(tests, argc, argv);
}
