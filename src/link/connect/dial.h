/* For the control thread, without the lock. */
#pragma once

#include "link/connect/conn.h"

/* Starts an attempt to make the conn's path. The loop carries it on. */
void link_conn_dial(struct link_conn *conn, struct bootstrap_loop *loop, int64_t now);
