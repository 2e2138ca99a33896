/* ARP flux: one device of a host answers for another's address. */
#pragma once

#include "link/connect/conn.h"

/* Whether ARP has named another of the peer's devices than the conn's. */
bool link_conn_is_misdirected(const struct link_conn *conn);
/* On an IPv4 subnet that devices share, a socket is tied to its device. It breaks at any moment if
 * ARP then sends its packets to the twin. */
bool link_nic_pair_has_arp_flux(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair);
/* At the dialling end, after its probe: the pairs whose two devices a cable or a switch joins. */
void link_nic_pairs_cabled(const struct link_peer_info *const infos[2],
                           const struct link_nic_pairs *answered, struct link_nic_pairs *cabled);
