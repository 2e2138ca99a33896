/* Path MTU discovery, by the offer and its answer. For the control thread, without the lock. */
#pragma once

#include "link/connect/conn.h"

/* The largest packet for the conn's handshake; 0 for no limit. */
uint32_t link_mtu_limit(const struct link_conn *conn);
/* Pads an offer or an answer to fill a packet. */
void link_mtu_pad(const struct link_conn *conn, struct writer *message);
/* True if the network drops the offer, which must then be made again. It may lower the MTU. */
bool link_mtu_check_offer(struct link_conn *conn, int64_t now);
/* Once the offer is answered. A router tells TCP that its packets are too large, and cannot tell a
 * queue pair. Returns whether one has, so that the conn must be offered again. */
bool link_mtu_check_route(struct link_conn *conn);
