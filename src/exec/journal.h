/* What an executor jots in its status as it runs, so that the host can tell its peers which calls
 * it has made, and a user whom it waits for. Replayed graphs leave no other trace. Both C and CUDA
 * compile this.
 *
 * Nothing here is ordered, so it costs the executor no fence: an entry proves itself by its check.
 */
#pragma once

#include "exec/program.h"

/* In a signature's second word. Sends and receives are not journalled. */
#define EXEC_SIGNATURE_MESSAGE ((uint64_t)1 << 31)

/* In a slot, the top of that word has the low bits of its collective's number. Otherwise one that a
 * mismatch had left behind could pass for that of a later call of the same kind. */
enum { EXEC_STAMP_AT = 50 };

BOTH_SIDES struct link_signature exec_stamped(struct link_signature signature, uint64_t number) {
    if (!(signature.words[1] & EXEC_SIGNATURE_MESSAGE))
        signature.words[1] |= number << EXEC_STAMP_AT;
    return signature;
}

BOTH_SIDES struct link_signature exec_unstamped(struct link_signature signature) {
    signature.words[1] &= ((uint64_t)1 << EXEC_STAMP_AT) - 1;
    return signature;
}

/* The executor's own copy of where the journal has got to. Zero at first. */
struct exec_tally {
    uint64_t count, digest;
};

/* NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it */
BOTH_SIDES void exec_jot(uint64_t *word, uint64_t value) {
#ifdef __CUDACC__
    *(volatile uint64_t *)word = value;
#else
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

BOTH_SIDES uint64_t exec_stir(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15U + 1;
    return digest ^ digest >> 29;
}

BOTH_SIDES uint64_t exec_seal(uint64_t number, struct link_signature signature, uint64_t digest,
                              uint32_t program) {
    uint64_t check = exec_stir(exec_stir(digest + number, signature.words[0]), signature.words[1]);
    return (check | 1) << 32 | program;
}

enum { EXEC_JOURNAL_WORDS = 5 }; /* an entry's, and then the count */

/* For each call of a program in order, before the program waits for anything. `program` is the
 * value that `started` gets. Threads with a tally each may share out the words: this one writes
 * `first`, `first + stride` and so on. */
BOTH_SIDES void exec_journal_add(struct exec_status *status, struct exec_tally *tally,
                                 uint32_t program, struct link_signature signature, uint32_t first,
                                 uint32_t stride) {
    if (signature.words[1] & EXEC_SIGNATURE_MESSAGE)
        return;
    uint64_t *entry = (uint64_t *)&status->journal[tally->count % EXEC_JOURNAL_LENGTH];
    tally->digest = exec_stir(exec_stir(tally->digest, signature.words[0]), signature.words[1]);
    uint64_t seal = exec_seal(tally->count++, signature, tally->digest, program);
    for (uint32_t word = first; word < EXEC_JOURNAL_WORDS; word += stride)
        exec_jot(word < EXEC_JOURNAL_WORDS - 1 ? entry + word : &status->collectives,
                 word == 0   ? signature.words[0]
                 : word == 1 ? signature.words[1]
                 : word == 2 ? tally->digest
                 : word == 3 ? seal
                             : tally->count);
}

/* By any thread that has waited long for a slot, and again at least every 50 ms while it does. */
BOTH_SIDES void exec_note_wait(struct exec_status *status, struct link_signature signature,
                               uint32_t peer) {
    struct exec_wait *wait = &status->waits[peer % EXEC_WAITS];
    exec_jot(&wait->signature.words[0], signature.words[0]);
    exec_jot(&wait->signature.words[1], signature.words[1]);
    exec_jot(&wait->peer_plus_one, peer + 1);
}
