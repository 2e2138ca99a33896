/* What a rendezvous answers. */
#include "bootstrap/join.c" /* NOLINT(bugprone-suspicious-include): for its static decoder */

#include "fuzz.h"

enum { SIZE = 3 };

bool fuzz_reply(struct reader *input) {
    static struct join join;
    struct bootstrap_roster roster = {0};
    join = (struct join){.search.size = SIZE, .roster = &roster};
    on_message(&(struct bootstrap_conn){.owner = &join, .fd = -1, .state = BOOTSTRAP_OVER}, input);
    for (uint32_t rank = 0; join.done && join.outcome == OK && rank < SIZE; rank++)
        FUZZ_CHECK(!get_blob(&roster.peer_infos).failed);
    FUZZ_CHECK(join.outcome <= ERR_REMOTE);
    free(roster.storage);
    return !input->failed && join.outcome != ERR_INTERNAL;
}

void fuzz_reply_seed(uint32_t number, struct writer *seed) {
    if (number > BOOTSTRAP_REFUSED + 1)
        return;
    put_u8(seed, number > BOOTSTRAP_REFUSED ? BOOTSTRAP_NOTICE : (uint8_t)number);
    if (number == BOOTSTRAP_REFUSED)
        put_u32(seed, ERR_USAGE);
    if (number != BOOTSTRAP_ROSTER) {
        put_text(seed, "words");
        return;
    }
    put_u64(seed, 1);
    for (uint32_t rank = 0; rank < SIZE; rank++)
        put_blob(seed, "card", 4);
}
