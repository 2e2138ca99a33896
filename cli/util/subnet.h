/* Addresses as text, and IPv4 addresses with a prefix, in host order. */
#pragma once

#include "fabric/fabric.h"

struct subnet {
    uint32_t address;
    uint8_t prefix;
};

/* "10.0.0.1/24", or an address alone, which is a /32. Anything else gives all zeros. */
struct subnet subnet_parse(const char *text);
const char *subnet_text(struct subnet subnet);
const char *subnet_address_text(struct subnet subnet);
/* With the host's bits cleared. */
struct subnet subnet_network(struct subnet subnet);
bool subnet_overlaps(struct subnet a, struct subnet b);
/* Whether two different addresses are in one and the same subnet. */
bool subnet_joins(struct subnet a, struct subnet b);
/* A default route, or a piece of one as VPNs make them, claims no addresses. */
bool subnet_is_claim(struct subnet subnet);

/* Of either family, with no prefix. */
bool address_parse(const char *text, struct fabric_address *address);
const char *address_text(const struct fabric_address *address);
