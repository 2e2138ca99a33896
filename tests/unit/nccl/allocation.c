/* A call whose like has been made before needs no allocation, on any thread. */
#include <errno.h>
#include <stdlib.h>

#include "support/call.h"

static atomic_uint allocations;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { CAN_COUNT = false };
#else
enum { CAN_COUNT = true };

/* The program's own definitions come before libc's, for the library too. */
// NOLINTBEGIN
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    allocations++;
    return __libc_realloc(old, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    allocations++;
    return __libc_memalign(alignment, size);
}

int posix_memalign(void **made, size_t alignment, size_t size) {
    *made = aligned_alloc(alignment, size);
    return *made ? 0 : ENOMEM;
}
// NOLINTEND
#endif

static unsigned allocations_after_the_first(const struct call *call, cudaStream_t stream) {
    call_issue(call, stream);
    unsigned before = allocations;
    for (int i = 0; i < 30; i++)
        call_issue(call, stream);
    return allocations - before;
}

/* Init returns while handshakes that it did not need are still under way. */
static void await_the_end_of_init(void) {
    for (unsigned before = 0; before != allocations; base_sleep(200 * MILLISECOND))
        before = allocations;
}

static void issue_warm_calls(struct rank *self) {
    static const size_t counts[] = {256, 40000};
    CHECK(allocations > 0); /* Making the communicator was counted. */
    await_the_end_of_init();
    for (size_t i = 0; i < CALL_OPERATIONS * COUNT_OF(counts); i++) {
        struct call call = {(enum call_operation)(i % CALL_OPERATIONS), ncclFloat32, ncclSum,
                            counts[i / CALL_OPERATIONS], .root = 1};
        call_open(&call, self);
        call_fill(&call);
        unsigned made = allocations_after_the_first(&call, self->stream);
        if (made)
            JOB_FAIL("operation %d on %zu elements allocated %u times", (int)call.operation,
                     call.count, made);
        call_check(&call);
        call_close(&call);
    }
    /* A rank that left sooner would have its peers look for another way to it. */
    call_try(self, (struct call){ALL_REDUCE, ncclFloat32, ncclSum, .count = 1});
}

static void a_warm_call_allocates_nothing(void **state) {
    (void)state;
    if (!CAN_COUNT) {
        print_message("a sanitizer has its own malloc\n");
        skip();
    }
    ranks_run(3, OVER_BOTH, issue_warm_calls);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_warm_call_allocates_nothing)};
    return RUN_TESTS(tests, argc, argv);
}
