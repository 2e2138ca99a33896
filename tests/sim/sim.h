/* A cluster in one thread: the product's mesh on every node, and models of all that surrounds it.
 * Everything that happens follows from the seed. docs/development.md says what is checked. */
#pragma once

#include "link/protocol/mesh.h"

enum {
    SIM_NODES_MAX = 8,
    SIM_CABLES_MAX = 12,
    SIM_HALVES = 2,
    SIM_WAYS_MAX = 2 * SIM_HALVES + 1, /* RDMA and a socket on each, and the management network */
};

/* One physical connection between two nodes. What is sent while it is cut waits, as it would in a
 * reliable transport, and so arrives late. */
struct sim_line {
    int64_t cut_until[2]; /* by the sending side */
    int64_t latency;
    bool shows_cut;            /* by loss of carrier */
    uint32_t loss_percents[2]; /* by the sending side */
    bool has_lost;
};

struct sim_cable {
    uint32_t nodes[2];
    struct sim_line halves[SIM_HALVES];
};

struct sim_way {
    uint32_t half; /* counted from 1; or 0 */
    struct sim_line *line;
    enum link_tier tier;
    bool rdma;
    /* The rest is by side: 0 dials and 1 answers. */
    uint32_t path_ids[2];
    bool worked[2], fell_silent[2];
    int64_t retry_at[2];
    uint64_t refusal_marks[2];
    struct sim_end *accepted; /* the dialling end, while the answer is on its way */
    uint32_t offered_id, offered_incarnation, failures;
};

/* Two nodes that know of each other. The first has the lower number. */
struct sim_tie {
    uint32_t nodes[2];
    bool cabled, settled;
    struct sim_line management;
    bool is_usurped;       /* another machine has that address, and refuses */
    int64_t checked_at[2]; /* when each side's round of calls began; or 0 */
    uint32_t way_count;
    struct sim_way ways[SIM_WAYS_MAX];
};

struct sim_node {
    struct link_mesh mesh;
    uint32_t index;
    bool dead, busy;
    int64_t frozen_until, ringless_until, ticked_at;
    int64_t roused_at; /* when it was last sent a message that is not hushed */
};

struct sim_contact {
    struct link_contact contact;
    uint32_t users;
    uint64_t mark; /* trial.c's */
};

/* What a run has been through, to show that the checks had something to check. */
#define SIM_TALLIES(X)                                                                             \
    X(slots, "slots checked")                                                                      \
    X(oob_msgs, "out-of-band messages checked")                                                    \
    X(fences, "paths fenced")                                                                      \
    X(relay_fences, "relayed paths fenced")                                                        \
    X(lost_puts, "puts lost with a path")                                                          \
    X(late_writes, "writes that landed after their sender had closed")                             \
    X(relayed_seeds, "seeds that relayed slots")                                                   \
    X(management_puts, "puts on the management network")                                           \
    X(reused_rings, "rings reused")                                                                \
    X(refused_rings, "transit rings refused")                                                      \
    X(demotions, "samples of a demoted half")                                                      \
    X(freezes, "nodes frozen")                                                                     \
    X(deaths, "nodes killed")                                                                      \
    X(lasting_cuts, "cables left cut")                                                             \
    X(trials, "trials of who is dead")                                                             \
    X(lost_sessions, "sessions lost")

struct sim_tallies {
#define SIM_FIELD(name, text) uint64_t name;
    SIM_TALLIES(SIM_FIELD)
};

struct sim {
    uint64_t seed, random;
    int64_t now;
    int64_t calm_at; /* no fault begins after this */
    bool rdma, has_management;
    bool standbys;  /* RDMA has sockets beside it, as in the product; without them seeds are cheaper
                     */
    bool impatient; /* the timeout is short enough to lose living peers */
    bool large;     /* some slots are full */
    uint32_t depth; /* of a transport's queue */
    uint32_t node_count, cable_count, tie_count;
    struct sim_node nodes[SIM_NODES_MAX];
    struct sim_cable cables[SIM_CABLES_MAX];
    struct sim_tie ties[SIM_NODES_MAX * SIM_NODES_MAX / 2];
    const struct sim_node *may_be_lost; /* although it lives; or NULL */
    bool recovering;                    /* a path was fenced in this step */
};

extern struct sim sim;
extern struct sim_tallies sim_tallies;
extern bool sim_tracing;

#define SIM_NEVER (INT64_MAX / 2)

/* SplitMix64's finaliser. */
static inline uint64_t sim_mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* No expression may draw twice, since compilers differ in the order of evaluation. */
static inline uint32_t sim_below(uint32_t bound) {
    return (uint32_t)((sim_mix(sim.random += 0x9e3779b97f4a7c15) >> 32) * bound >> 32);
}

static inline bool sim_one_in(uint32_t odds) {
    return sim_below(odds) == 0;
}

static inline int64_t sim_up_to(int64_t time) {
    return sim_below((uint32_t)(time / MICROSECOND)) * MICROSECOND;
}

static inline bool sim_runs(const struct sim_node *node) {
    return !node->dead && sim.now >= node->frozen_until;
}

static inline bool sim_line_is_whole(const struct sim_line *line) {
    return sim.now >= MAX(line->cut_until[0], line->cut_until[1]);
}

/* The mesh's number for a node is its index and one. */
static inline struct link_contact *sim_contact_of(uint32_t own, uint32_t peer) {
    return link_mesh_find(&sim.nodes[own].mesh, peer + 1);
}

/* main.c */
_Noreturn void sim_fail(const char *format, ...) PRINTF_LIKE(1, 2);
void sim_print(const char *format, ...) PRINTF_LIKE(1, 2);
#define SIM_TRACE(...) (sim_tracing ? sim_print(__VA_ARGS__) : (void)0)

/* world.c */
void sim_run(uint64_t seed);
/* Gives every node a turn, and lets some time pass. */
void sim_step(void);

/* trial.c */
void sim_trial(void);

/* check.c */
void sim_check_doubts(struct link_contact *contact);
/* Returns whether there is more to do. */
bool sim_check_step(struct sim_tie *tie, uint32_t side, struct link_contact *contact);
bool sim_way_refuses(const struct sim_tie *tie, const struct sim_way *way, uint32_t side);
void sim_check_note_refusal(struct sim_way *way, uint32_t side, struct link_contact *contact);

/* fault.c */
void sim_fault_strike(void);
/* `ways` has a bit for each direction. */
void sim_fault_cut(struct sim_line *line, uint32_t ways, bool shows, int64_t until);
/* Unless one has died already, or the others need it to reach each other. */
void sim_fault_kill(struct sim_node *node);
/* Ends the faults, and leaves the living nodes some way to each other. */
void sim_fault_calm(void);
void sim_fault_mend_all(void);

/* ring.c. A tenant is a communicator's number, or LINK_TRANSIT_GROUP. */
struct link_block *sim_ring_take(uint32_t channel, uint64_t tenant);
void sim_ring_give(struct link_block *block);
uint64_t sim_ring_tenant(const uint8_t *inside);
/* Fails unless a slot of that tenant's may be written there now. */
void sim_ring_check_write(const uint8_t *start, uint64_t tenant);
void sim_rings_end(void);

/* transport.c */
void sim_transport_connect(const struct sim_tie *tie, const struct sim_way *way,
                           struct sim_end *ends[2]);
struct transport_path *sim_transport_of(struct sim_end *end);
/* Does what NICs do by themselves. Returns when something next arrives, heartbeats included. */
int64_t sim_transports_step(void);
/* Breaks some end of some transport, whatever it has delivered. */
void sim_transports_glitch(void);
void sim_transports_end(void);

/* dial.c */
void sim_tie_make(uint32_t a, uint32_t b, struct sim_cable *cable);
struct sim_tie *sim_tie_find(uint32_t a, uint32_t b);
void sim_ties_step(void);
/* Whether slots between living neighbours take both halves of their cable, and nothing else. */
bool sim_ties_are_direct(void);
void sim_tie_lose_path(struct link_contact *contact, const struct link_path *path);

/* loss.c */
void sim_loss_begin(void);
bool sim_loss_is_on(void);
struct transport_packets *sim_loss_device(uint32_t node, const struct sim_way *way);
/* Counts a message's packets, and returns how long their losses delay it. */
int64_t sim_loss_send(const struct sim_way *way, uint32_t side, struct transport_packets *packets);
void sim_loss_step(const struct sim_node *node);
/* Whether both ends of every cable demote the same halves. */
bool sim_loss_is_agreed(void);
void sim_loss_end(void);
bool sim_loss_is_forgotten(void);

/* job.c */
void sim_jobs_make(void);
/* Gives a node's executors a turn, and returns whether they did anything. */
bool sim_jobs_step(const struct sim_node *node);
void sim_jobs_kill(const struct sim_node *node);
/* Also ends the endless stream, once it is all that is left. */
bool sim_jobs_are_done(void);
void sim_jobs_describe(void);
