/* The commands of a tunnel. Each piece is one. Nothing connects, so all is queued. */
#include "link/connect/tunnel.c" /* NOLINT(bugprone-suspicious-include): to empty its list */

#include "fuzz.h"

bool fuzz_tunnel(struct reader *input) {
    static struct link_peer peer = {.contact.session.lost = "so that answers go nowhere"};
    bool good = true;
    link_lock();
    for (struct reader piece; fuzz_get_piece(input, &piece); good &= !piece.failed)
        link_tunnel_receive(&peer, &piece);
    good &= tunnel_count > 0;
    while (tunnels)
        close_tunnel(tunnels);
    FUZZ_CHECK(!tunnel_count);
    link_unlock();
    return good;
}

void fuzz_tunnel_seed(uint32_t number, struct writer *seed) {
    for (uint32_t step = OPEN; step <= number && number <= CLOSE; step++) {
        FUZZ_PIECE (seed) {
            put_u8(seed, (uint8_t)step);
            put_u64(seed, 1);
            put_u64(seed, 1);
        }
    }
}
