/* `braid env`: what its files share. */
#pragma once

#include "ssh/remote.h"

struct env_library {
    const char *path;      /* on the host */
    struct texts machines; /* the architectures of the nodes, as `uname -m` has them */
};

/* cluster.c: puts each node's library at one path, beside a link called libnccl.so. Returns an exit
 * status, and says why. */
int env_place_library(struct remote *remote, struct env_library *library);

/* print.c: each adds LD_PRELOAD to `settings`. */

void env_print_shell(struct texts settings, struct env_library library);
void env_print_file(struct texts settings, struct env_library library);
int env_print_json(struct texts settings, struct env_library library);
/* All the flags that a job's container needs. */
void env_print_docker(struct texts settings, struct env_library library);
/* Only those that add Braid. The launcher gives the rest, and Docker refuses some of them twice. */
void env_print_docker_extras(struct texts settings, struct env_library library);
void env_print_compose(struct texts settings, struct env_library library, const char *service);
