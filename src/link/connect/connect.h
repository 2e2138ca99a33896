/* The control thread: it finds the ways to each peer, makes a path of each, and makes it again
 * whenever it is lost. Private to this folder, and only that thread calls what is here.
 *
 * It holds the links' lock only for moments, and never while it waits for the network or a device.
 * Unless a function says so, it is called without the lock. */
#pragma once

#include "link/connect/conn_spec.h"
#include "link/engine.h"

/* One recipe for a peer, and how its path is doing. Both ends keep these, and only the dialling end
 * makes paths. When a path is lost the other end merely knocks, to learn if the process is there.
 */
struct link_conn {
    struct link_conn *next;
    struct link_peer *peer;
    uint32_t number;
    struct link_conn_spec spec;
    struct fabric_address dialler; /* at the answering end, whence the call came */

    /* With the lock. */
    uint32_t path_id; /* 0 while it has no path */
    bool worked;      /* ever */
    bool was_unheard; /* its latest path never spoke, and that is yet to be dealt with */
    bool given_up;    /* it never has, and no init waits for it; RDMA is still tried now and then */
    bool drops_packets; /* its latest attempt made a path, which never spoke */
    bool misdirected;   /* its path is in use, although ARP points at another device */
    int64_t lost_at;    /* 0 once its path is back in use */
    int64_t earlier_loss_at;
    char why[BASE_TEXT_MAX];
    uint32_t failures;
    uint32_t rounds; /* attempts since it was given up */
    bool v1_failed;  /* so the next attempt keeps to RoCE v2 */
    int64_t retry_at;
    uint32_t lost_offers; /* offers in a row that were lost on the way; see mtu.c */
    bool sized;           /* a path has had the recipe's packet size, and the next finds its own */

    /* An attempt in progress. */
    struct bootstrap_conn *handshake;
    int64_t deadline, offered_at;
    uint32_t offered_id;
    struct transport_path *queue_pair;
    struct link_arena *arena;
};

/* The dialling end's card first. Returns which of the two this process is. */
int link_peer_infos(const struct link_peer *peer, const struct link_peer_info *infos[2]);

/* probe.c: which routes answer. */
void link_probe_start(struct link_peer *peer, bool liveness_only);
void link_probe_step(struct link_peer *peer, int64_t now);
void link_probe_end(struct link_peer *peer);

/* conn.c */
/* With the lock. Finds or makes it; NULL if memory has run out. */
struct link_conn *link_conn_find(struct link_peer *peer, uint32_t number);
/* With the lock. Hands a socket (or -1), or else the way's queue pair, to the peer's session. */
void link_conn_adopt(struct link_conn *conn, uint32_t id, int socket, int64_t probation);
/* Opens this end of the way's queue pair, and describes it. False, with the cause, on failure. */
bool link_conn_open_rdma(struct link_conn *conn, struct writer *endpoint, char why[BASE_TEXT_MAX]);
void link_conn_end_attempt(struct link_conn *conn);

/* arp.c */
bool link_conn_is_misdirected(const struct link_conn *conn);
/* On an IPv4 subnet that devices share, a socket is tied to its device. It breaks at any moment if
 * ARP then sends its packets to the twin. */
bool link_nic_pair_has_arp_flux(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair);
/* At the dialling end, after its probes: the routes whose two devices a cable or a switch joins. */
void link_nic_pairs_cabled(const struct link_peer_info *const infos[2],
                           const struct link_nic_pairs *answered, struct link_nic_pairs *cabled);

/* dial.c */
void link_conn_dial(struct link_conn *conn, int64_t now);

/* retry.c: what follows a failed attempt */
enum link_failure {
    LINK_DIAL_FAILED,
    LINK_SETUP_FAILED, /* one end could not make its queue pair or shared memory */
    LINK_PATH_UNHEARD,
};
void link_conn_fail(struct link_conn *conn, enum link_failure failure, const char *why);
/* Whether the dialling end has another address for the way's two devices. The second takes it. */
bool link_conn_has_alternative(const struct link_conn *conn);
bool link_conn_try_alternative(struct link_conn *conn);
/* With the lock. Whether a way that has been given up is still tried now and then. */
bool link_conn_is_retried(const struct link_conn *conn);

/* An offer is the dialling end's card, the session's life, whether that is fresh, the way's number,
 * the path's id and probation, the recipe, and a queue pair's endpoint or an empty blob. The answer
 * is a verdict, and an endpoint or the cause. Both end in padding. */
enum link_verdict { LINK_ACCEPTED, LINK_FAILED, LINK_MISDIRECTED, LINK_SESSION_OVER };
enum { LINK_OFFER_MAX = LINK_PACKET_MAX, LINK_ENDPOINT_MAX = 64, LINK_PROBATION_MAX_MS = 10000 };

_Static_assert(BOOTSTRAP_PEER_INFO_MAX + 512 <= LINK_OFFER_MAX, "an offer has room for a card");

/* mtu.c */
/* For the way's call, as bootstrap_place has it. */
uint32_t link_mtu_limit(const struct link_conn *conn);
/* Pads an offer or an answer. */
void link_mtu_pad(const struct link_conn *conn, struct writer *message);
/* Counts an offer that the way has dropped, and may lower its size. True if so: make it afresh. */
bool link_mtu_check_offer(struct link_conn *conn, int64_t now);

/* control.c */
/* Reads the devices again, unless that has just been done. */
void link_control_rescan(void);

/* report.c; the second with the lock */
void link_report_missing_half(const struct link_peer *peer, struct link_nic_pair nic_pair);
void link_report_health(struct link_peer *peer, int64_t now);
