#include "util/subnet.h"

#include <arpa/inet.h>
#include <string.h>

#include "util/text.h"

static uint32_t mask_of(uint8_t prefix) {
    return prefix ? UINT32_MAX << (32 - prefix) : 0;
}

struct subnet subnet_parse(const char *text) {
    char plain[INET_ADDRSTRLEN + 1];
    struct in_addr address;
    uint64_t prefix = 32;
    size_t length = strcspn(text, "/");
    base_format(plain, sizeof plain, "%.*s", (int)length, text);
    if (inet_pton(AF_INET, plain, &address) != 1 ||
        (text[length] && (!cli_parse_number(text + length + 1, &prefix) || prefix > 32)))
        return (struct subnet){0};
    return (struct subnet){ntohl(address.s_addr), (uint8_t)prefix};
}

const char *subnet_address_text(struct subnet subnet) {
    uint32_t a = subnet.address;
    return cli_format("%u.%u.%u.%u", a >> 24, a >> 16 & 255, a >> 8 & 255, a & 255);
}

const char *subnet_text(struct subnet subnet) {
    return cli_format("%s/%u", subnet_address_text(subnet), subnet.prefix);
}

struct subnet subnet_network(struct subnet subnet) {
    return (struct subnet){subnet.address & mask_of(subnet.prefix), subnet.prefix};
}

bool subnet_overlaps(struct subnet a, struct subnet b) {
    return subnet_is_claim(a) && subnet_is_claim(b) &&
           !((a.address ^ b.address) & mask_of(MIN(a.prefix, b.prefix)));
}

bool subnet_joins(struct subnet a, struct subnet b) {
    return a.prefix == b.prefix && a.address != b.address && subnet_overlaps(a, b);
}

bool subnet_is_claim(struct subnet subnet) {
    return subnet.prefix >= 8;
}

bool address_parse(const char *text, struct fabric_address *address) {
    *address = fabric_loopback;
    return inet_pton(AF_INET, text, address->bytes + 12) == 1 ||
           inet_pton(AF_INET6, text, address->bytes) == 1;
}

const char *address_text(const struct fabric_address *address) {
    return fabric_address_text(address, cli_new(FABRIC_ADDRESS_TEXT_MAX, 1));
}
