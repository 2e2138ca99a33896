/* What an executor records in its status as it runs, so that the host can tell its peers which
 * calls it has made, and a user whom it waits for. Replayed graphs leave no other trace. Both C and
 * CUDA compile this.
 *
 * All stores here are relaxed, so they cost no fence. A checksum tells the reader of a torn entry.
 */
#pragma once

#include "exec/program.h"

/* In a slot, the top of a signature's second word has the low bits of its collective's number.
 * Otherwise one that a mismatch had left behind could pass for that of a later call of the same
 * kind. */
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

/* The executor's own copy of where the call log has got to. Zero at first. */
struct exec_log_position {
    uint64_t count, digest;
};

/* NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it */
BOTH_SIDES void exec_store_relaxed(uint64_t *word, uint64_t value) {
#ifdef __CUDACC__
    *(volatile uint64_t *)word = value;
#else
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

#ifndef __CUDACC__
static inline uint64_t exec_load_relaxed(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}
#endif

BOTH_SIDES uint64_t exec_hash_mix(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15U + 1;
    return digest ^ digest >> 29;
}

BOTH_SIDES uint64_t exec_entry_checksum(uint64_t number, struct link_signature signature,
                                        uint64_t digest, uint32_t program) {
    uint64_t check =
        exec_hash_mix(exec_hash_mix(digest + number, signature.words[0]), signature.words[1]);
    return (check | 1) << 32 | program;
}

enum { EXEC_CALL_LOG_WORDS = 5 }; /* an entry's, and then the count */

/* For each call of a program in order, before the program waits for anything. `program` is the
 * value that `started` gets. Threads with a position each may share out the words: this one writes
 * `first`, `first + stride` and so on. */
BOTH_SIDES void exec_call_log_add(struct exec_status *status,
                                  struct exec_log_position *log_position, uint32_t program,
                                  struct link_signature signature, uint32_t first,
                                  uint32_t stride) {
    if (signature.words[1] & EXEC_SIGNATURE_MESSAGE)
        return;
    uint64_t *entry = (uint64_t *)&status->call_log[log_position->count % EXEC_CALL_LOG_LENGTH];
    log_position->digest = exec_hash_mix(exec_hash_mix(log_position->digest, signature.words[0]),
                                         exec_signature_kind(signature));
    uint64_t checksum =
        exec_entry_checksum(log_position->count++, signature, log_position->digest, program);
    for (uint32_t word = first; word < EXEC_CALL_LOG_WORDS; word += stride)
        exec_store_relaxed(word < EXEC_CALL_LOG_WORDS - 1 ? entry + word : &status->collectives,
                           word == 0   ? signature.words[0]
                           : word == 1 ? signature.words[1]
                           : word == 2 ? log_position->digest
                           : word == 3 ? checksum
                                       : log_position->count);
}

/* By any thread that has waited long for a slot, and again at least every 50 ms while it does. */
BOTH_SIDES void exec_record_wait(struct exec_status *status, struct link_signature signature,
                                 uint32_t peer) {
    struct exec_wait *wait = &status->waits[peer % EXEC_WAITS];
    exec_store_relaxed(&wait->signature.words[0], signature.words[0]);
    exec_store_relaxed(&wait->signature.words[1], signature.words[1]);
    exec_store_relaxed(&wait->peer_plus_one, peer + 1);
}
