/* What `docker image inspect` says of an image on this machine. */
#pragma once

#include "util/schema.h"

/* An image that was made from scratch lacks most of these. */
SCHEMA(docker_root, TEXTS(Layers, OPTIONAL));
SCHEMA(docker_config, TEXTS(Env, OPTIONAL)); /* NAME=VALUE */
SCHEMA(docker_image,
    STRUCT(docker_root, RootFS), STRUCT(docker_config, Config, OPTIONAL), TEXT(Created, OPTIONAL),
    NUMBER(Size, OPTIONAL)); /* in bytes */

/* Returns NULL, or why it cannot. */
const char *docker_inspect(const char *name, struct docker_image *image);
