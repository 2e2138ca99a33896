/* Who is dead. Silence alone ends no session, since the peer may be stopped or a switch rebooting.
 * A session ends when the peer's port shows that its process has ended, or when somebody here has
 * waited too long for a host that does not answer. Like the rest of the protocol, it does no I/O:
 * the mesh's owner dials the peer, and reports what that has shown. */
#pragma once

#include "base/base.h"

struct link_contact;

struct link_liveness {
    bool in_doubt;                    /* the peer is silent on every path, or has none */
    bool is_late;                     /* and its host answers, or that of a relay on the way */
    int64_t answered_at;              /* when its host last held a call that it did not take */
    int64_t refused_at;               /* since when a port has refused, and none accepted; or 0 */
    int64_t vouched_at;               /* when the map last spoke against such a refusal */
    int64_t awaited_from, awaited_at; /* somebody has waited between these, with no excuse */
};

/* What one round of calls to all of a silent peer's addresses has shown so far. */
struct link_round {
    bool accepted; /* at some address */
    bool held;     /* and its host keeps that connection for the process, which does not answer */
    bool refused;  /* at an address that link_liveness_believes */
    bool refused_at_cable; /* or on this host: no other machine can have that address */
    bool hung_up; /* a refusing address had ended its connection, which had not fallen silent */
    bool pending; /* some address has said nothing yet */
    bool over;    /* those have had LINK_ROUND_TIME */
};

/* It covers one lost SYN. */
#define LINK_ROUND_TIME (1200 * MILLISECOND)

void link_liveness_take_round(struct link_contact *contact, struct link_round round);

/* An address can pass to another machine, which then refuses. So the first refusal there is marked,
 * and no refusal there counts once the peer has answered anything that was said after the mark. */
uint64_t link_liveness_mark_refusal(struct link_contact *contact);
bool link_liveness_believes(const struct link_contact *contact, uint64_t mark);

/* Call this at least once a second while something cannot go on without the peer. It returns how
 * long that wait has counted against the timeout, and ends a session that has had its time. A peer
 * that has never been heard is left to the caller. */
int64_t link_liveness_await(struct link_contact *contact);
/* The peer has said that the session is over at its end. */
void link_liveness_take_rejection(struct link_contact *contact);

/* For the mesh. */
void link_liveness_judge(struct link_contact *contact);
void link_liveness_excuse(struct link_contact *contact, int64_t absence);
