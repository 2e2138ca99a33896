/* The file in which `braid up` remembers a cluster. */
#pragma once

#include "util/schema.h"

SCHEMA(cluster_node,
    TEXT(host),
    NUMBER(port, DEFAULTED),                        /* ssh's, or 0 */
    TEXT(address, OPTIONAL), TEXT(leaf, OPTIONAL)); /* from --routes and --listen */

/* `rsh` is NULL for OpenSSH. */
SCHEMA(cluster, NUMBER(format), TEXT(rsh, DEFAULTED), ARRAY(cluster_node, nodes));

const char *cluster_file_path(void);
/* Returns NULL, or what is wrong with the file. The cluster is empty then, and if there is none. */
const char *cluster_file_load(struct cluster *cluster);
/* The name of a host's leaf switch, or NULL. */
const char *cluster_leaf_of(const struct cluster *cluster, const char *host);

/* What the file should hold for a cluster. */
const char *cluster_to_text(struct cluster cluster);
/* What it holds now, in whatever format. NULL, with errno, if it cannot be read. */
const char *cluster_file_text(void);
/* Writes the file, or removes it for NULL. Returns NULL, or what went wrong. */
const char *cluster_file_store(const char *text);
