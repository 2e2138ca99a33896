/* How a rank ends early: by an error, or by a signal. */
#include "cmd/bench/bench.h"

#include <unistd.h>

static struct bench_rank *self;
static volatile sig_atomic_t told_to_end;

void bench_fail_as(struct bench_rank *rank) {
    self = rank;
}

static _Noreturn void leave(int status) {
    alarm(BENCH_GRACE_SECONDS);
    /* This releases the kernels that still wait for other ranks. */
    for (uint32_t i = 0; i < self->options->library_count && self->device.is_gpu; i++)
        if (self->libraries[i].comm)
            (void)self->libraries[i].ncclCommAbort(self->libraries[i].comm);
    _exit(status);
}

void bench_fail_for(int status, const char *message) {
    /* Or the parent, on hearing of another rank's end, could stop this one before it has spoken. */
    bench_defer_signals();
    if (atomic_compare_exchange_strong(&self->shared->failure, &(int){CLI_OK}, status))
        cli_say("rank %u: %s", self->rank, message);
    leave(status);
}

static void on_signal(int number) {
    told_to_end = number;
}

void bench_defer_signals(void) {
    cli_signals_catch(on_signal, SA_RESTART);
}

void bench_notice_signals(void) {
    if (told_to_end)
        leave(CLI_FAULT);
}
