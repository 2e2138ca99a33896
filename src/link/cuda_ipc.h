/* Ring sets in GPU memory. Private to this layer. These call the executor's driver, so they run on
 * application threads, without the lock. */
#pragma once

#include "link/group.h"

/* Makes the set that this rank receives in, and writes its handle. */
void link_cuda_ipc_offer(struct link_group *group, struct link_member *member,
                         struct writer *hello);
/* Opens the set that the peer has offered. */
void link_cuda_ipc_take(struct link_group *group, struct link_member *member, struct reader *hello);
/* Uses this rank's set if the peer has opened it, and otherwise frees it. */
void link_cuda_ipc_settle(struct link_member *member, bool accepted);
/* For a peer that has been taken out of the mesh. */
void link_cuda_ipc_forget(struct link_peer *peer);
