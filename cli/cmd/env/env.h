/* `braid env`: what its files share. */
#pragma once

#include "ssh/remote.h"

struct env_library {
    const char *path;      /* on the host */
    struct texts machines; /* the architectures of the nodes, as `uname -m` has them */
};

/* cluster.c: puts each node's library in `braid` under `folder`, which is a word for the node's
 * shell, beside a link called libnccl.so. Returns an exit status, and says why. */
int env_place_library(struct remote *remote, const char *folder, struct env_library *library);

/* print.c. `settings` lack LD_PRELOAD, which each form adds in its own way. */

void env_print_shell(struct texts settings, struct env_library library);
void env_print_file(struct texts settings, struct env_library library);
int env_print_json(struct texts settings, struct env_library library);
/* All the flags that a job's container needs. */
void env_print_docker(struct texts settings, struct env_library library);
/* Only those that add Braid. The launcher gives the rest, and Docker refuses some of them twice. */
void env_print_docker_extras(struct texts settings, struct env_library library);
/* For a library in the Hugging Face cache, which sparkrun mounts. It takes no mount as an option.
 */
void env_print_sparkrun(void);
void env_print_compose(struct texts settings, struct env_library library, const char *service);
