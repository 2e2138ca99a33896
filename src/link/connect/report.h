/* Warnings about a peer's conns. */
#pragma once

#include "link/connect/conn.h"

/* On the control thread, with the lock. */
void link_report_missing_half(const struct link_peer *peer, struct link_nic_pair nic_pair);
/* On the control thread, with the lock: conns that are lost, or back. */
void link_report_health(struct link_peer *peer, int64_t now);
/* At each tick, with the lock: data that takes a slow path. */
void link_report_traffic(void);
/* With the lock. A conn works that did not, so the warnings of such faults may come again. */
void link_report_recovery(void);
/* Why RDMA does not reach the peer. False if that is not worth a warning from this end, as where
 * neither has RDMA hardware. */
bool link_report_explain_tcp(const struct link_peer *peer, char *cause, size_t size);
