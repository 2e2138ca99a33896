/* What `braid up` and `braid down` exchange with a node's agent. The journal stores plans and
 * device states in the same form, so their schemas are part of its format. */
#pragma once

#include "util/netlink.h"

/* A device's addresses and routes with all their attributes, as they were at `time`. */
SCHEMA(saved_entries,
    NUMBER(index), NUMBER(time), STRUCT(netlink_addresses, addresses),
    STRUCT(netlink_routes, routes));

/* What a plan wants a device to be, or what the device was before a change. */
struct device_state {
    const char *name;
    bool up;
    int64_t mtu;
    struct texts addresses;
    struct netlink_routes routes;
    struct pairs settings; /* its files in /proc/sys/net/ipv4/conf */

    /* These are NULL or empty in a plan. */
    const char *master;
    struct texts leased;
    struct saved_entries *entries;
};
struct device_states ARRAY_OF(struct device_state);

#define ROUTE_FIELDS                                                                               \
    TEXT(to), TEXT(via), TEXT(source), TEXT(device), NUMBER(table), NUMBER(protocol)
static const struct schema planned_route_schema = SCHEMA_OF(netlink_route, ROUTE_FIELDS);
static const struct schema saved_route_schema =
    SCHEMA_OF(netlink_route, ROUTE_FIELDS, NUMBER(metric));

static const struct schema planned_device_schema =
    SCHEMA_OF(device_state, FLAG(up), NUMBER(mtu), TEXTS(addresses),
              FIELD(struct netlink_routes, routes, SCHEMA_ARRAY(&planned_route_schema)),
              PAIRS(settings, OPTIONAL));
/* Format 1 has null for the addresses of a device that had left the bus. */
static const struct schema saved_device_schema =
    SCHEMA_OF(device_state, FLAG(up), NUMBER(mtu), TEXT(master), TEXTS(addresses, DEFAULTED),
              TEXTS(leased, DEFAULTED),
              FIELD(struct netlink_routes, routes, SCHEMA_ARRAY(&saved_route_schema)),
              PAIRS(settings), POINTER(saved_entries, entries));

/* One node's part of a plan. */
SCHEMA(net_plan,
    FIELD(struct device_states, devices, SCHEMA_MAP(device_state, 0, &planned_device_schema)),
    TEXT(address, OPTIONAL)); /* by which all nodes reach it, with --routes */

/* The control address; see docs/internals/commands.md. agent/control.sh has these numbers too. */
#define CONTROL_DEVICE "braid0"
enum { CONTROL_TABLE = 20700, CONTROL_PORT = 20700 };

/* `via` is the next hop's address on the fabric, and the node's hardware address on the LAN. */
SCHEMA(control_route, TEXT(to), TEXT(device), TEXT(via), NUMBER(metric));
SCHEMA(control_plan,
    TEXT(address), TEXT(block), /* the second holds every node's */
    NUMBER(mtu), ARRAY(control_route, fabric), ARRAY(control_route, lan),
    /* The halves by which it gets packets to pass on. */
    TEXTS(forwarding));

/* What a node is given beside its part of the plan. */
SCHEMA(extras,
    PAIRS(sysctls), /* by their paths in /proc/sys/net/ipv4/conf */
    POINTER(control_plan, control, OPTIONAL),
    TEXTS(cures),     /* of "linger", "memlock", "docker" and "path" */
    TEXTS(declined)); /* by --without */

/* What netplan or NetworkManager will do at boot. `line` and `mtu` are 0 if unknown. */
SCHEMA(net_profile,
    TEXT(name), TEXT(file), NUMBER(line, OPTIONAL),
    TEXTS(devices), TEXTS(addresses), TEXTS(routes), NUMBER(mtu),
    FLAG(dynamic), /* it takes a lease or a link-local address */
    FLAG(manual)); /* it is not started at boot */
SCHEMA_LIST(net_profiles, net_profile);

/* Requests, and their replies. A `dry` request changes nothing. In `files`, each path has "write",
 * "edit", "remove" or "restore". Each of `actions` is a line for the user, in two parts. */

SCHEMA(apply_request, STRUCT(net_plan, plan), FLAG(persist), FLAG(dry));
/* `stopped` if the node has a network manager that is not running. */
SCHEMA(apply_reply, PAIRS(files), PAIRS(actions), FLAG(stopped));

/* The node as its user finds it. `session` is the address at which this login came in, or "". */
SCHEMA(survey, FLAG(systemd), FLAG(memlock_limited), TEXT(session),
    TEXT(in_docker_group)); /* "yes", "no", or "" where there is none to join */

SCHEMA(extras_request, STRUCT(extras, extras), TEXT(user), FLAG(persist), FLAG(dry));
SCHEMA(change_list, PAIRS(files), PAIRS(actions));

/* Once every node has changed: `devices` forget what ARP has told them, and with `control` that
 * address is set. */
SCHEMA(settle_request, TEXTS(devices), FLAG(control));

/* With `ssh`, the node makes the user's ssh key if there is none. */
SCHEMA(keys_request, FLAG(ssh), FLAG(dry));
/* The first two are their files' text, or "". `trusted` are Braid's lines of authorized_keys. */
SCHEMA(keys_reply, TEXT(cluster_key), TEXT(public_key), TEXTS(host_keys), TEXTS(trusted));

SCHEMA(ssh_peer,
    TEXT(name), TEXT(address), /* either may be "" */
    NUMBER(port), TEXTS(names), TEXTS(host_keys), TEXT(public_key));
SCHEMA(trust_request, TEXT(cluster_key), ARRAY(ssh_peer, peers), FLAG(dry));
SCHEMA(trust_reply, PAIRS(files));

/* `wholly` goes back to before the first `up`; without it, only a change that was cut short is
 * undone. `user` picks the journal of the keys. */
SCHEMA(rollback_request, FLAG(wholly), FLAG(user), FLAG(dry), FLAG(force));
SCHEMA(rollback_reply,
    FLAG(needed),  /* there is a state to go back to */
    FLAG(pending), /* a change is uncommitted */
    PAIRS(files), PAIRS(actions),
    TEXTS(edited), /* by someone else, since `braid up` wrote them */
    FIELD(struct device_states, devices, SCHEMA_MAP(device_state, 0, &saved_device_schema)));

/* The cluster file's text, or NULL for no file: the reply to "recall", and the request "remember".
 */
SCHEMA(cluster_text, TEXT(text, DEFAULTED), TEXT(path, OPTIONAL));
