/* A cluster as it is: its nodes, their halves, and which halves share a cable or a switch. `map`
 * draws it, `up` plans from it, and `doctor` judges it. */
#pragma once

#include "cluster/health.h"
#include "cluster/inventory.h"
#include "cluster/probe.h"
#include "ssh/remote.h"
#include "util/subnet.h"

#define MAP_PATIENCE (90 * SECOND) /* for a node to answer */
enum { MAP_HALVES_MAX = 16, MAP_PLANES_MAX = 2 * MAP_HALVES_MAX };

/* Halves that hear one another. It has at least two nodes. */
struct map_segment {
    uint32_t index, node_count;
    enum { MAP_UNTOLD /* without root there is no LLDP */, MAP_CABLE, MAP_SWITCH } kind;
    const char *name; /* a switch's, by its own LLDP, or "" */
    bool kept;        /* `up` leaves its addresses as they are */
};

struct map_half {
    struct map_node *node;
    const struct inventory_device *device;
    const char *name, *quoted;             /* the second for a shell */
    const char *switch_name, *switch_port; /* as its own LLDP has told this half; or "" */
    int64_t port, half, mtu, speed;
    bool was_up, carrier;
    struct subnet address;       /* the first that is no /32; all zeros if there is none */
    struct map_segment *segment; /* NULL if it hears no other node */
    uint32_t plane;              /* halves of one plane of a segment share a subnet */
    struct map_half *group;      /* while the segments are found */
    bool faulted;                /* the doctor has named a cause that explains what follows */
    struct probe *probe;         /* the doctor's latest to its next partner, or NULL */
    struct subnet target;        /* the address that `up` plans for it */
};

struct map_node {
    struct remote_node *remote;
    const char *name;
    uint32_t index;
    bool known; /* it has given the next two */
    struct inventory inventory;
    struct setup setup;
    struct probe_ports ports;               /* after map_serve */
    struct ARRAY_OF(struct probe *) probes; /* for map_run_probes */
    uint32_t half_count;
    struct map_half halves[MAP_HALVES_MAX]; /* by port, then half */
};

struct map {
    struct remote remote;
    const char *token; /* of this run's packets */
    bool probed;       /* by every node with root, so that no firewall can have hidden a cable */
    struct map_node nodes[REMOTE_NODES_MAX];
    const struct firewall *firewalls; /* of each node, once map_firewall_of has asked */
    uint32_t segment_count;
    struct map_segment segments[REMOTE_NODES_MAX * MAP_HALVES_MAX / 2];
};

/* These leave out unreachable nodes. */
#define EACH_NODE(node, map)                                                                       \
    for (struct map_node *node = map_next_node(map, NULL); node; node = map_next_node(map, node))
#define EACH_HALF(half, map)                                                                       \
    for (struct map_half *half = map_next_half(map, NULL); half; half = map_next_half(map, half))
#define HALVES_OF(half, node)                                                                      \
    for (struct map_half *half = (node)->halves; half < (node)->halves + (node)->half_count; half++)

/* nodes.c */

struct map_node *map_next_node(struct map *map, struct map_node *node);
struct map_half *map_next_half(struct map *map, struct map_half *half);
/* Asks the connected nodes for their devices and set-up. */
void map_read_nodes(struct map *map);
/* Reads the devices again, and keeps the segments. */
void map_refresh(struct map *map);
/* As remote_call. A node that cannot answer gets a fault. */
void *map_ask(struct map *map, const char *doing, bool as_root, json_t *request,
              const struct schema *schema);
/* Such as "python (pid 7) on spark1", or NULL. */
const char *map_find_job(struct map *map);
/* The node that is listed earlier and is the same machine, or NULL. */
const struct map_node *map_find_double(struct map *map, const struct map_node *node);

/* cables.c */

/* Finds the segments. With `raise`, ports that are down are up until this command ends. */
void map_find_cables(struct map *map, bool raise, uint32_t seconds);
/* The same with no packet sent, on the word of the addresses. */
void map_infer(struct map *map);

/* query.c */

/* NULL if it has none of that name. */
struct map_half *map_find_half(const struct map_node *node, const char *name);
/* The half of another node that this one should talk to, or NULL. */
struct map_half *map_partner(const struct map_half *half, struct map_node *other);
/* The partner on the next node of its segment, going round. */
struct map_half *map_next_partner(struct map *map, const struct map_half *half);
/* The other half of its port, or NULL. */
struct map_half *map_twin(const struct map_half *half);
/* A route by another device that overlaps the half's subnet, and a default route by the half. */
const struct netlink_route *map_rival_route(const struct map_half *half);
const struct netlink_route *map_default_route(const struct map_half *half);
/* The state in which `braid up` left it, or NULL. */
const struct device_state *map_planned(const struct map_half *half);
/* The last profile for a device, or NULL. */
const struct net_profile *map_profile(const struct map_node *node, const char *device);
/* Why the half will not be as it is after a reboot, or NULL if it will. */
const char *map_boot_trouble(const struct map_half *half);
/* Its IPv4 address, else its IPv6 link-local one, else NULL. */
const char *map_address_text(const struct map_half *half);
/* Its IPv6 link-local address, or NULL. */
const char *map_link_local_text(const struct map_half *half);
/* "spark1 port 0". */
const char *map_port_text(const struct map_half *half);
/* Whether it is a PCI device, which is slow to come up and has a speed to live up to. */
bool map_is_hardware(const struct map_half *half);
/* Gives each node's distance from `from` in cables, -1 if none lead there, and in `first` the half
 * of `from` by which the way leaves, and in `next` the half at which that arrives. */
struct map_way {
    int distance;
    struct map_half *first, *next;
};
void map_find_ways(struct map *map, struct map_node *from, struct map_way *ways);
/* "a ring of 4", "3 nodes on a switch". */
const char *map_shape(struct map *map);

/* hints.c */

/* After map_find_cables, on nodes that the user has not named: says what was heard at the ports
 * that lead to none of them, and how to add a node. */
void map_give_hints(struct map *map);

/* remember.c */

/* A node as the cluster file should have it, but for `address` and `leaf`. Its segments are
 * numbered by this map, so they cannot be compared with those of a file from another. */
struct cluster_node map_remember(const struct map_node *node);

/* probes.c: the probes of many nodes, sent all at once */

/* Has every node answer probes. Returns whether all do. */
bool map_serve(struct map *map);
/* A probe for `from`, aimed at the service of `to` at an address, and by a device unless NULL. */
struct probe *map_aim(struct map_node *from, const char *device, const struct map_node *to,
                      const char *address);
/* A probe with an empty target. It lives until the command ends. */
struct probe *map_add_probe(struct map_node *node);
/* Each probe gets its result, and the nodes have none again. */
void map_run_probes(struct map *map, enum probe_kind kind, const char *doing, int64_t milliseconds);

/* firewall.c */

/* The first call asks every node. */
const struct firewall *map_firewall_of(struct map *map, const struct map_node *node);
/* What was seen, such as "spark1 has a firewall (ufw)", or that none was. */
const char *map_firewall_text(struct map *map, const struct map_node *node);
/* TCP by its halves, from the management network, and from itself; and ping and RoCE. */
enum {
    MAP_BLOCKED_FABRIC = 1,
    MAP_BLOCKED_MANAGEMENT = 2,
    MAP_BLOCKED_ITSELF = 4,
    MAP_BLOCKED_PING = 8,
    MAP_BLOCKED_ROCE = 16,
    MAP_BLOCKED_TCP = MAP_BLOCKED_FABRIC | MAP_BLOCKED_MANAGEMENT | MAP_BLOCKED_ITSELF
};
/* "on spark1: sudo ufw ...", which lets in what is `blocked` and no more. NULL if no firewall was
 * seen that could have blocked it. */
const char *map_firewall_opening(struct map *map, struct map_node *node, unsigned blocked);
/* The same for what it forwards from and to `subnets`, which have commas between. */
const char *map_firewall_passage(struct map *map, const struct map_node *node, const char *subnets);

/* draw.c, picture.c */

void map_draw(struct map *map, FILE *file);
json_t *map_describe(struct map *map);
void map_paint(struct map *map, FILE *file);
/* The nodes, neighbours next to each other. Returns how many. */
uint32_t map_order(struct map *map, struct map_node **order);
