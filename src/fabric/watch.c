/* What changes while a job runs: carrier, devices and their addresses. */
#include "fabric/fabric.h"

#include <errno.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* Containers' devices come and go, and must leave room for those of a cable. */
enum { KEPT_FOR_DATA = 4 };

int fabric_watch_open(void) {
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
                                 .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR |
                                              RTMGRP_IPV6_IFADDR | RTMGRP_IPV4_ROUTE |
                                              RTMGRP_IPV4_RULE};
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

bool fabric_nic_has_address(const struct fabric_nic *nic, const struct fabric_address *address) {
    for (uint32_t a = 0; a < nic->address_count; a++)
        if (memcmp(nic->addresses[a].bytes, address->bytes, sizeof address->bytes) == 0)
            return true;
    return false;
}

bool fabric_has_address(const struct fabric *fabric, const struct fabric_address *address) {
    for (uint32_t i = 0; i < fabric->count; i++)
        if (fabric_nic_has_address(&fabric->nics[i], address))
            return true;
    return false;
}

static bool are_of_one_kind(const struct fabric_address *a, const struct fabric_address *b) {
    return fabric_address_is_v4(a) == fabric_address_is_v4(b) &&
           fabric_address_is_scoped(a) == fabric_address_is_scoped(b);
}

/* Its own place, or that of one which has gone, or the first that is free. */
static uint32_t place_for(const struct fabric_nic *nic, const struct fabric_nic *fresh,
                          const struct fabric_address *address) {
    bool is_new = !fabric_nic_has_address(nic, address);
    uint32_t a = 0;
    for (; a < nic->address_count; a++) {
        const struct fabric_address *old = &nic->addresses[a];
        if (is_new ? are_of_one_kind(old, address) && !fabric_nic_has_address(fresh, old)
                   : memcmp(old->bytes, address->bytes, sizeof address->bytes) == 0)
            break;
    }
    return a;
}

static void update_nic(struct fabric_nic *nic, const struct fabric_nic *fresh) {
    nic->index = fresh->index;
    nic->mtu = fresh->mtu;
    /* A port that is coming up or going down tells less than its speed, or nothing. */
    nic->speed = MAX(nic->speed, fresh->speed);
    /* A port that has RDMA keeps its name while its device is away. */
    if (fresh->rdma_name[0]) {
        memcpy(nic->rdma_name, fresh->rdma_name, sizeof nic->rdma_name);
        nic->rdma_port = fresh->rdma_port;
        nic->excluded_rdma = fresh->excluded_rdma;
        nic->has_roce_v1 = fresh->has_roce_v1;
        nic->roce_v1_index = fresh->roce_v1_index;
    }
    for (uint32_t a = 0; a < nic->address_count; a++) {
        nic->addresses[a].gid_index = FABRIC_NO_GID;
        nic->addresses[a].is_gone = true;
    }
    for (uint32_t b = 0; b < fresh->address_count; b++) {
        uint32_t a = place_for(nic, fresh, &fresh->addresses[b]);
        if (a == FABRIC_ADDRESSES_MAX)
            continue;
        nic->addresses[a] = fresh->addresses[b];
        nic->address_count = MAX(nic->address_count, a + 1);
    }
}

static bool is_same_device(const struct fabric_nic *a, const struct fabric_nic *b) {
    return strcmp(a->name, b->name) == 0 &&
           (!a->infiniband ||
            (strcmp(a->rdma_name, b->rdma_name) == 0 && a->rdma_port == b->rdma_port));
}

const struct fabric_nic *fabric_find_nic(const struct fabric *fabric,
                                         const struct fabric_nic *nic) {
    for (uint32_t i = 0; i < fabric->count; i++)
        if (is_same_device(&fabric->nics[i], nic))
            return &fabric->nics[i];
    return NULL;
}

void fabric_update(struct fabric *fabric, const struct fabric *fresh) {
    for (const struct fabric_nic *nic = fresh->nics; nic < fresh->nics + fresh->count; nic++) {
        const struct fabric_nic *known = fabric_find_nic(fabric, nic);
        uint32_t room = FABRIC_NICS_MAX - (nic->role == FABRIC_DATA ? 0 : KEPT_FOR_DATA);
        if (known)
            update_nic(&fabric->nics[known - fabric->nics], nic);
        else if (fabric->count < room)
            fabric->nics[fabric->count++] = *nic;
    }
}

bool fabric_extends(const struct fabric *later, const struct fabric *earlier) {
    for (uint32_t i = 0; i < earlier->count; i++)
        if (i >= later->count || later->nics[i].address_count < earlier->nics[i].address_count)
            return false;
    return true;
}
