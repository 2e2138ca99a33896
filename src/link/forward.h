#pragma once

#include "link/protocol/session.h"

/* A pair's `forward`. With the lock. */
bool link_forward(void *group, const struct link_out *out, uint32_t channel);
