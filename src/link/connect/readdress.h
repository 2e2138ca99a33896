/* Which addresses a conn is dialled at, when those of its devices change. Pure. */
#pragma once

#include "link/connect/conn_spec.h"

struct link_addressing {
    struct fabric_address dialled[2], proven[2]; /* at each end */
    bool has_worked;                             /* by the proven ones */
    int64_t gone_at;                             /* when one of those was first missed; or 0 */
    uint32_t stand_ins;                          /* that have been tried since */
};

/* Before each dial. */
struct link_nic_pair link_addressing_choose(struct link_addressing *addressing,
                                            const struct link_peer_info *const infos[2],
                                            const struct link_conn_spec *spec, int64_t now);

/* Whether the proven addresses have gone. A firewall may then be all that answers at the spec's. */
static inline bool link_addressing_is_guessing(const struct link_addressing *addressing) {
    return addressing->gone_at;
}

/* The latest dial has made a path that works. */
void link_addressing_prove(struct link_addressing *addressing);
