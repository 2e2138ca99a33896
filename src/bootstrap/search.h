/* Finding a rendezvous. A search dials all of the id's addresses at once, and keeps the first
 * connection that proves the secret. Private to this folder. */
#pragma once

#include "bootstrap/id.h"
#include "fabric/diagnose.h"

#define BOOTSTRAP_SEARCH_TURN (10 * MILLISECOND)

enum {
    BOOTSTRAP_DIALS_MAX = 128,
    BOOTSTRAP_TUNNEL = BOOTSTRAP_DIALS_MAX, /* a conn's label, in place of a place's number */
    /* How many times BRAID_TIMEOUT rank 0 has, to open NCCL_COMM_ID's port. */
    BOOTSTRAP_RANK_ZERO_TIMEOUTS = 10,
};

/* Fill in the first five fields, and zero the rest. The owner closes `loop`. */
struct bootstrap_search {
    /* Once a connection is chosen it passes to these, beginning with `proven`. */
    const struct bootstrap_handler *handler;
    void *owner;
    uint32_t size, rank;
    int64_t timeout;

    struct bootstrap_loop loop;
    struct bootstrap_conn *chosen;
    struct bootstrap_id_fields fields;
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    struct fabric fabric;
    struct bootstrap_place places[BOOTSTRAP_DIALS_MAX];
    bool cut_off[BOOTSTRAP_DIALS_MAX]; /* no way led there, and it waits to be dialled again */
    uint32_t place_count, dialling, cut_off_count, reminders;
    int64_t began, deadline, retries_end, redial_at;
    bool tunnelled, is_last_try;
    bool is_moving; /* it looks for a connection to take the chosen one's place */

    /* What the calls have shown. */
    struct fabric_miss misses[BOOTSTRAP_DIALS_MAX]; /* how the latest call to each place ended */
    bool listed[BOOTSTRAP_DIALS_MAX];               /* in `attempts` */
    bool answered;                                  /* by something that is not this rendezvous */
    bool refused;                                   /* by another host */
    bool was_accepted;                              /* a call, when its time ran out */
    char untrusted[BASE_TEXT_MAX]; /* what answered, that only a cluster key could vouch for */
    char attempts[BASE_MESSAGE_MAX / 2];
};

/* search.c */

/* Fills in `fields`. */
result bootstrap_search_read_id(struct bootstrap_search *search, const struct bootstrap_id *id);
/* After that, makes the first calls. Under NCCL_COMM_ID, rank 0 first listens. */
result bootstrap_search_begin(struct bootstrap_search *search, const struct bootstrap_id *id);
/* False once every call has failed, and none will be made again. */
bool bootstrap_search_has_hope(struct bootstrap_search *search);
/* Dials every place once more. The first to answer becomes the chosen one, and the owner keeps the
 * earlier ones too. */
void bootstrap_search_move(struct bootstrap_search *search);
/* Dials again what is due, and serves the connections for BOOTSTRAP_SEARCH_TURN at most. */
void bootstrap_search_turn(struct bootstrap_search *search);
/* Where a connection leads, for a message. */
const char *bootstrap_search_name(const struct bootstrap_search *search,
                                  const struct bootstrap_conn *conn,
                                  char text[FABRIC_ADDRESS_TEXT_MAX]);
/* Whether the place is this host. */
bool bootstrap_search_is_own(const struct bootstrap_search *search,
                             const struct bootstrap_place *place);

/* unreached.c. The errors of a search that has no hope, and of one that needs a cluster key. */
result bootstrap_search_fail(const struct bootstrap_search *search);
result bootstrap_search_fail_keyless(const struct bootstrap_search *search, const char *why);
