/* A sealed introduction. The peer info inside has its own target. */
#include "link/connect/introduce.c" /* NOLINT(bugprone-suspicious-include): for its static decoder */

#include "fuzz.h"

bool fuzz_introduction(struct reader *input) {
    static struct link_peer_info info;
    return unseal(input, &info);
}

void fuzz_introduction_seed(uint32_t number, struct writer *seed) {
    static struct link_peer_info info;
    fuzz_make_peer_info(2, &info);
    if (number == 0)
        seal(link_self(), &info, seed);
}
