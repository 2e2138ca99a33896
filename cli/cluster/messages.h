/* What `braid up` and `braid down` exchange with a node's agent. The journal stores plans and
 * device states in the same form, so their schemas are part of its format. */
#pragma once

#include "util/netlink.h"
#include "util/schema.h"

/* A device's addresses and routes with all their attributes, as they were at `time`. */
struct saved_entries {
    int64_t index, time;
    struct netlink_addresses addresses;
    struct netlink_routes routes;
};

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

/* One node's part of a plan. */
struct net_plan {
    struct device_states devices;
    const char *address; /* by which all nodes reach it; NULL without --routes */
};

/* What netplan or NetworkManager will do at boot. */
struct net_profile {
    const char *name, *file;
    int64_t line, mtu; /* 0 if unknown */
    struct texts devices, addresses, routes;
    bool dynamic; /* it takes a lease or a link-local address */
    bool manual;  /* it is not started at boot */
};
struct net_profiles ARRAY_OF(struct net_profile);

extern const struct schema net_plan_schema, net_profile_schema;
extern const struct schema planned_device_schema, saved_device_schema;

/* Requests, and their replies. A `dry` request changes nothing. In `files`, each path has "write",
 * "edit", "remove" or "restore". */

struct apply_request {
    struct net_plan plan;
    bool persist, dry;
};
struct apply_reply {
    struct pairs files;
    bool stopped; /* the node has a network manager that is not running */
};

/* With `ssh`, the node makes the user's ssh key if there is none. */
struct keys_request {
    bool ssh, dry;
};
struct keys_reply {
    const char *cluster_key; /* the file's text, or "" */
    const char *public_key;  /* or "" */
    struct texts host_keys;
};

struct ssh_peer {
    const char *name, *address; /* either may be "" */
    int64_t port;
    struct texts names, host_keys;
    const char *public_key;
};
struct trust_request {
    const char *cluster_key;
    struct ARRAY_OF(struct ssh_peer) peers;
    bool dry;
};
struct trust_reply {
    struct pairs files;
};

/* For "restore", which goes back to before the first `up`, and for "recover", which undoes only a
 * change that was cut short. `user` picks the journal of the keys. */
struct rollback_request {
    bool user, dry, force;
};
struct rollback_reply {
    bool needed;  /* there is a state to go back to */
    bool pending; /* a change is uncommitted */
    struct pairs files;
    struct texts edited; /* by someone else, since `braid up` wrote them */
    struct device_states devices;
};

/* The reply to "recall", and the request "remember". */
struct cluster_text {
    const char *text; /* of the cluster file; NULL for no file */
};

extern const struct schema apply_request_schema, apply_reply_schema;
extern const struct schema keys_request_schema, keys_reply_schema;
extern const struct schema trust_request_schema, trust_reply_schema;
extern const struct schema rollback_request_schema, rollback_reply_schema;
extern const struct schema cluster_text_schema;
