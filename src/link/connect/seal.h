/* The keys of a path that leaves the fabric. The offer and its answer each carry an X25519 key that
 * was made for this attempt, and the handshake's key vouches for them. So one who has only listened
 * cannot open the path, even with the unique id, which frameworks pass over the LAN in the clear.
 * Only the control thread calls what is here. */
#pragma once

#include "link/connect/conn.h"

bool link_conn_is_sealed(const struct link_conn *conn);
/* Makes this end's key for an attempt, and describes it. */
void link_seal_begin(struct link_conn *conn, struct writer *endpoint);
/* Fills in conn->keys. False, with the cause, if the other end's key is missing or unsound. */
bool link_seal_agree(struct link_conn *conn, const struct bootstrap_conn *handshake,
                     struct reader endpoint, char why[BASE_TEXT_MAX]);
/* Keeps a socket that is not sealed on its device, whatever the routes come to say. Where ARP may
 * lead its packets to a twin it stays loose and shuns routers, until the second finds a route that
 * would take it away. Both need the lock. */
void link_seal_keep_to_fabric(struct link_conn *conn, int socket);
void link_seal_check_routes(struct link_peer *peer);
