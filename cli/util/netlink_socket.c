#include "util/netlink_socket.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

struct mnl_functions mnl;

struct netlink {
    struct mnl_socket *socket;
    uint32_t sequence;
    _Alignas(8) uint8_t buffer[NETLINK_BUFFER_SIZE]; /* a request, and then its answer */
};

const char *netlink_load(void) {
    void *library = dlopen("libmnl.so.0", RTLD_NOW | RTLD_LOCAL);
    bool bound = library;
#define MNL_BIND(name)                                                                             \
    bound = bound && (mnl.name = (__typeof__(mnl.name))dlsym(library, "mnl_" #name));
    MNL_FUNCTIONS(MNL_BIND)
    return bound ? NULL : cli_format("%s; install the package libmnl0", dlerror());
}

struct netlink *netlink_open(void) {
    struct mnl_socket *socket = mnl.socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC);
    struct netlink *netlink = socket ? cli_allocate(1, sizeof *netlink) : NULL;
    if (netlink)
        netlink->socket = socket;
    return netlink;
}

void netlink_close(struct netlink *netlink) {
    mnl.socket_close(netlink->socket);
    free(netlink);
}

int netlink_on_attribute(const struct nlattr *attribute, void *data) {
    struct netlink_attributes *found = data;
    if (mnl.attr_get_type(attribute) < COUNT_OF(found->at))
        found->at[mnl.attr_get_type(attribute)] = attribute;
    return MNL_CB_OK;
}

struct netlink_attributes netlink_parse(const struct nlmsghdr *message, unsigned header_size) {
    struct netlink_attributes found = {0};
    (void)mnl.attr_parse(message, header_size, netlink_on_attribute, &found);
    return found;
}

void netlink_read(const struct nlattr *attribute, void *value, size_t size) {
    if (attribute)
        memcpy(value, mnl.attr_get_payload(attribute),
               MIN(size, mnl.attr_get_payload_len(attribute)));
}

struct nlmsghdr *netlink_begin(struct netlink *netlink, uint16_t type, bool create,
                               const void *header, size_t size) {
    memset(netlink->buffer, 0, sizeof netlink->buffer);
    struct nlmsghdr *message = mnl.nlmsg_put_header(netlink->buffer);
    message->nlmsg_type = type;
    message->nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | (create ? NLM_F_CREATE | NLM_F_EXCL : 0);
    message->nlmsg_seq = ++netlink->sequence;
    memcpy(mnl.nlmsg_put_extra_header(message, size), header, size);
    return message;
}

bool netlink_exchange(struct netlink *netlink, const struct nlmsghdr *message, mnl_cb_t on_answer,
                      void *data) {
    if (mnl.socket_sendto(netlink->socket, message, message->nlmsg_len) < 0)
        return false;
    int outcome = MNL_CB_OK;
    while (outcome == MNL_CB_OK) {
        ssize_t size =
            mnl.socket_recvfrom(netlink->socket, netlink->buffer, sizeof netlink->buffer);
        if (size < 0)
            return false;
        outcome = mnl.cb_run(netlink->buffer, (size_t)size, netlink->sequence, 0, on_answer, data);
    }
    return outcome == MNL_CB_STOP;
}
