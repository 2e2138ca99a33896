/* How one rank reaches the others of its group. Private to this layer. */
#pragma once

#include "link/link.h"

/* A rank's hello opens with a byte that says whether the paths are untried, and its offer of a ring
 * set. Later come a byte that says whether it has opened the other's, and its view of the group. */
enum { LINK_OPENING_BYTES = 2 + LINK_IPC_HANDLE_BYTES, LINK_VIEW_AT = LINK_OPENING_BYTES + 1 };

size_t link_view_bytes(uint32_t size);
/* With the lock. False if memory has run out. */
bool link_view_make(struct link_group *group);
