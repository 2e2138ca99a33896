#include "link/connect/seal.h"

#include <sodium.h>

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

void link_seal_keep_to_fabric(const struct link_conn *conn, int socket) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    struct link_nic_pair nic_pair = conn->spec.nic_pair;
    if (!link_nic_pair_is_direct(nic_pair) || link_nic_pair_is_routed(infos, nic_pair) ||
        link_conn_spec_leaves_fabric(infos, &conn->spec))
        return;
    const struct fabric_address *far = link_nic_pair_address(infos, nic_pair, !own);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, own);
    bool v4 = fabric_address_is_v4(far);
    /* A tied socket would miss what ARP leads to its twin. But SO_DONTROUTE shuns only routers, and
     * IPv6 lacks it. */
    if (v4)
        (void)setsockopt(socket, SOL_SOCKET, SO_DONTROUTE, &(int){1}, sizeof(int));
    if (v4 ? !is_tied(socket) && fabric_is_on_link_elsewhere(nic, far)
           : !fabric_address_is_scoped(far))
        (void)setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, nic->name,
                         (socklen_t)strlen(nic->name));
}
