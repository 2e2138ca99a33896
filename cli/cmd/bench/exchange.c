/* Waiting for a library's calls, and exchanging records through it. */
#include "cmd/bench/bench.h"

#include <sched.h>

void bench_turn_to(struct bench_rank *self, const struct library *library) {
    self->shared->library = (unsigned)(library - self->libraries);
}

void bench_wait(struct bench_rank *self, const struct library *library) {
    int64_t look_at = base_now() + 10 * MILLISECOND;
    while (!device_is_idle(&self->device)) {
        sched_yield();
        if (base_now() < look_at)
            continue;
        ncclResult_t state;
        LIBRARY_CALL(library, ncclCommGetAsyncError, library->comm, &state);
        library_check(library, self->doing, state);
        bench_notice_signals();
        look_at += 10 * MILLISECOND;
    }
    bench_notice_signals();
    self->shared->progress++;
}

static uint64_t seal_of(const struct bench_rank *self, uint32_t rank, const uint8_t *record,
                        size_t size) {
    return pattern_hash(pattern_mix(self->exchanges * BENCH_RANKS_MAX + rank), record, size);
}

void bench_exchange(struct bench_rank *self, const struct library *library, const void *own,
                    size_t size, void *all) {
    uint32_t ranks = self->options->ranks;
    struct bench_sealed sealed = {0};
    uint8_t *outgoing = self->exchange_buffer + ranks * sizeof sealed;
    bench_turn_to(self, library);
    self->exchanges++;
    if (size)
        memcpy(sealed.record, own, size);
    sealed.seal = seal_of(self, self->rank, sealed.record, size);
    memcpy(device_edit(&self->device, outgoing), &sealed, sizeof sealed);
    device_commit(&self->device, outgoing, sizeof sealed);
    LIBRARY_CALL(library, ncclAllGather, outgoing, self->exchange_buffer, sizeof sealed, ncclUint8,
                 library->comm, self->device.stream);
    bench_wait(self, library);
    if (!size)
        return;

    const uint8_t *received =
        device_read(&self->device, self->exchange_buffer, ranks * sizeof sealed);
    for (uint32_t rank = 0; rank < ranks; rank++) {
        memcpy(&sealed, received + rank * sizeof sealed, sizeof sealed);
        if (sealed.seal != seal_of(self, rank, sealed.record, size))
            bench_fail(CLI_FAULT, "wrong result from %s in the all-gather of the ranks' figures",
                       library->path);
        memcpy((uint8_t *)all + rank * size, sealed.record, size);
    }
}
