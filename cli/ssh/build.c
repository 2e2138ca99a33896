/* The two files that make up this build. */
#include "ssh/remote.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *remote_own_command(void) {
    static const char *path;
    char *found = path ? NULL : realpath("/proc/self/exe", NULL);
    if (!path && !found)
        exit(CLI_FAIL(CLI_FAULT, "cannot find the command's own file: %m"));
    return path ? path : (path = cli_keep(found));
}

const char *remote_own_library(void) {
    static const char *const places[] = {"", "/../lib/braid", "/../lib"};
    const char *command = remote_own_command();
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *path = cli_format("%.*s%s/libnccl.so.2", (int)(strrchr(command, '/') - command),
                                      command, places[i]);
        if (access(path, R_OK) == 0)
            return path;
    }
    return NULL;
}

static void digest_file(crypto_generichash_state *state, const char *path) {
    uint8_t block[1 << 16];
    int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    for (ssize_t size; (size = read(fd, block, sizeof block)) > 0;)
        crypto_generichash_update(state, block, (size_t)size);
    close(fd);
}

const char *remote_own_build(void) {
    static const char *build;
    crypto_generichash_state state;
    uint8_t digest[crypto_generichash_BYTES_MIN];
    if (build)
        return build;
    if (sodium_init() < 0)
        exit(CLI_FAIL(CLI_FAULT, "cannot start libsodium"));
    crypto_generichash_init(&state, NULL, 0, sizeof digest);
    digest_file(&state, remote_own_command());
    digest_file(&state, remote_own_library());
    crypto_generichash_final(&state, digest, sizeof digest);
    return build = cli_format(BRAID_VERSION "-%.16s", cli_hex(digest, sizeof digest));
}
