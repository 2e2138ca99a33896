/* What `docker image inspect` says of an image on this machine. */
#pragma once

#include "util/schema.h"

/* An image that was made from scratch lacks most of these. */
SCHEMA(docker_root, TEXTS(Layers, OPTIONAL));
SCHEMA(docker_config, TEXTS(Env, OPTIONAL));        /* NAME=VALUE */
SCHEMA(docker_image,
    STRUCT(docker_root, RootFS), STRUCT(docker_config, Config, OPTIONAL), TEXT(Created, OPTIONAL),
    TEXT(Id, OPTIONAL), NUMBER(Size, OPTIONAL), /* in bytes */
    FIELD(const char *, name, NULL)); /* by which this machine's docker knows it */

/* Only a registry can give an image its digest, so one that `braid cp --image` brings has a tag in
 * the digest's place. Returns that name, or NULL if `name` has no digest. */
const char *docker_tag_for(const char *name);

/* Returns NULL, or why it cannot. */
const char *docker_inspect(const char *name, struct docker_image *image);
