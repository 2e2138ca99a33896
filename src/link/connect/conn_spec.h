/* Chooses the conns of two processes from the NIC pairs that answered. Pure. */
#pragma once

#include "link/connect/nic_pair.h"
#include "link/protocol/session.h"

/* How to make one path, now and whenever it has been lost. */
struct link_conn_spec {
    enum link_tier tier;
    struct transport_tcp_stream stream;
    uint32_t packet_max; /* in bytes, where the conn drops what its ends could send; else 0 */
    struct link_nic_pair nic_pair;
    struct link_nic_pair setup; /* what the handshake takes */
    /* For RDMA, at the dialling end: where to try if ARP breaks that handshake. */
    struct link_nic_pair spare_setup;
    /* The same two devices by the other address family, for when that NIC pair turns out wrong. */
    bool has_alternative;
    struct link_nic_pair alternative;
    bool is_out; /* only in a choice: its conn has no path, so its cable may have been moved */
    uint8_t traffic_class;
    bool roce_v1; /* the queue pairs name each other by MAC, and not by IP address */
};

enum { LINK_CONNS_MAX = 2 * FABRIC_NICS_MAX + 16, LINK_PACKET_MAX = 9216 };

struct link_choice {
    uint32_t count;
    struct link_conn_spec specs[LINK_CONNS_MAX];
    bool rdma_rests; /* so TCP needs its streams, even beside RDMA conns */
};

/* Adds to the choice, and changes none of its specs. No device is used twice on a tier, and one
 * management NIC pair stands by. What the settings exclude carries data only on the fabric, where
 * nothing else would be left and it is not banned. TCP takes the NIC pairs that have `answered`,
 * and RDMA those that are `cabled`. `sharers` is how many of the job's processes share this host's
 * cores, or 0 for no streams for bulk TCP. */
void link_choose_conns(const struct link_peer_info *const infos[2],
                       const struct link_nic_pairs *answered, const struct link_nic_pairs *cabled,
                       uint32_t sharers, struct link_choice *choice);
/* Whether a conn of that kind has either of the NIC pair's devices. One that is out may share its
 * device with a conn to a device that no other has. */
bool link_choice_takes(const struct link_choice *choice, bool rdma, struct link_nic_pair nic_pair);
/* Other addresses for a direct spec's two devices: the best at turn 0, and then each in turn. If
 * there are none, it is the spec's own NIC pair. */
struct link_nic_pair link_conn_spec_stand_in(const struct link_peer_info *const infos[2],
                                             const struct link_conn_spec *spec, bool with_routed,
                                             uint32_t turn);
/* Whether it has the management NIC pair. */
bool link_choice_has_standby(const struct link_peer_info *const infos[2],
                             struct link_choice *choice);
/* Whether that end's settings name its device as one not to use, for RDMA or else for TCP. */
bool link_nic_pair_is_banned(const struct link_peer_info *const infos[2],
                             struct link_nic_pair nic_pair, int end, bool rdma);
/* Whether RDMA, which cannot be sealed, would cross a network that is not trusted. */
bool link_nic_pair_exposes_rdma(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair);
/* Whether it is TCP between hosts, and not from one device of the fabric to another. */
bool link_conn_spec_leaves_fabric(const struct link_peer_info *const infos[2],
                                  const struct link_conn_spec *spec);
/* Whether it is, and either end wants such paths sealed. Both ends find the same. */
bool link_conn_spec_is_sealed(const struct link_peer_info *const infos[2],
                              const struct link_conn_spec *spec);
/* What the end `own` knows of a path that follows the spec. */
struct link_traits link_conn_spec_traits(const struct link_peer_info *const infos[2],
                                         const struct link_conn_spec *spec, int own);
void link_conn_spec_encode(const struct link_conn_spec *spec, struct writer *writer);
/* Fails the reader if the spec is not one between these two ends. */
struct link_conn_spec link_conn_spec_decode(const struct link_peer_info *const infos[2],
                                            struct reader *reader);
