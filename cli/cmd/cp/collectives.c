/* How the ranks of a copy speak to each other: through the library. */
#include "cmd/cp/cp.h"

#include <dlfcn.h>

#include "cmd/bench/library.h"

static struct library library;

static uint8_t key[crypto_onetimeauth_KEYBYTES];

static void check(ncclResult_t outcome) {
    if (outcome != ncclSuccess)
        cp_fail("%s", library.ncclGetLastError(NULL));
}

void cp_broadcast(void *bytes, size_t size) {
    check(library.ncclBroadcast(bytes, bytes, size, ncclUint8, 0, library.comm, NULL));
}

void cp_agree(uint64_t *numbers, size_t count, bool greatest) {
    check(library.ncclAllReduce(numbers, numbers, count, ncclUint64, greatest ? ncclMax : ncclMin,
                                library.comm, NULL));
}

/* Poly1305 is several times as fast as a hash. With a key that the data cannot depend on, two
 * different blocks get the same sum with a chance below 2^-80. It guards against accidents only. */
void cp_sum(const void *bytes, size_t size, uint8_t sum[CP_SUM]) {
    crypto_onetimeauth(sum, bytes, size, key);
}

void cp_join(const struct bootstrap_id *id, uint32_t size) {
    ncclUniqueId unique;
    setenv(setting_name(SETTING_DEVICE), "cpu", 1);
    setenv(setting_name(SETTING_COMM_BLOCKING), "1", 1);
    void *handle = dlopen(remote_own_library(), RTLD_NOW);
    if (!handle)
        cp_fail("cannot load the library: %s", dlerror());
    const char *missing = library_bind(handle, &library);
    if (missing || !library.ncclGetLastError)
        cp_fail("the library has no %s", missing ? missing : "ncclGetLastError");
    memcpy(&unique, id, sizeof unique);
    check(library.ncclCommInitRank(&library.comm, (int)size, unique, (int)cp_rank));
    randombytes_buf(key, sizeof key);
    cp_broadcast(key, sizeof key);
}

void cp_leave(void) {
    cp_agree(&(uint64_t){0}, 1, false); /* nobody leaves while another needs it as a relay */
    check(library.ncclCommDestroy(library.comm));
}
