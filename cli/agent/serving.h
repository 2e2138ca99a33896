/* What `braid serve` must know of a node before it fetches anything. */
#pragma once

#include "util/schema.h"

SCHEMA(serving_request,
    TEXT(image, OPTIONAL),   /* with a container */
    TEXT(program, OPTIONAL), /* without: the engine's, to be sought in `path` and the login's PATH */
    TEXT(path), NUMBER(port));

/* Sizes are in bytes. */
SCHEMA(serving_node,
    TEXT(identity), TEXT(home),
    TEXT(trouble, OPTIONAL), /* why it cannot run the engine, and the cure */
    FLAG(has_image), TEXTS(layers), FLAG(port_taken),
    FLAG(unified), /* the GPU has no memory of its own, so the next three are the host's */
    NUMBER(memory_total), NUMBER(memory_available), NUMBER(memory_free));

SCHEMA(serving_file,
    TEXT(path), NUMBER(size),
    NUMBER(time),          /* of its last change, in seconds; or 0 where the path tells the contents */
    TEXT(blob, OPTIONAL)); /* its name among a hub's blobs */
SCHEMA_LIST(serving_files, serving_file);

/* In a place, "~/" is the node's home. The files are in `folder`, below each. */
SCHEMA(holding_request, TEXTS(places), TEXT(folder), STRUCT(serving_files, files));
SCHEMA(holding,
    TEXT(path), FLAG(writable), /* it exists, and the user may write there */
    FLAG(whole), NUMBER(missing), NUMBER(disk_free));
SCHEMA_LIST(holdings, holding);
SCHEMA(holding_reply, STRUCT(holdings, places));

/* The same for two processes if they are on one node. */
const char *serving_identity(void);
/* Owners move a large model to another disk, and leave a link, which a container cannot follow.
 * This gives the folder in which the repository really is. */
const char *serving_cache_of(const char *cache, const char *repository);
/* What one place here holds of the files. */
struct holding serving_holding(const char *place, const char *folder, struct serving_files files);
