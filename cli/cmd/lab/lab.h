/* `braid lab`. The command forks a supervisor, which is process 1 of new PID, mount and network
 * namespaces. Its network is the hub: it holds the bridges that stand for cables, and the far end
 * of each node's veths. Nothing of the lab has a name outside those namespaces, so the kernel
 * removes all of it when the supervisor ends, however that happens. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <stdlib.h>

#include "util/netlink.h"
#include "util/subnet.h"

#define LAB_FOLDER "/run/braid-lab"
#define LAB_SCRATCH LAB_FOLDER "/scratch"
#define LAB_NODES LAB_FOLDER "/nodes" /* the supervisor's array of them, for `braid lab exec` */

enum {
    LAB_NODES_MAX = 64,
    LAB_DRAWN_NODES_MAX = 1024, /* of a cabling that is only planned for */
    LAB_SWITCHES_MAX = 8,
    LAB_RANKS_MAX = 256,
    LAB_PORTS = 2,
    LAB_HALVES = 2, /* of a port; also a node's PCIe links */
    LAB_MTU_MAX = 9216,
    LAB_ANY = -1,
};

/* A node's devices. The halves come first, at port * LAB_HALVES + half. */
enum lab_slot {
    LAB_MANAGEMENT = LAB_PORTS * LAB_HALVES,
    LAB_WIFI,
    LAB_DOCKER,
    LAB_VPN,
    LAB_SLOTS,
};
extern const char *const lab_kinds[LAB_SLOTS];

enum lab_addressing { LAB_SUBNET_30, LAB_SUBNET_24, LAB_PLANES, LAB_LINK_LOCAL, LAB_NO_ADDRESS };

struct lab_device {
    char name[IF_NAMESIZE]; /* empty if the node has no such device */
    uint32_t mtu;
    uint64_t rate;      /* bits a second, or 0 */
    struct subnet ipv4; /* all zeros if it has no address */

    /* Of a half, with --rdma. */
    double loss, stale;
    uint32_t failed_connects;
    char pci[64]; /* its folder under /sys */

    int index;             /* in its node */
    int far_index, bridge; /* in the hub, or 0 */
    bool cut;
    bool gains_carrier; /* and so a link-local address, which has not been awaited yet */
};

struct lab_port {
    enum { LAB_UNCABLED, LAB_TO_NODE, LAB_TO_SWITCH } leads;
    uint32_t far, far_port; /* a node and its port, or a switch */
    uint32_t segment, seat; /* which bridge, and which of the ports on it */
};

/* With leaves, a port's switch is its leaf, and the spine joins them all into one segment. */
struct lab_cabling {
    uint32_t node_count, segment_count, leaf_count;
    struct lab_port ports[LAB_DRAWN_NODES_MAX][LAB_PORTS];
};

struct lab_leaf {
    int bridge, uplink; /* in the hub */
};

struct lab_node {
    struct lab_port ports[LAB_PORTS];
    struct lab_device devices[LAB_SLOTS];
    uint64_t pcie_rates[LAB_HALVES];
    uint64_t memlock; /* bytes, or 0 */
    int namespace;
    struct netlink *netlink;
};

struct lab_rank {
    uint32_t node;
    pid_t pid; /* 0 once it has ended */
    int status;
};

struct lab {
    uint32_t node_count, segment_count, leaf_count, rank_count;
    struct lab_leaf leaves[LAB_NODES_MAX];
    struct lab_node nodes[LAB_NODES_MAX];
    struct lab_rank ranks[LAB_RANKS_MAX];
    enum lab_addressing addressing;
    bool has[LAB_SLOTS], is_switch[LAB_NODES_MAX + LAB_SWITCHES_MAX]; /* by slot, and by segment */
    bool no_ipv6, twin_arp, mixed_names, rdma, keep_going, json;
    uint64_t management_rate;
    uint32_t timeout;
    FILE *report;
    char **command;

    int namespace; /* the hub's */
    struct netlink *hub;
    struct cx_lab *connectx; /* with --rdma */
};

/* NODE, NODE.PORT, NODE.PORT.HALF or NODE.management. */
struct lab_place {
    int node, port, half; /* or LAB_ANY */
    bool management;
};

/* topology.c */

/* These two fill in zeroed memory. A text that is wrong ends the command as wrong usage. */
void lab_cabling_parse(const char *text, uint32_t nodes_max, struct lab_cabling *made);
void lab_topology_parse(const char *text, struct lab *lab);
/* "s0" or "1.0"; NULL if the port has no cable. */
const char *lab_far_end(const struct lab_port *port);
bool lab_place_parse(const char *text, size_t length, struct lab_place *place);
bool lab_place_covers(struct lab_place place, uint32_t node, uint32_t slot);
/* Gives a node's devices their names and addresses. */
void lab_topology_settle(struct lab *lab, uint32_t node);
static inline bool lab_has_rdma(const struct lab_node *node) {
    return node->devices[0].pci[0];
}

/* supervisor.c */

_Noreturn void lab_run(struct lab *lab);
/* Ends the calling process. For the supervisor, that is the end of the lab. */
#define LAB_MUST(succeeded, ...) ((succeeded) ? (void)0 : _Exit(CLI_FAIL(CLI_FAULT, __VA_ARGS__)))

/* enter.c */

/* `namespace` is the node's network, open in this process. */
void lab_enter(const struct lab_node *node, uint32_t number, int namespace);
void lab_set_variable(const char *name, const char *value);
int lab_exec(int argc, char **argv);

/* network.c, in the supervisor */

void lab_network_build(struct lab *lab);
/* Waits until every device shows the carrier that it should, and its addresses can be used. */
void lab_network_await(struct lab *lab);
void lab_network_enter(int namespace);

/* files.c */

/* These make the folders above too. The first returns `path`. */
const char *lab_files_make_folder(const char *path);
void lab_files_make_link(const char *folder, const char *name, const char *target);
/* In the supervisor: its own /proc, and LAB_FOLDER. */
void lab_files_share(const struct lab *lab);
/* In the supervisor: a /dev that also has /dev/infiniband. */
void lab_files_add_verbs_devices(void);
/* In a rank that has entered its node: the node's view of /sys. */
void lab_files_show_node(const struct lab_node *node, uint32_t number);

/* control.c: requests from inside the lab */

enum lab_verb { LAB_CUT, LAB_CUT_SILENTLY, LAB_MEND, LAB_LOSE, LAB_REPORT };
struct lab_request {
    enum lab_verb verb;
    struct lab_place place;
    double share; /* for LAB_LOSE */
};
int lab_control_listen(void);
void lab_control_serve(struct lab *lab, int listener);
/* Returns the exit status. */
int lab_control_ask(struct lab_request request);

/* report.c, in the supervisor */

json_t *lab_report(const struct lab *lab);
