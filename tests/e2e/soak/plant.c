/* Each is planted in process 1. ci.py expects the test to catch it. */
#include <stdlib.h>
#include <unistd.h>

#include "link/pool.h"
#include "soak.h"

static const char *chosen = "";

void plant_choose(const struct player *player, const char *name) {
    if (player->process != 1)
        return;
    chosen = name;
    census_patience = 1; /* what is planted never goes */
}

static bool is_planted(const char *name) {
    return strcmp(chosen, name) == 0;
}

/* One bit of what it sends, which only the receiver's result can show. */
void plant_in_call(const struct player *player, const struct call *call) {
    if (!is_planted("wrong-bit") || call->operation != SEND || !call->count)
        return;
    call->image[call->input_at] ^= 1;
    device_put(call->memory, call->image, call->bytes, player->stream);
}

static _Noreturn void *sleep_for_ever(void *unused) {
    (void)unused;
    for (;;)
        pause();
}

void plant_in_round(void) {
    /* The first census may count the thread and descriptors of a rendezvous that is ending. */
    enum { MEBIBYTE = 1 << 20, SEVERAL = 16 };
    static void *volatile kept;
    pthread_t thread;
    ncclComm_t comm;
    uint8_t *bytes;
    if (is_planted("hang"))
        sleep_for_ever(NULL);
    if (is_planted("death"))
        base_warn("rank 0 is out of reach: its process has ended");
    if (is_planted("error"))
        base_error("a planted error");
    if (is_planted("rings"))
        NCCL(ncclCommInitAll(&comm, 1, NULL));
    for (int i = 0; i < SEVERAL && is_planted("threads"); i++)
        CHECK(pthread_create(&thread, NULL, sleep_for_ever, NULL) == 0);
    for (int i = 0; i < SEVERAL && is_planted("descriptors"); i++)
        CHECK(dup(STDIN_FILENO) >= 0);
    if (is_planted("heap"))
        CHECK((kept = malloc(MEBIBYTE)));
    if (is_planted("mapped"))
        CHECK(link_pool_map(NULL, (size_t)512 * MEBIBYTE, &bytes) == OK);
}
