/* The two kinds of TCP path that are not sealed. Private to this folder. Both take over a connected
 * socket, and give NULL if memory has run out. */
#pragma once

#include "transport/transport.h"

/* Nearly a jumbo frame, since a bad cable spoils long packets sooner than short ones. More than a
 * few at a time would only delay the heartbeats behind them. */
enum { TCP_PAD_BYTES = 8 << 10, TCP_PADS_QUEUED_MAX = 2 };

/* What the kernel may hold that it has not begun to send. More would only delay the control
 * messages behind it, and tie slots to this path before it is known which is free first. */
enum { TCP_UNSENT_BYTES = 64 << 10 };

void tcp_socket_tune(int fd);
void tcp_socket_close(int fd);
bool tcp_count(const struct transport_path *path, struct transport_packets *packets);
/* Its system calls are made in its `ops`. */
struct transport_path *tcp_plain_open(int fd);
/* Most of its system calls are made apart from its `ops`, usually by thread `worker` of the pool,
 * or for 0 by the owner. A path is `urgent` if it carries small messages. */
struct transport_path *tcp_pooled_open(int fd, uint32_t worker, bool urgent);
