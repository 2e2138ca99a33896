/* Reads the counters from which the protocol judges loss, and warns of the halves that it finds. */
#pragma once

#include "link/protocol/loss.h"

/* What users have been told of one half to one peer. Both are 0 while it is not lossy. */
struct link_loss_report {
    int64_t since, warned_at;
};

/* On the control thread, without the lock. Returns when it is next due. */
int64_t link_loss_tend(int64_t now);
