/* All of one process's sessions, and what they do for each other: they spread the map, and relay
 * for processes that share no cable. Like a session, it does no I/O and takes no locks.
 *
 * Of two processes, the one with the lower node number makes their paths. */
#pragma once

#include "link/pool.h"
#include "link/protocol/liveness.h"
#include "link/protocol/map.h"
#include "link/protocol/reliance.h"
#include "link/protocol/session.h"

/* Commands of the mesh. */
enum {
    LINK_SAY_ADVERT = LINK_SAY_OWNER,
    LINK_SAY_TRANSIT,
    LINK_SAY_PROBED,
    LINK_SAY_NOTHING,    /* only its acknowledgement matters */
    LINK_SAY_MESH_OWNER, /* this and all above go to the mesh's owner */
};

/* The two rings that carry frames of one level to and from a neighbour. */
struct link_transit {
    struct link_pair *pair;
    struct link_block *blocks[2]; /* in, out */
    uint64_t read, written;
    uint32_t served_bytes;      /* of the slot that is being read */
    uint64_t ticket;            /* of the frames that come in here and go on */
    uint64_t claim, claim_ends; /* the oldest ticket that waits to go out, until that turn */
};

/* Another process, or this one. */
struct link_contact {
    struct link_session session;
    struct link_contact *next;
    struct link_mesh *mesh;
    uint64_t node;
    uint32_t incarnation; /* tells this session from an earlier one with the same process; or 0 */
    uint32_t last_id;     /* of a path, at the end that makes them */
    bool probed;          /* every direct path that there will be for now is in use at both ends */

    struct link_liveness liveness;

    /* The rest is the mesh's own. */
    bool adjacent, was_adjacent;
    bool suspect;        /* as the map has it */
    int64_t queried_at;  /* when the dialling end was last asked whether the session stands */
    int64_t joined_at;   /* when the map last had it next to this process */
    int64_t carried_at;  /* when slots last had a better way than the management network, or none */
    uint64_t told_stamp; /* it has had the map's changes up to here */
    struct link_relay *relays[LINK_ROUTES_EACH];
    uint32_t last_relay_ids[LINK_ROUTES_EACH];
    uint32_t relay_stalls; /* relayed paths that have timed out lately */
    int64_t relay_stalled_at;
    struct link_transit transits[LINK_HOPS_MAX];
    uint32_t transits_wanted, transits_open; /* a bit for each level */
    bool transit_written;
};

struct link_mesh_owner {
    /* Zeroed memory for a contact, which may lie at the start of something larger; or NULL. */
    struct link_contact *(*make_contact)(struct link_mesh *mesh);
    /* Memory for a transit ring. NULL if there is none at hand: it will be asked for again. */
    struct link_block *(*take_ring)(struct link_contact *contact);
    void (*give_ring)(struct link_contact *contact, struct link_block *ring);
    /* For direct paths. The transport's fault says why. */
    void (*path_lost)(struct link_contact *contact, const struct link_path *path);
    /* The peer has fallen silent. The owner dials it for as long as `liveness.in_doubt` holds. */
    void (*doubts)(struct link_contact *contact);
    /* One of the owner's commands. May fail the reader. */
    void (*message)(struct link_contact *contact, uint8_t kind, struct reader *message);
};

/* Set the first six fields, with `map.own`, and zero the rest. */
struct link_mesh {
    const struct link_mesh_owner *owner;
    char host[LINK_HOST_MAX];
    int64_t timeout;         /* of a wait for a process that is silent on every path */
    bool waits_for_the_late; /* the timeout does not run while that process's host answers */
    int64_t now;
    struct link_map map;

    struct link_contact *contacts;
    struct link_bus buses[LINK_BUSES_MAX];
    uint32_t last_incarnation;
    /* The latest sessions to be forgotten, whose first frames may still be on their way. */
    struct {
        uint64_t node;
        uint32_t incarnation;
    } forgotten[32];
    uint32_t forgotten_count;
    uint64_t turns, last_ticket;
    int64_t advertised_at;
    int64_t slept, woke_at; /* the latest long time in which this process did not run */
    bool gained_neighbour, lost_neighbour;
    struct link_reliances reliances;
    int64_t relayed_slot_at; /* when it last passed one on */
    int64_t worked_at;       /* the latest of its sessions' */
};

/* A contact that is lost is not found: its process can be met again, as a new one. */
struct link_contact *link_mesh_find(const struct link_mesh *mesh, uint64_t node);
/* Finds or makes it. NULL if memory has run out. */
struct link_contact *link_mesh_meet(struct link_mesh *mesh, uint64_t node);
/* The contact that an offered path belongs to, or NULL if that session is over at this end.
 * `fresh` says that the other end has never heard from this one in it. */
struct link_contact *link_mesh_admit(struct link_mesh *mesh, uint64_t node, uint32_t incarnation,
                                     bool fresh);
/* Takes a contact out, and frees all but its own memory. */
void link_mesh_forget(struct link_contact *contact);

static inline bool link_contact_is_dialled_from_here(const struct link_contact *contact) {
    return contact->mesh->map.own <= contact->node;
}

/* At the dialling end. */
void link_contact_set_probed(struct link_contact *contact);
/* Whether this end has that session with that process. */
bool link_mesh_has_session(const struct link_mesh *mesh, uint64_t node, uint32_t incarnation);

/* Sends and receives what it can, and returns whether any slot or command moved. */
bool link_mesh_turn(struct link_mesh *mesh, int64_t now, bool tick);
/* Queues this process's view for every contact now, and acts on the map as it stands. */
void link_mesh_refresh(struct link_mesh *mesh);
