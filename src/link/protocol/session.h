/* The link protocol between two processes: a state machine that knows time only as an argument and
 * the world only as transport paths, so that a simulator can drive it. It takes no locks.
 *
 * A session carries slot streams for any number of pairs of ranks, and one reliable command stream,
 * over any number of paths. docs/internals/protocol.md gives the protocol and why it is safe. */
#pragma once

#include "base/queue.h"
#include "link/protocol/loss.h"
#include "link/slot.h"
#include "link/tier.h"
#include "transport/transport.h"

enum {
    LINK_PAIRS_MAX = 1 << 14, /* in one session */
    LINK_COMMAND_MAX = 16 << 10,
};

/* Every path speaks this often, whatever else it carries. */
#define LINK_HEARTBEAT (50 * MILLISECOND)

/* What the maker of a path knows of it. Speeds are nominal, in Mbit/s. */
struct link_traits {
    enum link_tier tier;
    uint32_t speed;
    uint32_t bus, bus_speed; /* paths with the same bus, unless it is 0, share a PCIe link */
    uint32_t half;    /* equal, unless it is 0, for paths by the same device at the dialling end */
    bool for_bulk;    /* a further stream between some path's NICs, which small slots leave alone */
    int64_t patience; /* for the first word from the other end */
    int64_t probation;  /* how long it must be heard steadily before it carries slots */
    uint32_t doublings; /* of its patience, and of the silence that it is allowed */
    char name[96];
};

/* Large slots on their way out, by one path or by one PCIe link. */
struct link_flow {
    uint64_t put_bytes, delivered_bytes;
    int64_t busy_from;             /* since when it has had a backlog */
    int64_t timed_from;            /* that, or its latest delivery since; or 0 */
    double timed_bytes, timed_for; /* what it delivered meanwhile, fading with age */
    double uncounted;              /* of the time before its latest delivery */
};

/* Whether a path's latest large slot arrived as soon as those put on its siblings before it. */
struct link_race {
    uint64_t siblings_put;      /* their bytes so far, when that slot was put */
    int64_t told_at;            /* of this path's latest delivery */
    uint64_t delivered_earlier; /* its bytes before that moment */
};

/* A PCIe link of this process's, which the paths to all its peers share. */
struct link_bus {
    uint32_t id;      /* as in the traits; 0 while the entry is free */
    uint32_t senders; /* RDMA paths that end on it */
    struct link_flow flow;
    struct link_path *measured; /* the path whose loss a device on it is counting; or NULL */
};

enum { LINK_BUSES_MAX = FABRIC_NICS_MAX };

struct link_path {
    struct link_path *next;
    struct transport_path *transport;
    struct link_session *session;
    uint32_t id; /* the same at both ends, never 0 and never reused: the epoch of what it carries */
    struct link_traits traits;
    struct link_bus *bus; /* or NULL */

    bool may_speak;        /* the end that made the path speaks first */
    uint64_t speaks_after; /* and neither before the peer has this much of our command stream */
    bool spoken, heard, timed_out;
    bool hears_us, ever_heard_us; /* as the other end says */
    bool told_audible;            /* as this end last said */
    bool chosen;                  /* slots take it now */
    bool resting;                 /* they would, but for loss: its own, or a measurement of it */
    bool ctrl_msg_due, ctrl_msg_refused;
    int64_t spoken_at, heard_at, steady_since, slot_put_at, slot_landed_at;
    int64_t polled_at;
    int64_t
        last_word_after;   /* the poll before it: a word may wait long for a process that stalls */
    uint64_t acknowledged; /* how much of our command stream the peer had obeyed, as said here */
    bool carried;          /* any slot, outwards */
    uint64_t puts;         /* of slots */
    struct link_loss_sample sample;
    uint64_t turn;    /* when it last took a slot, by its session's count */
    uint32_t retries; /* slots that it was given though it seemed slow, since it last did not */
    struct link_flow flow;
    struct link_race race;
    uint64_t landed_bytes,
        told_landed_bytes;              /* of large slots, unless the transport confirms them */
    uint8_t peer_senders, told_senders; /* of the bus at that end, and at this */
};

/* Counts are of slots, from the start of the stream. */
struct link_out {
    uint8_t *ring;
    const struct transport_region *region;
    uint64_t bias; /* added to the address that the receiver grants */
    struct transport_target target;
    bool granted;
    uint64_t sent, received, consumed;
    uint32_t turns;               /* how often a path has been chosen for a small slot */
    uint32_t resend;              /* a bit for each place */
    uint32_t via[LINK_SLOTS_MAX]; /* the path that each place last took */
};

struct link_in {
    uint8_t *ring;
    const struct transport_region *region;
    uint64_t received, consumed;
    uint32_t ahead; /* bit i: slot received + i has arrived */
    uint64_t told_received, told_consumed, activity_at_tick;
    bool credit_due;
};

enum { LINK_TRANSIT_GROUP = 0 }; /* the pairs that relay, which belong to no communicator */

struct link_name {
    uint64_t group;
    uint32_t own, peer; /* ranks */
};

/* How far one end of a pair has got. */
enum link_stage {
    LINK_UNOPENED,
    LINK_OPEN,
    LINK_LEFT,   /* its link neither sends nor accepts slots */
    LINK_CLOSED, /* its executor has let go of the rings too */
};

/* Two ranks of one communicator. Whichever end names it first brings it into being. */
struct link_pair {
    struct link_session *session;
    struct link_name name;
    uint32_t index, peer_index;
    uint16_t generation, peer_generation;
    enum link_stage stage, peer_stage;
    bool claimed;       /* by this end's owner, who will free it */
    uint64_t left_at;   /* the end of our LEAVE in the command stream */
    struct queue hello; /* all that the peer has said by link_pair_open and link_pair_add_hello */
    char farewell[BASE_TEXT_MAX];
    uint32_t *gone; /* set to 1 once no more will come from the peer; or NULL */
    void (*on_oob_msg)(void *listener, uint32_t peer, struct reader *oob_msg); /* or NULL */
    void *listener;
    /* Makes the next slot of a stream plain if it can, and returns whether it has; or NULL. */
    bool (*forward)(void *group, const struct link_out *out, uint32_t channel);
    void *group;
    void (*on_wake)(void *sleeper); /* NULL unless it sleeps */
    void *sleeper;
    uint32_t spread; /* if not 0, slots take the paths in turn, so that each is tried */
    uint64_t plain_bytes, sent_bytes; /* of its slots, before packing and after */
    uint8_t outs_open, ins_open;      /* a bit for each channel */
    struct link_out out[LINK_STREAMS];
    struct link_in in[LINK_STREAMS];
};

/* What is left of a pair that the peer closed before this end's owner had claimed it. That owner
 * may never come, and if it does, it must not wait for the peer. */
struct link_tombstone {
    struct link_name name;
    char farewell[BASE_TEXT_MAX];
};

enum { LINK_TOMBSTONES = 64 }; /* the latest that a session keeps */

/* The first byte of a command. */
enum link_command {
    LINK_SAY_OPEN,
    LINK_SAY_HELLO,
    LINK_SAY_OOB_MSG,
    LINK_SAY_GRANT,
    LINK_SAY_LEAVE,
    LINK_SAY_CLOSE,
    LINK_SAY_FENCED,
    LINK_SAY_HAVE,
    LINK_SAY_LOSS,
    LINK_SAY_OWNER, /* this and all above go to the session's owner */
};

struct link_events {
    /* The transport's fault says why. */
    void (*path_lost)(struct link_session *session, const struct link_path *path);
    void (*message)(struct link_session *session, uint8_t kind, struct reader *message);
};

enum { LINK_RECV_PAIRS_PER_PAGE = 64 };

/* The rings that slots may land in, by the index of their pair. Any thread may read it. */
struct link_recv_table {
    _Atomic(uint8_t *) rings[LINK_RECV_PAIRS_PER_PAGE][LINK_STREAMS];
};

struct link_session {
    const struct link_events *events;
    struct link_bus *buses; /* LINK_BUSES_MAX of them, which all the process's sessions share */
    int64_t now;            /* as of the latest turn */
    int64_t heard_at;       /* by any path */
    int64_t worked_at;      /* when it last did more than heartbeats, its own or relayed */
    bool ever_heard;
    struct link_path *paths;
    enum link_tier tier;
    uint32_t chosen;          /* paths */
    uint32_t nic_pairs;       /* those of them that are not further streams along another's */
    bool spares_management;   /* slots wait rather than take the management network */
    char lost[BASE_TEXT_MAX]; /* why the peer is out of reach for good; empty until then */

    struct link_pair **pairs; /* by index, with gaps */
    uint32_t pair_count, pair_capacity;
    uint32_t first_pair; /* to be served: the one after the last that sent */
    uint16_t generation;
    struct link_tombstone *tombstones; /* a ring, made for the first */
    uint64_t tombstone_count;
    _Atomic(struct link_recv_table *) recv_tables[LINK_PAIRS_MAX / LINK_RECV_PAIRS_PER_PAGE];

    struct queue commands_out, commands_in;
    uint64_t commands_acknowledged, commands_sent, commands_received; /* offsets in bytes */
    uint64_t fenced_up_to; /* the end of the latest FENCED, for a direct path that had worked */
    uint32_t command_path;
    uint32_t fenced_ids[32]; /* the peer's latest FENCED, each in the place that its id picks */
    uint64_t turns;
    /* Large slots are acknowledged one by one, and timed. It begins as soon as there is a second
     * NIC pair, chosen or not, and never ends, so no rate is taken from what only a heartbeat told.
     */
    bool compares_paths;
    bool credits_due, moved, backed_up;
    struct link_loss loss;

    uint64_t awake[LINK_PAIRS_MAX / 64]; /* a bit for each pair that a turn must look at */
};

void link_session_init(struct link_session *session, const struct link_events *events,
                       struct link_bus *buses, int64_t now);
/* Takes over `transport`. NULL, with the transport closed, if memory has run out or the session is
 * lost. */
struct link_path *link_session_add_path(struct link_session *session,
                                        struct transport_path *transport, uint32_t id,
                                        const struct link_traits *traits, bool made_here);
struct link_path *link_session_find_path(const struct link_session *session, uint32_t id);
/* Whether the peer has lately given that path up. A relayed path's first frame can come later. */
bool link_session_has_fenced(const struct link_session *session, uint32_t id);
/* A turn is these three in order. They set `moved` if any slot or command did. A `tick`,
 * due about once a millisecond, also serves standby paths and timers. A session outlives its
 * paths: only its owner knows when no other will come. */
void link_session_send(struct link_session *session, int64_t now, bool tick);
/* The three parts of a send. Each put queues at most one new slot of a stream, and returns whether
 * it queued any. */
void link_session_begin(struct link_session *session, int64_t now, bool tick);
bool link_session_put(struct link_session *session);
void link_session_flush(struct link_session *session, bool tick);
void link_session_receive(struct link_session *session, bool tick);
void link_session_settle(struct link_session *session, bool tick);
/* Whether a path that needs no other process, and no management network, is in good health. */
bool link_session_is_adjacent(const struct link_session *session);
/* Whether every path that slots take has shown life: lately, after `since`, and after the latest
 * loss of a direct path. */
bool link_session_is_heard(const struct link_session *session, int64_t since);
/* Whether the peer has spoken, lately and after `since`, by that half. Its cable is then sound. */
bool link_session_hears_by(const struct link_session *session, uint32_t half, int64_t since);
/* Whether some communicator still has both ends. */
bool link_session_is_in_use(const struct link_session *session);
/* This process did not run for `length`, which must not count as the peer's silence. */
void link_session_excuse(struct link_session *session, int64_t length);
/* The nominal speed of the chosen paths together, in Mbit/s. */
uint32_t link_session_speed(const struct link_session *session);
/* Tells the peer the keys of every ring again, after a device has been opened anew. Returns what
 * the `speaks_after` of a path that needs those keys must be. */
uint64_t link_session_grant_again(struct link_session *session);
/* Queues a command. It arrives once and in order, whatever paths fail. */
void link_session_say(struct link_session *session, const struct writer *message);
/* Gives the peer up: closes every path and tells every pair. */
void link_session_lose(struct link_session *session, const char *why);
void link_session_free(struct link_session *session);

static inline bool link_path_is_usable(const struct link_path *path) {
    return path->heard && path->spoken && !transport_is_broken(path->transport);
}

/* Finds or makes the pair, and claims it. NULL if there are too many, or too little memory. One
 * that the peer has given up may be closed already, at both ends. */
struct link_pair *link_pair_find(struct link_session *session, struct link_name name);
void link_pair_open(struct link_session *session, struct link_pair *pair,
                    const struct writer *hello);
void link_pair_add_hello(struct link_session *session, struct link_pair *pair,
                         const struct writer *hello);
/* For the other end's `on_oob_msg`. */
void link_pair_send_oob(struct link_session *session, struct link_pair *pair,
                        const struct writer *oob_msg);
/* The executor finds no free slot in `ring` until the peer has granted its copy. */
void link_pair_open_out(struct link_pair *pair, uint32_t channel, uint8_t *ring,
                        const struct transport_region *region, uint64_t bias);
/* `ring` has a zeroed head. Grants all of it to the peer. With no `region`, the peer knows where it
 * is. */
void link_pair_open_in(struct link_session *session, struct link_pair *pair, uint32_t channel,
                       uint8_t *ring, const struct transport_region *region);
/* Whether every slot that the executor has published is with a transport, or with the peer. */
bool link_pair_is_sent(const struct link_session *session, const struct link_pair *pair);
bool link_pair_is_delivered(const struct link_session *session, const struct link_pair *pair);
/* Whether it has nothing to send, no slot and no credit, as far as its rings show. */
bool link_pair_is_idle(const struct link_pair *pair);
/* Turns pass over an idle pair from now on, until it is woken: by its owner, before the executor's
 * next slot can move, or by anything that concerns it in the session. Waking calls `on_wake`. */
void link_pair_sleep(struct link_pair *pair, void (*on_wake)(void *sleeper), void *sleeper);
void link_pair_wake(struct link_pair *pair);
/* After this the session never touches the pair's rings or its `gone` word. */
void link_pair_leave(struct link_session *session, struct link_pair *pair, const char *reason);
void link_pair_close(struct link_session *session, struct link_pair *pair);
/* Whether nothing can write the pair's rings any more, so that they may serve another. */
bool link_pair_is_quiet(const struct link_session *session, const struct link_pair *pair);
void link_pair_free(struct link_session *session, struct link_pair *pair);
