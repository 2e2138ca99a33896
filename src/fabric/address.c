#include "fabric/fabric.h"

#include <arpa/inet.h>

static const uint8_t v4_prefix[12] = {[10] = 0xff, [11] = 0xff};

const struct fabric_address fabric_loopback = {
    .bytes = {[10] = 0xff, 0xff, 127, 0, 0, 1}, .prefix = 104, .gid_index = FABRIC_NO_GID};

bool fabric_address_is_v4(const struct fabric_address *address) {
    return memcmp(address->bytes, v4_prefix, sizeof v4_prefix) == 0;
}

bool fabric_address_is_scoped(const struct fabric_address *address) {
    return address->bytes[0] == 0xfe && (address->bytes[1] & 0xc0) == 0x80;
}

bool fabric_address_on_link(const struct fabric_address *own, const struct fabric_address *other) {
    unsigned whole = own->prefix / 8;
    unsigned bits = own->prefix % 8;
    if (fabric_address_is_v4(own) != fabric_address_is_v4(other) ||
        memcmp(own->bytes, other->bytes, whole) != 0)
        return false;
    return !bits || (own->bytes[whole] ^ other->bytes[whole]) >> (8 - bits) == 0;
}

bool fabric_address_is_loopback(const struct fabric_address *address) {
    return fabric_address_on_link(&fabric_loopback, address) ||
           memcmp(address->bytes, (uint8_t[16]){[15] = 1}, sizeof address->bytes) == 0;
}

socklen_t fabric_address_to_socket(const struct fabric_address *address, uint16_t port,
                                   uint32_t scope, struct sockaddr_storage *socket) {
    if (fabric_address_is_v4(address)) {
        struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(port)};
        memcpy(&v4.sin_addr, address->bytes + sizeof v4_prefix, sizeof v4.sin_addr);
        memcpy(socket, &v4, sizeof v4);
        return sizeof v4;
    }
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6,
                              .sin6_port = htons(port),
                              .sin6_scope_id = fabric_address_is_scoped(address) ? scope : 0};
    memcpy(&v6.sin6_addr, address->bytes, sizeof address->bytes);
    memcpy(socket, &v6, sizeof v6);
    return sizeof v6;
}

bool fabric_address_from_socket(const struct sockaddr *socket, struct fabric_address *address) {
    *address = (struct fabric_address){.prefix = 128, .gid_index = FABRIC_NO_GID};
    const uint8_t *bytes = (const uint8_t *)socket;
    if (socket && socket->sa_family == AF_INET) {
        memcpy(address->bytes, v4_prefix, sizeof v4_prefix);
        memcpy(address->bytes + sizeof v4_prefix, bytes + offsetof(struct sockaddr_in, sin_addr),
               4);
        return true;
    }
    if (socket && socket->sa_family == AF_INET6) {
        memcpy(address->bytes, bytes + offsetof(struct sockaddr_in6, sin6_addr), 16);
        return true;
    }
    return false;
}

const char *fabric_address_text(const struct fabric_address *address,
                                char text[FABRIC_ADDRESS_TEXT_MAX]) {
    if (fabric_address_is_v4(address))
        inet_ntop(AF_INET, address->bytes + sizeof v4_prefix, text, FABRIC_ADDRESS_TEXT_MAX);
    else
        inet_ntop(AF_INET6, address->bytes, text, FABRIC_ADDRESS_TEXT_MAX);
    return text;
}

bool fabric_nic_has_on_link(const struct fabric_nic *nic, const struct fabric_address *address) {
    for (uint32_t a = 0; a < nic->address_count && !nic->infiniband; a++)
        if (fabric_address_on_link(&nic->addresses[a], address))
            return true;
    return false;
}

bool fabric_is_ambiguous(const struct fabric *fabric, const struct fabric_address *address) {
    uint32_t devices = 0;
    for (uint32_t i = 0; i < fabric->count; i++)
        devices += fabric_nic_has_on_link(&fabric->nics[i], address);
    return devices > 1;
}
