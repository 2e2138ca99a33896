/* The kinds of path, from the best to the worst. Slots travel only on the best tier that has a
 * path, and the others stand by. */
#pragma once

enum link_tier {
    LINK_SHM,
    LINK_RDMA,
    LINK_TCP,
    LINK_RELAY,
    LINK_MANAGEMENT,   /* TCP, off the fabric */
    LINK_CONTROL_ONLY, /* TCP that never carries a slot */
    LINK_NO_TIER
};
