/* What listening and dialling share. Private to this folder. */
#pragma once

#include <inttypes.h>
#include <netinet/in.h>
#include <sys/un.h>

#include "bootstrap/loop.h"

static inline int open_socket(int family) {
    return BASE_OWN(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static inline void set_option(int fd, int level, int option, int value) {
    (void)setsockopt(fd, level, option, &value, sizeof value);
}

/* Kernels before 5.7 keep this to root. */
static inline bool tie_to_device(int fd, const char *name) {
    return setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, name, (socklen_t)strlen(name)) == 0;
}

/* Whether a process of this user's is at the other end of a local socket. */
bool bootstrap_local_peer_is_own(int fd);

/* A rendezvous with no key has a name that anyone can work out, and so take. */
static inline bool local_name_is_public(uint64_t name) {
    return name >> 32 == 0;
}

static inline socklen_t local_address(uint64_t name, struct sockaddr_storage *address) {
    struct sockaddr_un local = {.sun_family = AF_UNIX};
    base_format(local.sun_path + 1, sizeof local.sun_path - 1, "braid-%016" PRIx64, name);
    memcpy(address, &local, sizeof local);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(local.sun_path + 1));
}
