#include "bootstrap/cipher.h"

#include <sodium.h>

enum { RELEASE_BYTES = 20, NONCE_BYTES = 24 };
enum purpose { FOR_PROOF, FOR_SEALING, FOR_FINGERPRINT, FOR_PATH };

static const char magic[8] = "BRAID\r\n";

_Static_assert(sizeof magic + 4 + RELEASE_BYTES + NONCE_BYTES == BOOTSTRAP_HELLO_BYTES, "a hello");
_Static_assert(crypto_secretbox_MACBYTES == BOOTSTRAP_SEAL_BYTES, "a seal");

result bootstrap_cipher_init(void) {
    return BASE_MAY_OPEN(sodium_init()) < 0 ? FAIL(ERR_SYSTEM, "libsodium did not start") : OK;
}

uint64_t bootstrap_cipher_fingerprint(const uint8_t *key) {
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, &(uint8_t){FOR_FINGERPRINT}, 1, key,
                       BOOTSTRAP_KEY_BYTES);
    return digest[0];
}

uint64_t bootstrap_cipher_caller_fingerprint(const struct bootstrap_cipher *cipher) {
    struct reader nonce = reader_on(
        cipher->hellos[BOOTSTRAP_CALLER] + BOOTSTRAP_HELLO_BYTES - NONCE_BYTES, NONCE_BYTES);
    return get_u64(&nonce);
}

void bootstrap_cipher_start(struct bootstrap_cipher *cipher, enum bootstrap_role role,
                            const uint8_t *key) {
    static const char release[RELEASE_BYTES] = BRAID_VERSION;
    *cipher = (struct bootstrap_cipher){.role = role};
    memcpy(cipher->key, key, BOOTSTRAP_KEY_BYTES);
    struct writer hello = writer_on(cipher->hellos[role], BOOTSTRAP_HELLO_BYTES);
    put_bytes(&hello, magic, sizeof magic);
    put_u32(&hello, BOOTSTRAP_PROTOCOL);
    put_bytes(&hello, release, sizeof release);
    if (role == BOOTSTRAP_CALLER)
        put_u64(&hello, bootstrap_cipher_fingerprint(key));
    randombytes_buf(hello.bytes + hello.used, hello.size - hello.used);
}

bool bootstrap_cipher_greet(struct bootstrap_cipher *cipher, const uint8_t *hello,
                            char why[BASE_TEXT_MAX]) {
    memcpy(cipher->hellos[!cipher->role], hello, BOOTSTRAP_HELLO_BYTES);
    struct reader reader = reader_on(hello, BOOTSTRAP_HELLO_BYTES);
    if (memcmp(get_view(&reader, sizeof magic), magic, sizeof magic) != 0) {
        base_format(why, BASE_TEXT_MAX, "what answered there is not Braid");
        return false;
    }
    uint32_t protocol = get_u32(&reader);
    char release[RELEASE_BYTES + 1] = "";
    get_bytes(&reader, release, RELEASE_BYTES);
    if (protocol != BOOTSTRAP_PROTOCOL)
        base_format(why, BASE_TEXT_MAX,
                    "it runs Braid %.*s (protocol %u), and this is Braid " BRAID_VERSION
                    " (protocol %d); install one release on every node",
                    (int)strspn(release, "0123456789."), release, protocol, BOOTSTRAP_PROTOCOL);
    return protocol == BOOTSTRAP_PROTOCOL;
}

uint32_t bootstrap_cipher_protocol(const uint8_t *hello) {
    struct reader reader = reader_on(hello + sizeof magic, sizeof(uint32_t));
    return memcmp(hello, magic, sizeof magic) == 0 ? get_u32(&reader) : 0;
}

static void derive(const struct bootstrap_cipher *cipher, enum purpose purpose,
                   enum bootstrap_role role, uint8_t out[BOOTSTRAP_KEY_BYTES]) {
    uint8_t transcript[2 + sizeof cipher->hellos] = {(uint8_t)purpose, (uint8_t)role};
    memcpy(transcript + 2, cipher->hellos, sizeof cipher->hellos);
    crypto_generichash(out, BOOTSTRAP_KEY_BYTES, transcript, sizeof transcript, cipher->key,
                       BOOTSTRAP_KEY_BYTES);
}

void bootstrap_cipher_prove(const struct bootstrap_cipher *cipher,
                            uint8_t proof[BOOTSTRAP_PROOF_BYTES]) {
    derive(cipher, FOR_PROOF, cipher->role, proof);
}

bool bootstrap_cipher_verify(const struct bootstrap_cipher *cipher,
                             const uint8_t proof[BOOTSTRAP_PROOF_BYTES]) {
    uint8_t expected[BOOTSTRAP_PROOF_BYTES];
    derive(cipher, FOR_PROOF, !cipher->role, expected);
    return crypto_verify_32(expected, proof) == 0;
}

void bootstrap_cipher_bind(const struct bootstrap_cipher *cipher, enum bootstrap_role role,
                           uint8_t key[BOOTSTRAP_KEY_BYTES]) {
    uint8_t both[2][BOOTSTRAP_KEY_BYTES];
    derive(cipher, FOR_PATH, role, both[0]);
    memcpy(both[1], key, sizeof both[1]);
    crypto_generichash(key, BOOTSTRAP_KEY_BYTES, both[1], sizeof both[1], both[0], sizeof both[0]);
    sodium_memzero(both, sizeof both);
}

void bootstrap_cipher_seal(struct bootstrap_cipher *cipher, const uint8_t *message, size_t length,
                           uint8_t *sealed) {
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    uint64_t nonce[crypto_secretbox_NONCEBYTES / 8] = {cipher->sealed++};
    derive(cipher, FOR_SEALING, cipher->role, key);
    crypto_secretbox_detached(sealed, sealed + length, message, length, (uint8_t *)nonce, key);
}

bool bootstrap_cipher_open(struct bootstrap_cipher *cipher, uint8_t *sealed, size_t length) {
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    uint64_t nonce[crypto_secretbox_NONCEBYTES / 8] = {cipher->opened++};
    derive(cipher, FOR_SEALING, !cipher->role, key);
    if (length < BOOTSTRAP_SEAL_BYTES)
        return false;
    length -= BOOTSTRAP_SEAL_BYTES;
    return crypto_secretbox_open_detached(sealed, sealed, sealed + length, length, (uint8_t *)nonce,
                                          key) == 0;
}
