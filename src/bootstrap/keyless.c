/* Who may meet under NCCL_COMM_ID with no cluster key. The handshake then proves nothing, so each
 * end goes by where the other is: in this network it must be this user's, and elsewhere on the
 * fabric. Across a container's network, the handshake proves instead that both are on one host. */
#include "bootstrap/id.h"
#include "bootstrap/socket.h"

#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "fabric/device.h"

/* The kernel's table can pass over a socket while others come and go. */
enum { LOOKS_MAX = 3, PLACE_TEXT_MAX = 40 };

enum owner { NOT_HERE, ANOTHER, THIS_USER };

struct end {
    struct fabric_address address;
    struct sockaddr_in6 socket; /* the port lies at the same place in both families */
};

bool bootstrap_local_peer_is_own(int fd) {
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

/* As /proc/net/tcp spells it, or with `v6` as tcp6 does. */
static void spell(const struct end *end, bool v6, char text[PLACE_TEXT_MAX]) {
    uint32_t words[4];
    memcpy(words, end->address.bytes, sizeof words);
    text[0] = '\0';
    for (size_t i = v6 ? 0 : 3; i < COUNT_OF(words); i++)
        base_append(text, PLACE_TEXT_MAX, "%08X", words[i]);
    base_append(text, PLACE_TEXT_MAX, ":%04X", ntohs(end->socket.sin6_port));
}

/* Whose the socket at `far` is, by one of the kernel's two tables. */
static enum owner look_up(const struct end *near, const struct end *far, bool v6) {
    enum { LOCAL = 1, REMOTE, USER = 7, INODE = 9 };
    char places[2][PLACE_TEXT_MAX];
    char line[256];
    enum owner owner = NOT_HERE;
    spell(far, v6, places[0]);
    spell(near, v6, places[1]);
    FILE *table = fopen(v6 ? "/proc/thread-self/net/tcp6" : "/proc/thread-self/net/tcp", "re");
    if (!table)
        table = fopen(v6 ? "/proc/net/tcp6" : "/proc/net/tcp", "re");
    if (!table)
        return NOT_HERE;
    while (owner == NOT_HERE && fgets(line, sizeof line, table)) {
        const char *fields[INODE + 1];
        char *rest;
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            fields[i] = strtok_r(i ? NULL : line, " ", &rest);
        if (!fields[INODE] || strcmp(fields[LOCAL], places[0]) != 0 ||
            strcmp(fields[REMOTE], places[1]) != 0)
            continue;
        /* A socket that has been closed has no inode, and shows as root's. */
        bool is_open = strcmp(fields[INODE], "0") != 0;
        owner = is_open && strtoul(fields[USER], NULL, 10) == geteuid() ? THIS_USER : ANOTHER;
    }
    (void)fclose(table);
    return owner;
}

static enum owner find_owner(const struct end *near, const struct end *far) {
    enum owner owner = NOT_HERE;
    for (int look = 0; look < LOOKS_MAX && owner == NOT_HERE; look++) {
        owner = look_up(near, far, true);
        if (owner == NOT_HERE && fabric_address_is_v4(&far->address))
            owner = look_up(near, far, false);
    }
    return owner;
}

static bool is_on_link(const struct fabric_nic *nic, const struct end *far) {
    if (fabric_address_is_scoped(&far->address))
        return nic->index == far->socket.sin6_scope_id;
    return fabric_nic_has_on_link(nic, &far->address);
}

/* Linux lets the LAN call an address of the fabric, so the far end's address must be one too. A
 * caller that forges it never sees this end's hello, which goes to the fabric, and so has no proof.
 */
static bool is_across_the_fabric(const struct fabric_devices *devices, const struct end *near,
                                 const struct end *far) {
    bool on_fabric = false;
    for (uint32_t i = 0; i < devices->count; i++) {
        const struct fabric_nic *nic = &devices->items[i].nic;
        if (!devices->items[i].up || !is_on_link(nic, far))
            continue;
        if (!fabric_nic_is_on_fabric(nic))
            return false;
        on_fabric |= !nic->down && fabric_nic_has_address(nic, &near->address);
    }
    return on_fabric;
}

static bool is_near_enough(const struct end *near, const struct end *far, bool is_on_this_host) {
    struct fabric_devices devices;
    enum owner owner = find_owner(near, far);
    if (owner != NOT_HERE)
        return owner == THIS_USER;
    if (fabric_list_devices(&fabric_own_sysfs, &devices) != OK)
        return false;
    /* A socket of this network whose owner was not found is nobody's that can be trusted. */
    bool is_here = fabric_address_is_loopback(&far->address);
    for (uint32_t i = 0; i < devices.count; i++)
        is_here |= fabric_nic_has_address(&devices.items[i].nic, &far->address);
    bool is_near = !is_here && (is_on_this_host || is_across_the_fabric(&devices, near, far));
    free(devices.items);
    return is_near;
}

bool bootstrap_keyless_host_key(const struct bootstrap_id_fields *fields,
                                uint8_t key[BOOTSTRAP_KEY_BYTES]) {
    char boot[64];
    if (!fields->keyless || !fabric_read_boot_id(boot, sizeof boot) || !boot[0])
        return false;
    crypto_generichash(key, BOOTSTRAP_KEY_BYTES, (const uint8_t *)boot, strlen(boot),
                       fields->secret, sizeof fields->secret);
    return true;
}

bool bootstrap_keyless_admits(const struct bootstrap_id_fields *fields,
                              const struct bootstrap_conn *conn, char why[BASE_TEXT_MAX]) {
    uint8_t host_key[BOOTSTRAP_KEY_BYTES];
    char text[FABRIC_ADDRESS_TEXT_MAX];
    struct end near = {0};
    struct end far = {0};
    struct sockaddr *near_socket = (struct sockaddr *)&near.socket;
    struct sockaddr *far_socket = (struct sockaddr *)&far.socket;
    base_format(why, BASE_TEXT_MAX, "the process is another user's");
    (void)getsockname(conn->fd, near_socket, &(socklen_t){sizeof near.socket});
    if (near_socket->sa_family == AF_UNIX)
        return bootstrap_local_peer_is_own(conn->fd);
    if (getpeername(conn->fd, far_socket, &(socklen_t){sizeof far.socket}) != 0 ||
        !fabric_address_from_socket(near_socket, &near.address) ||
        !fabric_address_from_socket(far_socket, &far.address)) {
        base_format(why, BASE_TEXT_MAX, "its connection broke");
        return false;
    }
    base_format(why, BASE_TEXT_MAX,
                "the process at %s is neither this user's on this host, nor on its fabric",
                fabric_address_text(&far.address, text));
    bool is_on_this_host = bootstrap_keyless_host_key(fields, host_key) &&
                           sodium_memcmp(host_key, conn->cipher.key, sizeof host_key) == 0;
    return BASE_MAY_OPEN(is_near_enough(&near, &far, is_on_this_host));
}
