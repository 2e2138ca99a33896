/* For a preloaded library that watches what a program asks of its RDMA devices. */
#pragma once

#include <infiniband/verbs.h>

/* The provider's fast calls, once a device is open. Every device must have the same provider. */
extern struct ibv_context_ops tap_real;

/* The library defines this, to put its own calls in a device's table. */
void tap_wrap(struct ibv_context_ops *ops);
