/* Lets any process of a job relay. Processes know only those with which they have shared a
 * communicator. So once one of them needs a peer that no known cable leads to, all tell each other
 * whom they know, and every two then look for cables between them. All of these need the lock. */
#pragma once

#include "link/peer.h"

/* On the control thread. */
void link_introductions_tend(int64_t now);
/* After a process that never answered is given up. Others may still hear it, as when it was only
 * stopped or its cable was out. */
void link_introductions_ask_again(void);
/* On any thread: a LINK_SAY_INTRODUCTION. */
void link_introduction_receive(struct link_peer *from, struct reader *message);
/* Whether no known cable leads to the peer, and introductions may yet find one in a moment.
 * `is_member` says whether a process is among those that already know each other. */
bool link_introductions_may_help(struct link_peer *peer,
                                 bool (*is_member)(const struct link_peer *, const void *context),
                                 const void *context);
