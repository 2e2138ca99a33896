/* For the files that speak netlink: libmnl, and one request with its answer. */
#pragma once

#include <libmnl/libmnl.h>

#include "util/netlink.h"

/* Distributions ship libmnl only as a shared library, and a container may lack it. */
#define MNL_FUNCTIONS(X)                                                                           \
    X(socket_open2)                                                                                \
    X(socket_close)                                                                                \
    X(socket_sendto)                                                                               \
    X(socket_recvfrom)                                                                             \
    X(cb_run)                                                                                      \
    X(nlmsg_put_header)                                                                            \
    X(nlmsg_put_extra_header)                                                                      \
    X(nlmsg_get_payload)                                                                           \
    X(attr_put)                                                                                    \
    X(attr_put_u32)                                                                                \
    X(attr_put_strz)                                                                               \
    X(attr_nest_start)                                                                             \
    X(attr_nest_end)                                                                               \
    X(attr_parse)                                                                                  \
    X(attr_parse_nested)                                                                           \
    X(attr_get_type)                                                                               \
    X(attr_get_payload)                                                                            \
    X(attr_get_payload_len)

extern struct mnl_functions {
#define MNL_FIELD(name) __typeof__(mnl_##name) *(name);
    MNL_FUNCTIONS(MNL_FIELD)
} mnl;

enum { NETLINK_BUFFER_SIZE = 32768 }; /* the most that the kernel puts in one part of a dump */

/* A message's attributes by type; NULL for those that it lacks. */
struct netlink_attributes {
    const struct nlattr *at[64];
};
struct netlink_attributes netlink_parse(const struct nlmsghdr *message, unsigned header_size);
/* libmnl's callback, which fills in a struct netlink_attributes. */
int netlink_on_attribute(const struct nlattr *attribute, void *data);
/* Copies as much as fits of an attribute, which may be NULL. */
void netlink_read(const struct nlattr *attribute, void *value, size_t size);

/* Starts a request in the socket's buffer, which its answer overwrites. */
struct nlmsghdr *netlink_begin(struct netlink *netlink, uint16_t type, bool create,
                               const void *header, size_t size);
bool netlink_exchange(struct netlink *netlink, const struct nlmsghdr *message, mnl_cb_t on_answer,
                      void *data);
