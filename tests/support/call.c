#include "support/call.h"

#include <stdlib.h>

#include "support/number.h"

enum {
    GUARD = 256,
    GUARD_BYTE = 0xa5,
    PERIOD = 1021, /* of the data. A prime, so that no misplaced chunk looks right */
};

static bool reduces(const struct call *call) {
    return call->operation == ALL_REDUCE || call->operation == REDUCE_SCATTER ||
           call->operation == REDUCE;
}

static uint64_t mix(uint64_t a, uint64_t b, uint64_t c) {
    uint64_t x = (a * 0x9e3779b97f4a7c15U + b) * 0xbf58476d1ce4e5b9U + c;
    x = (x ^ x >> 31) * 0x94d049bb133111ebU;
    return x ^ x >> 29;
}

/* Any bits will do, except in float sums and products. There, two ranks bring a small number and
 * the others bring what changes nothing, so that no order of the ranks rounds differently. */
static void make_element(const struct call *call, int rank, size_t index, void *element) {
    uint64_t bits = mix(call->seed, (uint64_t)rank + 1, index);
    if (!reduces(call) || !number_is_float(call->type)) {
        memcpy(element, &bits, number_size(call->type));
        return;
    }
    uint64_t size = (uint64_t)call->self->size;
    bool counts = (mix(call->seed, 0, index) + (uint64_t)rank) % size < 2 || call->op == ncclMax ||
                  call->op == ncclMin;
    int value = (int)(bits % 3 + 1) * (bits & 8 ? -1 : 1);
    number_write(call->type, element, counts ? value : call->op == ncclProd);
}

static void make_scale(const struct call *call, int rank, void *scale) {
    number_write(call->type, scale, 1 + rank % 2);
}

enum { ALL_RANKS = -1 };

static void make_reduction(const struct call *call, size_t index, void *element) {
    uint8_t elements[JOB_RANKS_MAX * sizeof(uint64_t)];
    uint8_t scales[sizeof elements];
    size_t size = number_size(call->type);
    for (int rank = 0; rank < call->self->size; rank++) {
        make_element(call, rank, index, elements + (size_t)rank * size);
        make_scale(call, rank, scales + (size_t)rank * size);
    }
    number_reduce(call->type, call->op, elements, call->op == SCALED_SUM ? scales : NULL,
                  call->self->size, element);
}

/* Writes `count` elements of a rank's input, or of the reduction, from element `first` on. */
static void write_run(const struct call *call, uint8_t *to, int rank, size_t first, size_t count) {
    size_t size = number_size(call->type);
    for (size_t i = 0; i < MIN(count, PERIOD); i++) {
        if (rank == ALL_RANKS)
            make_reduction(call, (first + i) % PERIOD, to + i * size);
        else
            make_element(call, rank, (first + i) % PERIOD, to + i * size);
    }
    for (size_t i = PERIOD; i < count; i += PERIOD)
        memcpy(to + i * size, to, MIN(count - i, PERIOD) * size);
}

static void write_output(const struct call *call, uint8_t *to) {
    const struct rank *self = call->self;
    enum call_operation operation = call->operation;
    bool own_share = operation == REDUCE_SCATTER || operation == SCATTER || operation == ALL_TO_ALL;
    size_t first = own_share ? (size_t)self->rank * call->count : 0;
    for (size_t share = 0; share * call->count < call->output_count; share++) {
        int from = (int)share;
        if (reduces(call))
            from = ALL_RANKS;
        else if (operation == BROADCAST || operation == SCATTER || operation == RECEIVE)
            from = call->root;
        else if (operation == SHIFT)
            from = (self->rank + self->size - call->root) % self->size;
        write_run(call, to + share * call->count * number_size(call->type), from, first,
                  call->count);
    }
}

static void measure(struct call *call) {
    enum call_operation operation = call->operation;
    bool root = call->self->rank == call->root;
    size_t all = (size_t)call->self->size * call->count;
    bool scatters = operation == REDUCE_SCATTER || operation == SCATTER || operation == ALL_TO_ALL;
    bool gathers = operation == ALL_GATHER || operation == GATHER || operation == ALL_TO_ALL;
    call->input_count = scatters ? all : call->count;
    call->output_count = gathers ? all : call->count;
    if (operation == RECEIVE || (!root && (operation == BROADCAST || operation == SCATTER)))
        call->input_count = 0;
    if (operation == SEND || (!root && (operation == REDUCE || operation == GATHER)))
        call->output_count = 0;
}

/* Only its own thread sees an image, and ThreadSanitizer would spend most of its time on it. */
static void hide_from_sanitizer(bool hide) {
#ifdef __SANITIZE_THREAD__
    extern void __tsan_ignore_thread_begin(void), __tsan_ignore_thread_end(void);
    (hide ? __tsan_ignore_thread_begin : __tsan_ignore_thread_end)();
#endif
    (void)hide;
}

/* Shows ThreadSanitizer one side of a copy or a comparison that is hidden from it. */
static void show_to_sanitizer(const void *bytes, size_t size, bool written) {
#ifdef __SANITIZE_THREAD__
    extern void __tsan_read_range(const void *, size_t), __tsan_write_range(const void *, size_t);
    (written ? __tsan_write_range : __tsan_read_range)(bytes, size);
#endif
    (void)bytes, (void)size, (void)written;
}

void call_open(struct call *call, const struct rank *self) {
    size_t size = number_size(call->type);
    size_t shift = call->misalign * (size_t)(self->rank + 1) * size;
    call->self = self;
    measure(call);
    call->input_at = GUARD + shift;
    call->output_at =
        ROUND_UP(call->input_at + call->input_count * size, GUARD) + GUARD + 2 * shift;
    if (call->in_place && call->operation != ALL_TO_ALL && call->operation < SHIFT) {
        size_t share = (size_t)self->rank * call->count * size;
        call->output_at = call->input_at + (call->input_count > call->count ? share : 0);
        call->input_at += call->output_count > call->count ? share : 0;
    }
    call->bytes = GUARD + MAX(call->input_at + call->input_count * size,
                              call->output_at + call->output_count * size);
    call->memory = call->lent ? call->lent : device_allocate(call->bytes);
    hide_from_sanitizer(true);
    CHECK((call->image = malloc(call->bytes)));
    hide_from_sanitizer(false);
    call->seed = (uint32_t)mix(MIN(call->operation, SEND), call->count, call->seed);
}

void call_fill(struct call *call) {
    call->seed++;
    show_to_sanitizer(call->memory, call->bytes, true);
    hide_from_sanitizer(true);
    memset(call->image, GUARD_BYTE, call->bytes);
    write_run(call, call->image + call->input_at, call->self->rank, 0, call->input_count);
    device_put(call->memory, call->image, call->bytes, call->self->stream);
    write_output(call, call->image + call->output_at);
    hide_from_sanitizer(false);
}

static ncclResult_t shift(const struct call *call, const void *in, void *out, cudaStream_t stream) {
    const struct rank *self = call->self;
    int to = (self->rank + call->root) % self->size;
    int from = (self->rank + self->size - call->root) % self->size;
    NCCL(ncclGroupStart());
    ncclResult_t sent = ncclSend(in, call->count, call->type, to, self->comm, stream);
    ncclResult_t received = ncclRecv(out, call->count, call->type, from, self->comm, stream);
    ncclResult_t ended = ncclGroupEnd();
    return sent ? sent : received ? received : ended;
}

static ncclResult_t issue(const struct call *call, ncclRedOp_t op, cudaStream_t stream) {
    const void *in = call->input_count ? call->memory + call->input_at : NULL;
    void *out = call->output_count ? call->memory + call->output_at : NULL;
    ncclComm_t comm = call->self->comm;
    switch (call->operation) {
    case ALL_REDUCE:
        return ncclAllReduce(in, out, call->count, call->type, op, comm, stream);
    case ALL_GATHER:
        return ncclAllGather(in, out, call->count, call->type, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(in, out, call->count, call->type, op, comm, stream);
    case BROADCAST:
        return ncclBroadcast(in, out, call->count, call->type, call->root, comm, stream);
    case REDUCE:
        return ncclReduce(in, out, call->count, call->type, op, call->root, comm, stream);
    case ALL_TO_ALL:
        return ncclAlltoAll(in, out, call->count, call->type, comm, stream);
    case GATHER:
        return ncclGather(in, out, call->count, call->type, call->root, comm, stream);
    case SCATTER:
        return ncclScatter(in, out, call->count, call->type, call->root, comm, stream);
    case SEND:
        return ncclSend(in, call->count, call->type, call->root, comm, stream);
    case RECEIVE:
        return ncclRecv(out, call->count, call->type, call->root, comm, stream);
    default:
        return shift(call, in, out, stream);
    }
}

ncclResult_t call_attempt(const struct call *call, cudaStream_t stream) {
    ncclRedOp_t op = call->op;
    uint64_t scale;
    make_scale(call, call->self->rank, &scale);
    if (call->op == SCALED_SUM)
        NCCL(ncclRedOpCreatePreMulSum(&op, &scale, call->type, ncclScalarHostImmediate,
                                      call->self->comm));
    ncclResult_t outcome = issue(call, op, stream);
    if (call->op == SCALED_SUM)
        NCCL(ncclRedOpDestroy(op, call->self->comm));
    return outcome;
}

void call_issue(const struct call *call, cudaStream_t stream) {
    NCCL(call_attempt(call, stream));
}

void call_check(struct call *call) {
    uint8_t *copy = device_is_gpu() ? malloc(call->bytes) : NULL;
    const uint8_t *got = device_is_gpu() ? copy : call->memory;
    CHECK(got);
    if (copy)
        device_get(copy, call->memory, call->bytes, call->self->stream);
    show_to_sanitizer(got, call->bytes, false);
    hide_from_sanitizer(true);
    bool same = memcmp(got, call->image, call->bytes) == 0;
    hide_from_sanitizer(false);
    if (!same) {
        size_t at = 0;
        while (got[at] == call->image[at])
            at++;
        JOB_FAIL("operation %d, type %d, op %d, count %zu, root %d, in place %d: byte %td of the "
                 "output is %#x, and not %#x",
                 call->operation, call->type, call->op, call->count, call->root, call->in_place,
                 (ptrdiff_t)(at - call->output_at), got[at], call->image[at]);
    }
    free(copy);
}

void call_close(struct call *call) {
    if (!call->lent)
        NCCL(ncclMemFree(call->memory));
    hide_from_sanitizer(true);
    free(call->image);
    hide_from_sanitizer(false);
}

void call_try(const struct rank *self, struct call call) {
    call_open(&call, self);
    call_fill(&call);
    call_issue(&call, self->stream);
    call_check(&call);
    call_close(&call);
}

void call_try_all(const struct rank *self) {
    static const size_t counts[] = {0, 1, 1000, 20011, 300007};
    for (size_t c = 0; c < COUNT_OF(counts); c++)
        for (int operation = 0; operation < CALL_OPERATIONS; operation++)
            for (int in_place = 0; in_place < 2; in_place++)
                call_try(self, (struct call){.operation = (enum call_operation)operation,
                                             .type = in_place ? ncclBfloat16 : ncclInt32,
                                             .count = counts[c],
                                             .root = ((int)c + 2 * in_place) % self->size,
                                             .in_place = in_place});
}
