/* A conn is one standing connection to a peer: its spec says how to make a path, and the control
 * thread makes that path again whenever it is lost. Each attempt begins with a handshake over TCP
 * or a local socket. Only the control thread calls what is here. */
#pragma once

#include "link/connect/conn_spec.h"
#include "link/connect/readdress.h"
#include "link/peer.h"

/* Both ends keep these, and only the dialling end makes paths. When a path is lost, the other end
 * dials only to learn whether the address has passed to another machine. */
struct link_conn {
    struct link_conn *next;
    struct link_peer *peer;
    uint32_t number;
    struct link_conn_spec spec;
    struct fabric_address dialler; /* at the answering end, the handshake's source address */

    /* With the lock. */
    uint32_t path_id;   /* 0 while it has no path */
    bool worked;        /* ever */
    bool was_unheard;   /* its latest path never spoke, and that is yet to be dealt with */
    bool fell_silent;   /* its latest path ended so, and not by a reset or a close */
    bool given_up;      /* it never has, and no init waits for it; it is still tried now and then */
    bool is_late;       /* it was found after the first probe, and has yet to work */
    bool is_remade;     /* for a communicator that asked for another kind of path */
    bool drops_packets; /* its latest attempt made a path, which never spoke */
    bool misdirected;   /* its path is in use, although ARP points at another device */
    bool is_peer_misdirected; /* so what it sends arrives at another device of this end */
    bool is_loose; /* its path is in the clear, on `socket`, which is not tied to a device */
    int socket;
    int64_t lost_at; /* 0 once its path is back in use */
    int64_t earlier_loss_at;
    char why[BASE_TEXT_MAX];
    uint64_t refusal_mark; /* from link_liveness_mark_refusal, since its latest path; or 0 */
    uint32_t failures;
    uint32_t rounds; /* attempts since it was given up */
    bool v1_failed;  /* so the next attempt keeps to RoCE v2 */
    int64_t retry_at;
    struct link_addressing addressing; /* at the dialling end */
    uint32_t lost_offers;              /* offers in a row that the network has dropped; see mtu.c */
    bool sized; /* a path has had the spec's packet size, and the next finds its own */

    /* An attempt in progress. */
    struct bootstrap_conn *handshake;
    int64_t connect_deadline, deadline; /* until the call is accepted, and after */
    int64_t offered_at;
    uint32_t offered_id;
    struct transport_path *queue_pair;
    struct link_arena *arena;
    uint8_t public_key[TRANSPORT_KEY_BYTES], secret[TRANSPORT_KEY_BYTES]; /* see seal.h */
    struct transport_tcp_keys keys;
};

/* With the lock. Finds or makes it; NULL if memory has run out. */
struct link_conn *link_conn_find(struct link_peer *peer, uint32_t number);
/* With the lock. Hands a socket (or -1), or else the conn's queue pair, to the peer's session. */
void link_conn_adopt(struct link_conn *conn, uint32_t id, int socket, int64_t probation);
/* Opens this end of the conn's queue pair, and describes it. False, with the cause, on failure. */
bool link_conn_open_rdma(struct link_conn *conn, struct writer *endpoint, char why[BASE_TEXT_MAX]);
/* With the lock. Whether its device at this end is down. */
bool link_conn_lacks_carrier(const struct link_conn *conn);
void link_conn_end_attempt(struct link_conn *conn);
