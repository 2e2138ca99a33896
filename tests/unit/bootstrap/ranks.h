/* For tests that run a job of their own, and look at what its processes hold. */
#pragma once

#include <dirent.h>
#include <stdio.h>

#include "bootstrap/bootstrap.h"
#include "support/rank.h"
#include "unit/bootstrap/loopback.h"

/* Defines a test whose body runs on each rank, as `rank`, with no communicator yet. */
#define JOB_TEST(name, size)                                                                       \
    static void name##_body(int rank);                                                             \
    static void name##_start(int rank, void *unused) {                                             \
        (void)unused;                                                                              \
        setenv("BRAID_DEVICE", "cpu", true);                                                       \
        name##_body(rank);                                                                         \
    }                                                                                              \
    static void name(void **state) {                                                               \
        (void)state;                                                                               \
        job_run(size, name##_start, NULL);                                                         \
    }                                                                                              \
    static void name##_body(__attribute__((unused)) int rank)

#define AWAIT(condition)                                                                           \
    for (int64_t until_ = base_now() + HANG_GUARD; !(condition); CHECK(base_now() < until_))       \
    base_sleep(MILLISECOND)

enum { PORTS_MAX = 64, DESCRIPTORS_MAX = 1024 };

static inline void check_sum(ncclComm_t comm, int size, int rank) {
    int value = rank + 1;
    NCCL(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK(value == size * (size + 1) / 2);
}

/* The TCP ports on which this process listens, each once. */
static inline size_t listening_ports(uint16_t ports[PORTS_MAX]) {
    size_t count = 0;
    for (int fd = 0; fd < DESCRIPTORS_MAX && count < PORTS_MAX; fd++) {
        int listens = 0;
        struct sockaddr_in6 address = {0};
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ||
            getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ||
            !listens || address.sin6_family == AF_UNIX)
            continue;
        if (!count || ports[count - 1] != ntohs(address.sin6_port))
            ports[count++] = ntohs(address.sin6_port);
    }
    return count;
}

/* How many of this process's descriptors lead to something whose name has `words` in it. */
static inline int descriptors_named(const char *words) {
    int count = 0;
    for (int fd = STDERR_FILENO + 1; fd < DESCRIPTORS_MAX; fd++) {
        char path[32];
        char name[BASE_TEXT_MAX] = "";
        base_format(path, sizeof path, "/proc/self/fd/%d", fd);
        count += readlink(path, name, sizeof name - 1) > 0 && strstr(name, words);
    }
    return count;
}
