/* The answer to an offer. There is no socket, so an acceptance ends in a broken connection. */
#include "link/connect/dial.c" /* NOLINT(bugprone-suspicious-include): for its static decoder */

#include "fuzz.h"

bool fuzz_answer(struct reader *input) {
    static struct link_mesh mesh;
    static struct link_peer peer;
    peer = (struct link_peer){.contact.mesh = &mesh};
    struct link_conn conn = {.peer = &peer, .spec.has_alternative = true};
    conn.handshake = &(struct bootstrap_conn){.owner = &conn, .fd = -1, .state = BOOTSTRAP_OVER};
    on_answer(conn.handshake, input);
    return !input->failed;
}

void fuzz_answer_seed(uint32_t number, struct writer *seed) {
    if (number > LINK_SESSION_OVER)
        return;
    put_u8(seed, (uint8_t)number);
    if (number == LINK_ACCEPTED) {
        put_blob(seed, "", 0);
        put_u8(seed, false);
    } else {
        put_text(seed, "the cause");
    }
}
