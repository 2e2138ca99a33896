/* Why a peer, its cable or half of that is out of use, where the two ends' devices show it. Each
 * returns false if they do not. */
#pragma once

#include "link/connect/conn.h"

/* Whether either end is in a container without its host's network. */
bool link_diagnose_container(const struct link_peer *peer, char text[BASE_TEXT_MAX]);
/* For a peer whose port refuses calls. */
void link_diagnose_refusal(const struct link_peer *peer, char text[BASE_TEXT_MAX]);

/* The rest need the lock. */

/* For a peer that has never called. There is always something to say. */
void link_diagnose_no_call(const struct link_peer *peer, char text[BASE_TEXT_MAX]);
/* For a peer to which no cable has ever carried a path. */
bool link_diagnose_no_cable(const struct link_peer *peer, char text[BASE_TEXT_MAX]);
/* For a peer whose only cables NCCL_SOCKET_IFNAME bans. */
bool link_diagnose_banned_cable(const struct link_peer *peer, char text[BASE_TEXT_MAX]);
/* For a peer that RDMA would reach, but for a ban or an untrusted LAN. */
bool link_diagnose_forbidden_rdma(const struct link_peer *peer, char text[BASE_TEXT_MAX]);
/* For a conn in use, whose twin at this end is not. */
bool link_diagnose_idle_half(const struct link_conn *conn, char *text, size_t size);
/* Whether the two ends of the NIC pair have the same address. */
bool link_diagnose_duplicate(const struct link_peer *peer, struct link_nic_pair nic_pair,
                             char text[BASE_TEXT_MAX]);
