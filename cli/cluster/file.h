/* The file in which `braid up` remembers a cluster. */
#pragma once

#include "cluster/identity.h"

/* A half as `braid up` left it. */
SCHEMA(cluster_half,
    TEXT(name), NUMBER(port), NUMBER(half),
    /* Halves with the same number share a cable or a switch. 0 if it heard no other node. */
    NUMBER(segment),
    TEXTS(addresses)); /* with no prefix: IPv4, and then IPv6 */

SCHEMA(cluster_node,
    TEXT(host),
    NUMBER(port, DEFAULTED),                       /* ssh's, or 0 */
    TEXT(address, OPTIONAL), TEXT(leaf, OPTIONAL), /* from --routes and --listen */

    /* Release 0.1.0 wrote none of the rest, which is then all zeros. */
    STRUCT(identity, identity, OPTIONAL),
    NUMBER(ssh_port, OPTIONAL), /* where sshd listens, whatever `host` and `port` lead through */
    TEXTS(addresses, OPTIONAL), /* those of its other devices, with management first */
    ARRAY(cluster_half, halves, OPTIONAL),
    /* For people. cluster_file_load works it out. */
    FIELD(const char *, name, NULL));

/* `rsh` is NULL for OpenSSH. */
SCHEMA(cluster, NUMBER(format), TEXT(rsh, DEFAULTED), ARRAY(cluster_node, nodes),
    FIELD(struct texts, ignored, NULL)); /* the file's fields that this build does not know */

const char *cluster_file_path(void);
/* Returns NULL, or what is wrong with the file. The cluster is empty then, and if there is none. */
const char *cluster_file_load(struct cluster *cluster);
/* The name of a host's leaf switch, or NULL. */
const char *cluster_leaf_of(const struct cluster *cluster, const char *host);
/* The node that is this machine or that one, or NULL. */
struct cluster_node *cluster_find(const struct cluster *cluster, const struct identity *identity);
/* A half of `node` on that segment, or NULL. Segment 0 has none. */
const struct cluster_half *cluster_half_on(const struct cluster_node *node, int64_t segment);
/* Where `braid up` saw a half's cable lead: "spark2 port 1", or "the switch". NULL if nowhere. */
const char *cluster_far_end(const struct cluster *cluster, const struct cluster_node *node,
                            const struct cluster_half *half);
/* Its host without any "user@"; or its own name, where the host is only its lease. */
const char *cluster_name_of(const struct cluster_node *node);
/* Whether a name or an address means whichever machine uses it. */
bool cluster_is_loopback(const char *name);

/* What the file should hold for a cluster. */
const char *cluster_to_text(struct cluster cluster);
/* What it holds now, in whatever format. NULL, with errno, if it cannot be read. */
const char *cluster_file_text(void);
/* Writes the file, or removes it for NULL. Returns NULL, or what went wrong. */
const char *cluster_file_store(const char *text);
