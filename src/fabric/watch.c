/* What changes while a job runs: carrier, and what lies behind a device's name. */
#include "fabric/fabric.h"

#include <errno.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

int fabric_watch_open(void) {
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK, .nl_groups = RTMGRP_LINK};
    int fd = BASE_OWN(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE));
    if (fd < 0 || bind(fd, (struct sockaddr *)&groups, sizeof groups) == 0)
        return fd;
    close(fd);
    return -1;
}

/* The messages are not parsed. The caller asks each device, which also covers an overflow. */
bool fabric_watch_drain(int watch) {
    uint8_t byte;
    bool any = false;
    while (watch >= 0 && (recv(watch, &byte, 1, 0) >= 0 || errno == ENOBUFS))
        any = true;
    return any;
}

int fabric_ioctl(unsigned long request, void *argument) {
    int fd = BASE_OPEN(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    int error = fd < 0 || ioctl(fd, request, argument) != 0 ? errno : 0;
    if (fd >= 0)
        close(fd);
    return error;
}

bool fabric_nic_has_carrier(const struct fabric_nic *nic) {
    struct ifreq argument = {0};
    if (nic->infiniband)
        return true;
    memcpy(argument.ifr_name, nic->name, sizeof argument.ifr_name);
    int error = fabric_ioctl(SIOCGIFFLAGS, &argument);
    return error ? error != ENODEV : (argument.ifr_flags & IFF_RUNNING) != 0;
}

static void update_nic(struct fabric_nic *nic, const struct fabric_nic *fresh) {
    nic->index = fresh->index;
    nic->mtu = fresh->mtu;
    /* A port that has RDMA keeps its name while its device is away. */
    if (nic->rdma_name[0] && fresh->rdma_name[0]) {
        memcpy(nic->rdma_name, fresh->rdma_name, sizeof nic->rdma_name);
        nic->rdma_port = fresh->rdma_port;
        nic->roce_v1_index = fresh->roce_v1_index;
    }
    for (uint32_t a = 0; a < nic->address_count; a++) {
        struct fabric_address *address = &nic->addresses[a];
        address->gid_index = FABRIC_NO_GID;
        for (uint32_t b = 0; b < fresh->address_count; b++)
            if (memcmp(address->bytes, fresh->addresses[b].bytes, sizeof address->bytes) == 0)
                address->gid_index = fresh->addresses[b].gid_index;
    }
}

static bool is_same_device(const struct fabric_nic *a, const struct fabric_nic *b) {
    return strcmp(a->name, b->name) == 0 &&
           (!a->infiniband ||
            (strcmp(a->rdma_name, b->rdma_name) == 0 && a->rdma_port == b->rdma_port));
}

void fabric_update(struct fabric *fabric, const struct fabric *fresh) {
    for (uint32_t i = 0; i < fabric->count; i++)
        for (uint32_t j = 0; j < fresh->count; j++)
            if (is_same_device(&fabric->nics[i], &fresh->nics[j]))
                update_nic(&fabric->nics[i], &fresh->nics[j]);
}
