/* What the kernel and the firmware do for a ConnectX: its ports and GID tables follow the network
 * devices, and what a dead process leaves behind is destroyed. */
#include "cmd/lab/rdma.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <linux/rtnetlink.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define HALF_RATE ((uint64_t)200 * 1000 * 1000 * 1000)
#define PCIE_RATE ((uint64_t)111 * 1000 * 1000 * 1000)
#define TICK (20 * MILLISECOND)

enum { TICKS_A_CENSUS = 10, CORES_TO_SPIN_MIN = 4 };

static struct {
    int state_file;
    int64_t tick_at;
    uint32_t ticks;
} supervisor;

static void tell_everyone(struct cx_lab *shared) {
    for (uint32_t process = 0; process < CX_PROCESSES; process++)
        for (uint32_t link = 0; link < CX_LINKS && shared->processes[process].pid; link++)
            cx_notify(&shared->processes[process].wakeups[link]);
}

/* Ports and GIDs */

struct netdev {
    char name[IF_NAMESIZE];
    uint32_t flags, gid_count;
    union ibv_gid gids[CX_GIDS / 2];
};

static void add_address(struct netdev *netdev, const struct sockaddr *socket) {
    struct fabric_address address;
    if (fabric_address_from_socket(socket, &address) && netdev->gid_count < COUNT_OF(netdev->gids))
        memcpy(&netdev->gids[netdev->gid_count++], address.bytes, sizeof address.bytes);
}

/* The first GID is made from the MAC, whether or not the device has that address. */
static void read_netdev(const struct ifaddrs *entries, struct cx_half *half,
                        struct netdev *netdev) {
    *netdev = (struct netdev){0};
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        const struct sockaddr_ll *link = (const struct sockaddr_ll *)entry->ifa_addr;
        if (link && link->sll_family == AF_PACKET && link->sll_ifindex == half->netdev) {
            const uint8_t *mac = memcpy(half->mac, link->sll_addr, ETH_ALEN);
            base_format(netdev->name, sizeof netdev->name, "%s", entry->ifa_name);
            netdev->flags = entry->ifa_flags;
            netdev->gids[0] = (union ibv_gid){
                {0xfe, 0x80, [8] = mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}};
            netdev->gid_count = 1;
        }
    }
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        size_t length = strcspn(entry->ifa_name, ":");
        if (entry->ifa_addr && netdev->flags & IFF_UP && length == strlen(netdev->name) &&
            strncmp(entry->ifa_name, netdev->name, length) == 0)
            add_address(netdev, entry->ifa_addr);
    }
}

static bool lists(const struct netdev *netdev, const union ibv_gid *gid) {
    for (uint32_t i = 0; i < netdev->gid_count; i++)
        if (memcmp(&netdev->gids[i], gid, sizeof *gid) == 0)
            return true;
    return false;
}

/* An entry keeps its index while it lasts, and a new one takes the lowest that is free. */
static void follow_gids(struct lab *lab, uint32_t node, uint32_t slot,
                        const struct netdev *netdev) {
    struct cx_half *half = &lab->connectx->nodes[node].halves[slot];
    for (uint32_t index = 0; index < half->gids_used; index++) {
        if (half->gids[index].version && !lists(netdev, &half->gids[index].value)) {
            half->gids[index].version = 0;
            lab_rdma_sysfs_show_gid(lab, node, slot, index, netdev->name);
            half->gid_changes++;
        }
    }
    for (uint32_t i = 0, index = 0; i < 2 * netdev->gid_count; i++) {
        uint32_t version = 1 + i % 2;
        if (cx_has_gid(half, &netdev->gids[i / 2], version))
            continue;
        while (half->gids[index].version)
            index++;
        half->gids[index].value = netdev->gids[i / 2];
        half->gids[index].version = version;
        half->gids_used = MAX(half->gids_used, index + 1);
        lab_rdma_sysfs_show_gid(lab, node, slot, index, netdev->name);
        half->gid_changes++;
    }
}

static void follow_port(struct lab *lab, uint32_t number, uint32_t slot, bool active) {
    const struct lab_node *node = &lab->nodes[number];
    const struct lab_device *device = &node->devices[slot];
    struct cx_half *half = &lab->connectx->nodes[number].halves[slot];
    struct netlink_state state;
    if (netlink_query(node->netlink, device->index, &state))
        half->mtu = state.mtu;
    bool is_joined = active && device->bridge && !device->cut;
    half->segment = is_joined ? 1 + node->ports[slot / LAB_HALVES].segment : 0;
    if (active != half->port_changes % 2) {
        half->port_changes++;
        lab_rdma_sysfs_show_port(lab, number, slot);
    }
}

static void follow_node(struct lab *lab, uint32_t node) {
    struct ifaddrs *entries;
    struct netdev netdev;
    lab_network_enter(lab->nodes[node].namespace);
    LAB_MUST(getifaddrs(&entries) == 0, "cannot list the addresses of node %u: %m", node);
    lab_network_enter(lab->namespace);
    for (uint32_t slot = 0; slot < CX_HALVES; slot++) {
        read_netdev(entries, &lab->connectx->nodes[node].halves[slot], &netdev);
        follow_gids(lab, node, slot, &netdev);
        follow_port(lab, node, slot, netdev.flags & IFF_RUNNING);
    }
    freeifaddrs(entries);
}

void lab_rdma_follow(struct lab *lab) {
    for (uint32_t node = 0; node < lab->node_count; node++)
        follow_node(lab, node);
    tell_everyone(lab->connectx);
}

/* Processes */

static void clear_up_after(struct cx_lab *shared, uint32_t process) {
    for (uint32_t i = 0; i < CX_QUEUE_PAIRS; i++) {
        struct cx_queue_pair *queue_pair = &shared->queue_pairs[i];
        /* The rest of the table has never been touched, and takes no memory. */
        if (i >= (uint64_t)CX_FIRST_NUMBER + shared->queue_pairs_made)
            break;
        if (queue_pair->owner != process + 1)
            continue;
        unlink(cli_format(CX_QUEUE_FILE, atomic_exchange(&queue_pair->number, 0)));
        cx_write_off(shared, queue_pair);
        queue_pair->owner = 0;
    }
    for (uint32_t i = 0; i < MIN(shared->keys_made, CX_KEYS); i++) {
        if (shared->keys[i].owner == process + 1) {
            shared->keys[i].value = 0;
            shared->keys[i].owner = 0;
        }
    }
    shared->processes[process].pid = 0;
    tell_everyone(shared);
}

static bool has_died(const struct cx_lab *shared, uint32_t process) {
    struct flock byte = {.l_type = F_WRLCK, .l_start = process, .l_len = 1};
    return shared->processes[process].pid && fcntl(supervisor.state_file, F_GETLK, &byte) == 0 &&
           byte.l_type == F_UNLCK;
}

/* NIC threads may spin if that leaves a third of the cores to the applications. */
static void take_census(struct cx_lab *shared) {
    uint32_t cores = base_core_count();
    uint32_t working = 0;
    for (uint32_t process = 0; process < CX_PROCESSES; process++)
        for (uint32_t link = 0; link < CX_LINKS && shared->processes[process].pid; link++)
            working += atomic_exchange(&shared->processes[process].wakeups[link].worked, false);
    shared->cores_to_spare = cores >= CORES_TO_SPIN_MIN && 3 * working <= 2 * cores;
}

static void tick(struct lab *lab) {
    supervisor.tick_at = base_now() + TICK;
    for (uint32_t process = 0; process < CX_PROCESSES; process++)
        if (has_died(lab->connectx, process))
            clear_up_after(lab->connectx, process);
    if (supervisor.ticks++ % TICKS_A_CENSUS == 0)
        take_census(lab->connectx);
    for (uint32_t node = 0; node < lab->node_count; node++)
        for (uint32_t slot = 0; slot < CX_HALVES; slot++)
            lab_rdma_sysfs_show_counters(lab, node, slot);
}

int lab_rdma_serve(struct lab *lab, const struct pollfd *watches) {
    for (uint32_t node = 0; node < lab->node_count; node++) {
        if (watches[node].revents && fabric_watch_drain(watches[node].fd)) {
            follow_node(lab, node);
            tell_everyone(lab->connectx);
        }
    }
    if (base_now() >= supervisor.tick_at)
        tick(lab);
    return (int)DIVIDE_UP(MAX(supervisor.tick_at - base_now(), 0), MILLISECOND);
}

/* Starting */

static int watch_node(const struct lab *lab, uint32_t node) {
    struct sockaddr_nl groups = {AF_NETLINK, .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR |
                                                          RTMGRP_IPV6_IFADDR};
    lab_network_enter(lab->nodes[node].namespace);
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE);
    LAB_MUST(fd >= 0 && bind(fd, (struct sockaddr *)&groups, sizeof groups) == 0,
             "cannot watch the devices of node %u: %m", node);
    lab_network_enter(lab->namespace);
    return fd;
}

static void set_up_half(const struct lab *lab, uint32_t node, uint32_t slot) {
    const struct lab_device *device = &lab->nodes[node].devices[slot];
    struct cx_half *half = &lab->connectx->nodes[node].halves[slot];
    uint32_t port = slot / LAB_HALVES;
    uint32_t link = slot % LAB_HALVES;
    if (lab->mixed_names && node % 2)
        base_format(half->name, sizeof half->name, "mlx5_%u", link * LAB_PORTS + port);
    else
        base_format(half->name, sizeof half->name, "roce%sp1s0f%u", link ? "P2" : "", port);
    half->netdev = device->index;
    half->guid = htobe64((uint64_t)0x02c90300 << 32 | (node + 1) << 8 | slot);
    half->loss = (uint64_t)(device->loss * (double)CX_CERTAIN);
    half->stale = (uint64_t)(device->stale * (double)CX_CERTAIN);
    half->connects_to_fail = device->failed_connects;
    half->out.rate = half->in.rate = device->rate ? device->rate : HALF_RATE;
}

static void set_up_node(struct lab *lab, uint32_t number) {
    const struct lab_node *node = &lab->nodes[number];
    struct cx_node *shared = &lab->connectx->nodes[number];
    struct stat network;
    LAB_MUST(fstat(node->namespace, &network) == 0, "cannot identify node %u: %m", number);
    shared->network = network.st_ino;
    shared->memlock = node->memlock;
    for (uint32_t link = 0; link < CX_LINKS; link++)
        shared->out[link].rate = shared->in[link].rate =
            node->pcie_rates[link] ? node->pcie_rates[link] : PCIE_RATE;
    for (uint32_t slot = 0; slot < CX_HALVES; slot++)
        set_up_half(lab, number, slot);
    lab_rdma_sysfs_make(lab, number);
}

static struct cx_lab *make_state(void) {
    lab_files_make_folder(CX_QUEUES);
    supervisor.state_file = open(CX_STATE_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    LAB_MUST(supervisor.state_file >= 0 &&
                 ftruncate(supervisor.state_file, sizeof(struct cx_lab)) == 0,
             "cannot make " CX_STATE_FILE ": %m");
    struct cx_lab *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, supervisor.state_file, 0);
    LAB_MUST(shared != MAP_FAILED, "cannot map " CX_STATE_FILE ": %m");
    return shared;
}

/* A Spark has no limit. Where this machine's cannot be lifted, it stands for none. */
static uint64_t lift_memlock(void) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        (void)getrlimit(RLIMIT_MEMLOCK, &limit);
    return limit.rlim_cur;
}

void lab_rdma_start(struct lab *lab, struct pollfd *watches) {
    lab->connectx = make_state();
    lab->connectx->node_count = lab->node_count;
    lab->connectx->started_at = base_now();
    lab->connectx->boundless_memlock = lift_memlock();
    lab_rdma_library_install();
    lab_files_add_verbs_devices();

    for (uint32_t node = 0; node < lab->node_count; node++) {
        set_up_node(lab, node);
        watches[node] = (struct pollfd){watch_node(lab, node), POLLIN, 0};
    }
    lab_rdma_follow(lab);
    tick(lab);
}
