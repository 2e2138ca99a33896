#include "link/connect/seal.h"

#include <sodium.h>

#include "link/state.h"

_Static_assert(sizeof((struct link_conn *)0)->secret == crypto_kx_SECRETKEYBYTES, "a secret");
_Static_assert(TRANSPORT_KEY_BYTES == crypto_kx_SESSIONKEYBYTES, "a path's key");
_Static_assert((int)TRANSPORT_KEY_BYTES == BOOTSTRAP_KEY_BYTES, "a derived key");

bool link_conn_is_sealed(const struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    link_peer_infos(conn->peer, infos);
    return link_conn_spec_is_sealed(infos, &conn->spec);
}

void link_seal_begin(struct link_conn *conn, struct writer *endpoint) {
    crypto_kx_keypair(conn->public_key, conn->secret);
    put_bytes(endpoint, conn->public_key, sizeof conn->public_key);
}

bool link_seal_agree(struct link_conn *conn, const struct bootstrap_conn *handshake,
                     struct reader endpoint, char why[BASE_TEXT_MAX]) {
    struct transport_tcp_keys *keys = &conn->keys;
    enum bootstrap_role role = handshake->cipher.role;
    bool agreed =
        endpoint.left == crypto_kx_PUBLICKEYBYTES &&
        (role == BOOTSTRAP_CALLER ? crypto_kx_client_session_keys : crypto_kx_server_session_keys)(
            keys->in, keys->out, conn->public_key, conn->secret, endpoint.bytes) == 0;
    if (!agreed) {
        base_format(why, BASE_TEXT_MAX, "the other end gave no key with which to seal the path");
        return false;
    }
    bootstrap_cipher_bind(&handshake->cipher, role, keys->out);
    bootstrap_cipher_bind(&handshake->cipher, !role, keys->in);
    return true;
}

/* It may be to a twin, whose listener has accepted it. */
static bool is_tied(int socket) {
    char name[FABRIC_NAME_MAX] = "";
    (void)getsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, name, &(socklen_t){sizeof name});
    return name[0];
}

/* A tied socket misses what ARP has led to another device. The peer's entry for this address may
 * be older than arp_ignore. */
static bool may_arrive_elsewhere(const struct link_conn *conn) {
    const struct fabric *fabric = &link_self()->fabric;
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
        if (nic->role == FABRIC_DATA && !nic->infiniband && fabric_nic_answers_for_others(nic))
            return true;
    return conn->is_peer_misdirected;
}

static bool tie(int socket, const struct fabric_nic *nic) {
    return setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, nic->name,
                      (socklen_t)strlen(nic->name)) == 0;
}

/* False if a route leads it elsewhere and it cannot be tied, as before Linux 5.7. */
static bool tie_if_led_astray(struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    struct link_nic_pair nic_pair = conn->spec.nic_pair;
    const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, own);
    if (!fabric_may_route_elsewhere(nic, link_nic_pair_address(infos, nic_pair, own),
                                    link_nic_pair_address(infos, nic_pair, !own)))
        return true;
    conn->is_loose = false;
    return tie(conn->socket, nic);
}

void link_seal_keep_to_fabric(struct link_conn *conn, int socket) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    struct link_nic_pair nic_pair = conn->spec.nic_pair;
    if (!link_nic_pair_is_direct(nic_pair) || link_nic_pair_is_routed(infos, nic_pair) ||
        link_conn_spec_leaves_fabric(infos, &conn->spec) || is_tied(socket))
        return;
    bool v4 = fabric_address_is_v4(link_nic_pair_address(infos, nic_pair, own));
    if (v4)
        (void)setsockopt(socket, SOL_SOCKET, SO_DONTROUTE, &(int){1}, sizeof(int));
    bool may_tie = !v4 || !may_arrive_elsewhere(conn);
    if ((may_tie && tie(socket, link_nic_pair_nic(infos, nic_pair, own))) || !v4)
        return;
    conn->is_loose = true;
    conn->socket = socket;
    if (!tie_if_led_astray(conn))
        (void)shutdown(socket, SHUT_RDWR);
}

void link_seal_check_routes(struct link_peer *peer) {
    BASE_ASSERT(link_lock_is_held());
    LIST_EACH (conn, peer->conns) {
        struct link_path *path = link_session_find_path(&peer->contact.session, conn->path_id);
        if (path && conn->is_loose && !tie_if_led_astray(conn))
            transport_break(path->transport, "a route leads it off the fabric");
    }
}
