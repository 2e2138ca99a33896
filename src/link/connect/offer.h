/* What the two ends of a handshake say.
 *
 * A request begins with its kind. An offer is the dialling end's peer info, the session's
 * incarnation, whether that is fresh, the conn's number, the path's id and probation, the conn's
 * spec, and an endpoint: a queue pair's, a sealed path's public key, or an empty blob. The answer
 * is a verdict, and an endpoint or the cause. After its endpoint, each end says whether ARP
 * misdirects what it sends. Both end in padding.
 *
 * A query, from either end, is its peer info and the incarnation. The answer is a verdict alone. */
#pragma once

#include "link/connect/conn_spec.h"

enum link_handshake_kind { LINK_OFFER, LINK_QUERY };
enum link_verdict { LINK_ACCEPTED, LINK_FAILED, LINK_MISDIRECTED, LINK_SESSION_OVER };
enum { LINK_OFFER_MAX = LINK_PACKET_MAX, LINK_ENDPOINT_MAX = 64, LINK_PROBATION_MAX_MS = 10000 };

_Static_assert(BOOTSTRAP_PEER_INFO_MAX + 512 <= LINK_OFFER_MAX, "an offer has room for peer info");
