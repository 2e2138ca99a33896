/* `braid run`, `logs` and `stop`. The launcher itself is in launch/. */
#pragma once

#include "cmd/map/map.h"
#include "launch/launch.h"

/* Gives the job its `nodes`, in the order that suits their cables. False if one has failed. */
bool run_order_nodes(struct map *map, struct launch_job *job);

/* detach.c */
int run_detached(struct launch_job *job, bool named);
bool run_name_is_valid(const char *name);

/* unit.c. `arguments` are those of `braid run`, without --print-unit. */
int run_unit_print(const struct launch_job *job, struct texts arguments);
