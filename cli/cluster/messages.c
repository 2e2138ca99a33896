#include "cluster/messages.h"

#define ROUTE_FIELDS                                                                               \
    SCHEMA_FIELD(netlink_route, to, &text_schema), SCHEMA_FIELD(netlink_route, via, &text_schema), \
        SCHEMA_FIELD(netlink_route, source, &text_schema),                                         \
        SCHEMA_FIELD(netlink_route, device, &text_schema),                                         \
        SCHEMA_FIELD(netlink_route, table, &number_schema),                                        \
        SCHEMA_FIELD(netlink_route, protocol, &number_schema)

static const struct schema planned_route_schema = SCHEMA_STRUCT(netlink_route, ROUTE_FIELDS);

static const struct schema saved_route_schema =
    SCHEMA_STRUCT(netlink_route, ROUTE_FIELDS, SCHEMA_FIELD(netlink_route, metric, &number_schema));

static const struct schema route_entry_schema =
    SCHEMA_STRUCT(netlink_route, ROUTE_FIELDS, SCHEMA_FIELD(netlink_route, metric, &number_schema),
                  SCHEMA_FIELD(netlink_route, message, &text_schema),
                  SCHEMA_FIELD(netlink_route, leased, &flag_schema),
                  SCHEMA_FIELD(netlink_route, of_note, &flag_schema));

static const struct schema address_entry_schema =
    SCHEMA_STRUCT(netlink_address, SCHEMA_FIELD(netlink_address, address, &text_schema),
                  SCHEMA_FIELD(netlink_address, message, &text_schema),
                  SCHEMA_FIELD(netlink_address, leased, &flag_schema),
                  SCHEMA_FIELD(netlink_address, of_note, &flag_schema));

static const struct schema entries_schema =
    SCHEMA_STRUCT(saved_entries, SCHEMA_FIELD(saved_entries, index, &number_schema),
                  SCHEMA_FIELD(saved_entries, time, &number_schema),
                  SCHEMA_FIELD(saved_entries, addresses, SCHEMA_ARRAY(&address_entry_schema)),
                  SCHEMA_FIELD(saved_entries, routes, SCHEMA_ARRAY(&route_entry_schema)));

const struct schema planned_device_schema =
    SCHEMA_STRUCT(device_state, SCHEMA_FIELD(device_state, up, &flag_schema),
                  SCHEMA_FIELD(device_state, mtu, &number_schema),
                  SCHEMA_FIELD(device_state, addresses, &texts_schema),
                  SCHEMA_FIELD(device_state, routes, SCHEMA_ARRAY(&planned_route_schema)),
                  SCHEMA_FIELD(device_state, settings, &pairs_schema, SCHEMA_OPTIONAL));

/* Format 1 has null for the addresses of a device that had left the bus. */
const struct schema saved_device_schema =
    SCHEMA_STRUCT(device_state, SCHEMA_FIELD(device_state, up, &flag_schema),
                  SCHEMA_FIELD(device_state, mtu, &number_schema),
                  SCHEMA_FIELD(device_state, master, &text_schema),
                  SCHEMA_FIELD(device_state, addresses, &texts_schema, SCHEMA_DEFAULTED),
                  SCHEMA_FIELD(device_state, leased, &texts_schema, SCHEMA_DEFAULTED),
                  SCHEMA_FIELD(device_state, routes, SCHEMA_ARRAY(&saved_route_schema)),
                  SCHEMA_FIELD(device_state, settings, &pairs_schema),
                  SCHEMA_FIELD(device_state, entries, SCHEMA_POINTER(&entries_schema)));

const struct schema net_plan_schema = SCHEMA_STRUCT(
    net_plan, SCHEMA_FIELD(net_plan, devices, SCHEMA_MAP(device_state, 0, &planned_device_schema)),
    SCHEMA_FIELD(net_plan, address, &text_schema, SCHEMA_OPTIONAL));

const struct schema net_profile_schema =
    SCHEMA_STRUCT(net_profile, SCHEMA_FIELD(net_profile, name, &text_schema),
                  SCHEMA_FIELD(net_profile, file, &text_schema),
                  SCHEMA_FIELD(net_profile, line, &number_schema, SCHEMA_OPTIONAL),
                  SCHEMA_FIELD(net_profile, devices, &texts_schema),
                  SCHEMA_FIELD(net_profile, addresses, &texts_schema),
                  SCHEMA_FIELD(net_profile, routes, &texts_schema),
                  SCHEMA_FIELD(net_profile, mtu, &number_schema),
                  SCHEMA_FIELD(net_profile, dynamic, &flag_schema),
                  SCHEMA_FIELD(net_profile, manual, &flag_schema));

const struct schema apply_request_schema =
    SCHEMA_STRUCT(apply_request, SCHEMA_FIELD(apply_request, plan, &net_plan_schema),
                  SCHEMA_FIELD(apply_request, persist, &flag_schema),
                  SCHEMA_FIELD(apply_request, dry, &flag_schema));

const struct schema apply_reply_schema =
    SCHEMA_STRUCT(apply_reply, SCHEMA_FIELD(apply_reply, files, &pairs_schema),
                  SCHEMA_FIELD(apply_reply, stopped, &flag_schema));

const struct schema keys_request_schema =
    SCHEMA_STRUCT(keys_request, SCHEMA_FIELD(keys_request, ssh, &flag_schema),
                  SCHEMA_FIELD(keys_request, dry, &flag_schema));

const struct schema keys_reply_schema =
    SCHEMA_STRUCT(keys_reply, SCHEMA_FIELD(keys_reply, cluster_key, &text_schema),
                  SCHEMA_FIELD(keys_reply, public_key, &text_schema),
                  SCHEMA_FIELD(keys_reply, host_keys, &texts_schema));

static const struct schema ssh_peer_schema = SCHEMA_STRUCT(
    ssh_peer, SCHEMA_FIELD(ssh_peer, name, &text_schema),
    SCHEMA_FIELD(ssh_peer, address, &text_schema), SCHEMA_FIELD(ssh_peer, port, &number_schema),
    SCHEMA_FIELD(ssh_peer, names, &texts_schema), SCHEMA_FIELD(ssh_peer, host_keys, &texts_schema),
    SCHEMA_FIELD(ssh_peer, public_key, &text_schema));

const struct schema trust_request_schema =
    SCHEMA_STRUCT(trust_request, SCHEMA_FIELD(trust_request, cluster_key, &text_schema),
                  SCHEMA_FIELD(trust_request, peers, SCHEMA_ARRAY(&ssh_peer_schema)),
                  SCHEMA_FIELD(trust_request, dry, &flag_schema));

const struct schema trust_reply_schema =
    SCHEMA_STRUCT(trust_reply, SCHEMA_FIELD(trust_reply, files, &pairs_schema));

const struct schema rollback_request_schema =
    SCHEMA_STRUCT(rollback_request, SCHEMA_FIELD(rollback_request, user, &flag_schema),
                  SCHEMA_FIELD(rollback_request, dry, &flag_schema),
                  SCHEMA_FIELD(rollback_request, force, &flag_schema));

const struct schema rollback_reply_schema = SCHEMA_STRUCT(
    rollback_reply, SCHEMA_FIELD(rollback_reply, needed, &flag_schema),
    SCHEMA_FIELD(rollback_reply, pending, &flag_schema),
    SCHEMA_FIELD(rollback_reply, files, &pairs_schema),
    SCHEMA_FIELD(rollback_reply, edited, &texts_schema),
    SCHEMA_FIELD(rollback_reply, devices, SCHEMA_MAP(device_state, 0, &saved_device_schema)));

const struct schema cluster_text_schema =
    SCHEMA_STRUCT(cluster_text, SCHEMA_FIELD(cluster_text, text, &text_schema, SCHEMA_DEFAULTED));
