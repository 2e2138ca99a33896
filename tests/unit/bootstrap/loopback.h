/* Plain sockets on this host, for the tests to play strangers and broken peers with. */
#pragma once

#include <netinet/in.h>
#include <unistd.h>

#include "bootstrap/loop.h"
#include "support/test.h"

/* Only a test that has failed waits this long. */
#define HANG_GUARD (60 * SECOND)

#define SERVE_UNTIL(loop, condition)                                                               \
    for (int64_t until_ = base_now() + HANG_GUARD; !(condition); assert_true(base_now() < until_)) \
    bootstrap_loop_serve(loop, -1, base_now() + MILLISECOND)

static inline int loopback_connect(uint16_t port) {
    struct sockaddr_storage address;
    socklen_t size = fabric_address_to_socket(&fabric_loopback, port, 0, &address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, size), 0);
    return fd;
}

/* Holds a port, which refuses calls until the socket listens. */
static inline int loopback_bind(uint16_t *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, size), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &size), 0);
    *port = ntohs(address.sin_port);
    return fd;
}

static inline void loopback_send(int fd, const void *bytes, size_t length) {
    assert_int_equal(send(fd, bytes, length, MSG_NOSIGNAL), length);
}

static inline void assert_says(const char *text, const char *words) {
    if (!strstr(text, words))
        fail_msg("\"%s\" lacks \"%s\"", text, words);
}
