/* One program holds every target. A target takes any bytes, and can make good ones to start from.
 * None opens a connection: those that need a socket get one end of a socketpair. */
#pragma once

#include <stdlib.h>

#include "base/base.h"

#define FUZZ_TARGETS(X)                                                                            \
    X(mesh)                                                                                        \
    X(advert)                                                                                      \
    X(peer_info)                                                                                   \
    X(offer)                                                                                       \
    X(answer)                                                                                      \
    X(devices)                                                                                     \
    X(introduction)                                                                                \
    X(tunnel)                                                                                      \
    X(view)                                                                                        \
    X(tcp)                                                                                         \
    X(records)                                                                                     \
    X(verbs)                                                                                       \
    X(id)                                                                                          \
    X(handshake)                                                                                   \
    X(sealed)                                                                                      \
    X(request)                                                                                     \
    X(reply)                                                                                       \
    X(oob)                                                                                         \
    X(pack)                                                                                        \
    X(quantised)

/* fuzz_NAME returns whether the input was taken as good, as every seed must be. fuzz_NAME_seed
 * writes the seed with that number, from 0 up to FUZZ_SEEDS, or nothing. */
enum { FUZZ_SEEDS = 8 };
#define FUZZ_DECLARE(name)                                                                         \
    bool fuzz_##name(struct reader *input);                                                        \
    void fuzz_##name##_seed(uint32_t number, struct writer *seed);
FUZZ_TARGETS(FUZZ_DECLARE)

_Noreturn void fuzz_fail(const char *claim);
#define FUZZ_CHECK(claim) ((claim) ? (void)0 : fuzz_fail(#claim))

/* An input may be a run of pieces, each with a u16 length. This gives the next in memory of its
 * own, so that reading beyond it shows; it lasts until the next call. False when there are no more.
 */
bool fuzz_get_piece(struct reader *input, struct reader *piece);
/* What is written between these two becomes a piece. */
size_t fuzz_begin_piece(struct writer *seed);
void fuzz_end_piece(struct writer *seed, size_t begun);
#define FUZZ_PIECE(seed)                                                                           \
    for (size_t begun_ = fuzz_begin_piece(seed); begun_; fuzz_end_piece(seed, begun_), begun_ = 0)

/* Peer info like a Spark's, for the process with that node number. */
struct link_peer_info;
void fuzz_make_peer_info(uint8_t node, struct link_peer_info *info);
