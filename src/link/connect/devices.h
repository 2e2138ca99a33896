/* Keeps this process's list of devices up to date, and its peers' copies of it. For the control
 * thread, and without the lock unless it says so. */
#pragma once

#include "link/peer.h"

/* `changed` says that the kernel has reported a change. Returns when it is next due. */
int64_t link_devices_tend(bool changed, int64_t now);
/* Reads the devices again, unless that has just been done. */
void link_devices_rescan(void);

/* With the lock. Tells the peer of a change here, and takes in what it has told of its own. */
void link_devices_exchange(struct link_peer *peer);
/* With the lock. Takes in the devices of a later copy of the peer's info. False if they cannot have
 * come from the earlier ones. */
bool link_devices_take(struct link_peer *peer, const struct link_peer_info *info);
/* On any thread, with the lock: a LINK_SAY_DEVICES. */
void link_devices_receive(struct link_peer *peer, struct reader *message);
