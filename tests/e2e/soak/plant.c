/* Each is planted in process 1. ci.py expects the test to catch it. */
#include <stdlib.h>
#include <unistd.h>

#include "link/pool.h"
#include "soak.h"

static const char *chosen = "";

void plant_choose(const char *name) {
    chosen = name;
    census_patience = 1; /* what is planted never goes */
}

static bool is_planted(const struct player *player, const char *name) {
    return player->process == 1 && strcmp(chosen, name) == 0;
}

/* One bit of what it sends, which only the receiver's result can show. */
void plant_in_call(const struct player *player, const struct call *call) {
    if (!is_planted(player, "wrong-bit") || call->operation != SEND || !call->count)
        return;
    call->image[call->input_at] ^= 1;
    device_put(call->memory, call->image, call->bytes, player->stream);
}

static _Noreturn void *sleep_for_ever(void *unused) {
    (void)unused;
    for (;;)
        pause();
}

void plant_in_round(const struct player *player) {
    enum { MEBIBYTE = 1 << 20 };
    static void *volatile kept;
    pthread_t thread;
    ncclComm_t comm;
    uint8_t *bytes;
    if (is_planted(player, "hang"))
        sleep_for_ever(NULL);
    if (is_planted(player, "death"))
        base_warn("rank 0 is out of reach: its process has ended");
    if (is_planted(player, "error"))
        base_error("a planted error");
    if (is_planted(player, "rings"))
        NCCL(ncclCommInitAll(&comm, 1, NULL));
    if (is_planted(player, "threads"))
        CHECK(pthread_create(&thread, NULL, sleep_for_ever, NULL) == 0);
    if (is_planted(player, "descriptors"))
        CHECK(dup(STDIN_FILENO) >= 0);
    if (is_planted(player, "heap"))
        CHECK((kept = malloc(MEBIBYTE)));
    if (is_planted(player, "mapped"))
        CHECK(link_pool_map(NULL, (size_t)512 * MEBIBYTE, &bytes) == OK);
}
