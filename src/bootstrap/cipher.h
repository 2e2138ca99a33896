/* The handshake that opens every connection, and the sealing of the messages after it. No I/O.
 *
 *   caller to listener:  hello (magic, protocol, release, nonce)
 *   listener to caller:  hello, proof
 *   caller to listener:  proof
 *
 * A proof is a keyed hash of both hellos and the prover's role, so it can be neither replayed nor
 * reflected. A caller's nonce begins with the fingerprint of its key, for a listener that has
 * several. The layout of a hello never changes: any two releases can name each other. */
#pragma once

#include "base/base.h"

enum {
    /* Raised with any change to what ranks send each other, schedules included. */
    BOOTSTRAP_PROTOCOL = 5,
    BOOTSTRAP_KEY_BYTES = 32,
    BOOTSTRAP_HELLO_BYTES = 56,
    BOOTSTRAP_PROOF_BYTES = 32,
    BOOTSTRAP_SEAL_BYTES = 16, /* that sealing adds */
};

enum bootstrap_role { BOOTSTRAP_CALLER, BOOTSTRAP_LISTENER };

struct bootstrap_cipher {
    enum bootstrap_role role;
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    uint8_t hellos[2][BOOTSTRAP_HELLO_BYTES]; /* by role */
    uint64_t sealed, opened;
};

/* Readies the cryptography. It must have succeeded before anything else here is used. */
result bootstrap_cipher_init(void);
/* Makes this end's hello, in cipher->hellos[role]. */
void bootstrap_cipher_start(struct bootstrap_cipher *cipher, enum bootstrap_role role,
                            const uint8_t *key);
/* Takes the other end's hello. False, with the cause, if it does not speak this protocol. */
bool bootstrap_cipher_greet(struct bootstrap_cipher *cipher, const uint8_t *hello,
                            char why[BASE_TEXT_MAX]);
/* Names a key, and tells nothing of it. */
uint64_t bootstrap_cipher_fingerprint(const uint8_t *key);
/* The one in the caller's hello. It is only a claim. */
uint64_t bootstrap_cipher_caller_fingerprint(const struct bootstrap_cipher *cipher);
/* The protocol that a hello names; 0 if it is not one. */
uint32_t bootstrap_cipher_protocol(const uint8_t *hello);
void bootstrap_cipher_prove(const struct bootstrap_cipher *cipher,
                            uint8_t proof[BOOTSTRAP_PROOF_BYTES]);
bool bootstrap_cipher_verify(const struct bootstrap_cipher *cipher,
                             const uint8_t proof[BOOTSTRAP_PROOF_BYTES]);
/* Makes a key, with which `role` will send, depend on this handshake and its key too. */
void bootstrap_cipher_bind(const struct bootstrap_cipher *cipher, enum bootstrap_role role,
                           uint8_t key[BOOTSTRAP_KEY_BYTES]);
/* `sealed` has room for length + BOOTSTRAP_SEAL_BYTES. */
void bootstrap_cipher_seal(struct bootstrap_cipher *cipher, const uint8_t *message, size_t length,
                           uint8_t *sealed);
/* Opens in place; the message is the first length - BOOTSTRAP_SEAL_BYTES bytes. */
bool bootstrap_cipher_open(struct bootstrap_cipher *cipher, uint8_t *sealed, size_t length);
