/* Every rank's schedule for one call. */
#pragma once

#include "graph.h"
#include "support/test.h"

enum placing { APART, IN_PLACE, ODD_RANKS_IN_PLACE, PLACINGS };

struct world {
    uint32_t size;
    struct plan_schedule *schedules;
    struct plan_call *calls;
};

/* With empty schedules. A send has two ranks, and its root receives. */
struct world world_open(uint32_t size, struct plan_call call, enum placing placing);
void world_close(struct world *world);
/* With the schedules that the planner chooses. */
struct world world_choose(const struct plan_topology *topology, struct plan_call call);
/* Fails the test unless the checker passes the algorithm. */
void world_prove(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                 struct plan_call call, enum placing placing);
