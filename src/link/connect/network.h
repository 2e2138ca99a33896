/* A peer's RDMA conns follow what the living communicators of the two processes ask for. They rest
 * while all of those ask for sockets, and are made again when the traffic class changes. The
 * dialling end decides, and tells the other. */
#pragma once

#include "link/connect/conn.h"
#include "link/group.h"

void link_network_encode(struct link_network network, struct writer *writer);
/* What this rank asks, together with what the other has encoded. */
struct link_network link_network_merge(struct link_network own, struct reader *other);
/* Those of the settings, with the conn's traffic class where they give none. */
struct transport_verbs_options link_network_verbs_options(const struct link_conn *conn);
/* On the control thread. Carries out what has been decided. */
void link_network_apply(struct link_peer *peer);

/* The rest need the lock. */

/* For a member of a new group. */
void link_network_decide(const struct link_member *member);
/* For a conn that has just been chosen. */
void link_network_prepare(struct link_conn *conn);
void link_network_receive(struct link_peer *peer, struct reader *message);
/* Whether the peer's paths are as was decided, or have been given up. */
bool link_network_is_settled(const struct link_peer *peer);
