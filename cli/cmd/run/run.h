/* `braid run`. The launcher is in launch/, and the keeper of a detached job in service/. */
#pragma once

#include "cmd/map/map.h"
#include "launch/launch.h"

/* Gives the job its `nodes`, in the order that suits their cables. False if one has failed. */
bool run_order_nodes(struct map *map, struct launch_job *job);
