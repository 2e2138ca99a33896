/* The cluster key: the secret of a rendezvous whose id cannot carry one. */
#include "bootstrap/id.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

static const char label[] = "braid-key-1 ";

enum { LABEL_LENGTH = sizeof label - 1, DIGITS = 2 * BOOTSTRAP_KEY_BYTES };

static result check_file(int fd, const char *path) {
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode))
        return FAIL(ERR_USAGE, "the cluster key %s is not a regular file", path);
    /* A container's root may be lent the key of the user who started it. */
    if (file.st_uid != geteuid() && file.st_uid != 0 && geteuid() != 0)
        return FAIL(ERR_USAGE, "the cluster key %s belongs to user %u, and must be yours or root's",
                    path, file.st_uid);
    if (file.st_mode & (S_IWGRP | S_IRWXO))
        return FAIL(ERR_USAGE,
                    "the cluster key %s is open to other users (mode %04o); run `chmod 600` on it",
                    path, file.st_mode & 07777);
    return OK;
}

static result read_file(int fd, const char *path, uint8_t key[BOOTSTRAP_KEY_BYTES]) {
    char text[LABEL_LENGTH + DIGITS + 2];
    TRY(check_file(fd, path));
    ssize_t length = read(fd, text, sizeof text);
    length -= length > 0 && text[length - 1] == '\n';
    bool valid = length == LABEL_LENGTH + DIGITS && memcmp(text, label, LABEL_LENGTH) == 0 &&
                 sodium_hex2bin(key, BOOTSTRAP_KEY_BYTES, text + LABEL_LENGTH, DIGITS, NULL, NULL,
                                NULL) == 0;
    sodium_memzero(text, sizeof text);
    return valid ? OK
                 : FAIL(ERR_USAGE, "the cluster key %s must be one line: `%s` and %d hex digits",
                        path, label, DIGITS);
}

result bootstrap_key_load(uint8_t key[BOOTSTRAP_KEY_BYTES]) {
    char own[PATH_MAX];
    base_home_path(own, sizeof own, ".config/braid/cluster.key");
    const char *named = setting_text(SETTING_KEY_FILE);
    const char *paths[] = {named ? named : own, "/etc/braid/cluster.key"};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        int fd = BASE_OPEN(open(paths[i], O_RDONLY | O_CLOEXEC | O_NONBLOCK));
        if (fd < 0 && !named && (errno == ENOENT || errno == ENOTDIR))
            continue;
        if (fd < 0)
            return FAIL(ERR_SYSTEM, "cannot read the cluster key %s: %m", paths[i]);
        result outcome = read_file(fd, paths[i], key);
        close(fd);
        return outcome;
    }
    memset(key, 0, BOOTSTRAP_KEY_BYTES);
    return OK;
}
