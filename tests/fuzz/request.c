/* Ranks' requests at a rendezvous, each on a call of its own, which has no socket. */
#include "bootstrap/root.h"
#include "fuzz.h"

enum { CALLS_MAX = 12 };

bool fuzz_request(struct reader *input) {
    static struct bootstrap_conn calls[CALLS_MAX];
    struct bootstrap_root *root =
        bootstrap_root_make(&(struct bootstrap_secret){0}, get_u8(input) & 1);
    FUZZ_CHECK(root && bootstrap_cipher_init() == OK);
    struct bootstrap_conn *call = calls;
    for (struct reader piece; call < calls + CALLS_MAX && fuzz_get_piece(input, &piece); call++) {
        *call = (struct bootstrap_conn){.state = BOOTSTRAP_PROVEN, .fd = -1, .fd_to_send = -1};
        bootstrap_root_take(root, call, &piece);
        FUZZ_CHECK(root->arrived <= root->size && root->size <= BOOTSTRAP_RANKS_MAX);
    }
    bool met = root->rounds && !root->failure;
    bootstrap_root_free(root);
    while (call-- > calls)
        queue_free(&call->out);
    return met;
}

void fuzz_request_seed(uint32_t number, struct writer *seed) {
    if (number > 1)
        return;
    put_u8(seed, (uint8_t)number);
    FUZZ_PIECE (seed) {
        put_u32(seed, 0);
        put_u32(seed, 2);
        put_u8(seed, BOOTSTRAP_OWN_REFUSAL);
        put_text(seed, "a notice");
    }
    for (uint32_t i = 0; i < 3 * (1 + number); i++) {
        FUZZ_PIECE (seed) {
            put_u32(seed, 3);
            put_u32(seed, i % 3);
            put_blob(seed, "card", 4);
            put_u64(seed, i);
            put_u64(seed, i % 3);
        }
    }
}
