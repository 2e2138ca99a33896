/* Two ends of a path over any transport. An end logs what it sends, and the other checks each
 * arrival against that log: its turn, its bytes, and the bytes beside it. A cable lies in shared
 * memory, so its ends may be in one process or, after a fork, in two. */
#pragma once

#include "support/test.h"
#include "transport/transport.h"

enum {
    CABLE_INBOX_BYTES = 4 << 20,
    CABLE_SOURCE_BYTES = TRANSPORT_PUT_MAX + 8192,
    CABLE_LOG_MAX = 8192
};

/* Only a test that has failed waits this long. */
#define CABLE_HANG_GUARD (60 * SECOND)

enum cable_transport { CABLE_SHM, CABLE_TCP, CABLE_POOLED, CABLE_SEALED, CABLE_VERBS };

struct cable_kind {
    const char *name;
    enum cable_transport transport;
    /* For verbs: the devices that tests/softroce/guest/suites makes, and the depth at each end. */
    const char *nics[2];
    uint32_t depths[2];
    bool link_local;
};

extern const struct cable_kind cable_shm, cable_tcp, cable_pooled, cable_sealed, cable_verbs,
    cable_verbs_link_local, cable_verbs_tiny, cable_verbs_uneven;

struct cable_message {
    bool is_ctrl_msg;
    uint32_t tag, length, from;
};

struct cable_end {
    struct cable_end *peer;
    struct transport_path *path;
    int socket;
    uint8_t *inbox;                 /* zeroed. A put's tag, modulo the size, is its place there */
    struct transport_region region; /* the inbox, then the bytes that messages are cut from */
    struct transport_target target; /* how the peer names the inbox */
    uint8_t offer[128];
    size_t offer_length;
    atomic_bool opened, connected;

    bool withdrawn;      /* the sink has no place for puts */
    bool refusing;       /* the sink breaks the path at the next arrival */
    uint32_t next_place; /* in the peer's inbox */
    _Atomic uint32_t sent, arrived;
    struct cable_message log[CABLE_LOG_MAX];
};

struct cable {
    const struct cable_kind *kind;
    struct transport_verbs_options options;
    bool unregistered[2]; /* that end's region is to stay unknown to its NIC */
    int memfd;
    struct cable_end ends[2];
};

/* Whether verbs are those of `braid lab --rdma`, and not the guest's Soft-RoCE. */
bool cable_is_in_lab(void);
/* Skips the test, saying why, if the kind needs RDMA and there is none. */
void cable_require(const struct cable_kind *kind);
/* A cable with both ends ready, in this process. */
struct cable *cable_make(const struct cable_kind *kind);
/* The steps of that: lay, then join. To join is to open both ends, then connect both. */
struct cable *cable_lay(const struct cable_kind *kind);
void cable_join(struct cable *cable);
void cable_open(struct cable *cable, int side);
void cable_connect(struct cable *cable, int side);
/* Before joining, for a test in which an end goes away: verbs then gives up in about a second. */
void cable_shorten_retries(struct cable *cable);
void cable_close(struct cable_end *end);
void cable_free(struct cable *cable);
/* The device and the address of one end of a verbs cable. */
struct fabric_nic cable_find_nic(const struct cable_kind *kind, int side,
                                 struct fabric_address *address);

/* The next put of an end, which the caller may alter. Sending it this way leaves it unlogged. */
struct transport_put cable_next_put(const struct cable_end *end, uint32_t length);
/* These queue a message, and return whether the path took it. */
bool cable_try_put(struct cable_end *end, uint32_t length);
bool cable_try_ctrl_msg(struct cable_end *end, uint32_t length);
/* Flushes and polls once. Returns what the poll did. */
bool cable_turn(struct cable_end *end);
/* Turns both ends until all that was sent has arrived. */
void cable_drain(struct cable *cable);
/* Turns an end until its path breaks, which must be with these words. It sends control messages
 * meanwhile, as a link's heartbeat does, if `beating`. */
void cable_await_fault(struct cable_end *end, bool beating, const char *words);
bool cable_inbox_is_untouched(const struct cable_end *end);
