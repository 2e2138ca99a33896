/* What `docker image inspect` says of an image on this machine. */
#pragma once

#include "util/array.h"

struct docker_image {
    struct texts layers;
    struct texts environment; /* NAME=VALUE */
    const char *created;      /* or NULL */
    int64_t size;             /* in bytes, or 0 */
};

/* Returns NULL, or why it cannot. */
const char *docker_inspect(const char *name, struct docker_image *image);
