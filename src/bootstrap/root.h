/* The listening side of one rendezvous: it gathers the ranks' requests, and answers them. Private
 * to this folder. Only its server's thread calls these. */
#pragma once

#include "bootstrap/id.h"
#include "bootstrap/parting.h"

/* After a failure, ranks that are still on their way are given the reason for this long. */
#define BOOTSTRAP_FAREWELL (10 * SECOND)

/* All that is kept of an id until a rank comes with it. */
struct bootstrap_secret {
    uint8_t bytes[BOOTSTRAP_SECRET_BYTES];
    uint64_t fingerprint; /* of the key that follows from it */
};

enum { BOOTSTRAP_NOTICES_MAX = 8 }; /* that are kept for ranks that come later */

struct bootstrap_notice {
    uint32_t rank; /* as it was passed, so it may be out of range */
    char text[2 * BASE_TEXT_MAX];
    struct bootstrap_conn *conn; /* which its process keeps open; or NULL */
    int64_t ended_at;            /* when that process ended; or 0 */
};

struct bootstrap_root {
    struct bootstrap_root *_Atomic next;
    struct bootstrap_secret secret;
    bool comm_id_env; /* it stays for the next rendezvous of the same ranks */
    /* Other threads use these five. */
    atomic_bool has_only_notices; /* no rank has come, so the id counts as unused */
    atomic_bool discarded;
    atomic_bool is_given_up; /* set once, after the next */
    char makers_cause[BASE_TEXT_MAX];
    _Atomic result failure;

    uint32_t size, arrived, rounds;
    struct bootstrap_guest *guests;
    struct bootstrap_parting parting;
    int64_t heartbeat_at, remind_at;
    int64_t leave_at; /* not 0 once the rendezvous has ended, well or badly */
    struct bootstrap_notice *notices;
    uint32_t notice_count, notice_capacity;
    char reason[BOOTSTRAP_REASON_MAX];
};

/* NULL if memory has run out. */
struct bootstrap_root *bootstrap_root_make(const struct bootstrap_secret *secret, bool comm_id_env);
void bootstrap_root_take(struct bootstrap_root *root, struct bootstrap_conn *conn,
                         struct reader *message);
/* For a connection that has ended. */
void bootstrap_root_lose(struct bootstrap_root *root, const struct bootstrap_conn *conn);
/* Fails the ranks that wait and those that come later, unless the rendezvous has ended. */
void bootstrap_root_fail(struct bootstrap_root *root, result failure, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Sends a heartbeat if one is due. Returns when the root must next be looked at. */
int64_t bootstrap_root_tend(struct bootstrap_root *root);
void bootstrap_root_free(struct bootstrap_root *root);
