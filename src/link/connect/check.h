/* While a peer is silent, rounds of calls to its addresses find out whether its process has ended,
 * is only stopped, or is cut off. link/protocol/liveness.h draws the conclusions. For the control
 * thread, and without the lock unless it says so. */
#pragma once

#include "link/connect/conn.h"

void link_check_step(struct link_peer *peer, struct bootstrap_loop *loop, int64_t now);
/* With the lock. How soon the peer needs another step; 0 for not until something happens. */
int64_t link_check_next_step(const struct link_peer *peer);
void link_check_end(struct link_peer *peer);
/* This thread did not run for that long. */
void link_check_excuse(struct link_peer *peer, int64_t absence);
/* With the lock. The conn has no path, and its address has refused a call. */
void link_check_note_refusal(struct link_conn *conn);
