#include "world.h"

#include <inttypes.h>
#include <stdlib.h>

struct world world_open(uint32_t size, struct plan_call call, enum placing placing) {
    struct world world = {size, calloc(size, sizeof *world.schedules),
                          calloc(size, sizeof *world.calls)};
    if (!world.schedules || !world.calls)
        abort();
    for (uint32_t rank = 0; rank < size; rank++) {
        world.calls[rank] = call;
        world.calls[rank].in_place = placing == IN_PLACE || (placing != APART && rank % 2);
    }
    if (call.operation == PLAN_SEND)
        world.calls[call.root] = (struct plan_call){PLAN_RECEIVE, !call.root, call.bytes, false};
    return world;
}

void world_close(struct world *world) {
    for (uint32_t rank = 0; rank < world->size; rank++)
        plan_schedule_free(&world->schedules[rank]);
    free(world->schedules);
    free(world->calls);
}

/* With no algorithm, each rank chooses its own. */
static struct world emit(const struct plan_algorithm *algorithm,
                         const struct plan_topology *topology, struct plan_call call,
                         enum placing placing) {
    struct world world = world_open(plan_topology_size(topology), call, placing);
    for (uint32_t rank = 0; rank < world.size; rank++) {
        const struct plan_call *own = &world.calls[rank];
        bool given = algorithm && algorithm->operation == own->operation;
        assert_int_equal(plan_emit(given ? algorithm : plan_choose(topology, own), topology, own,
                                   rank, &world.schedules[rank]),
                         OK);
    }
    return world;
}

struct world world_choose(const struct plan_topology *topology, struct plan_call call) {
    return emit(NULL, topology, call, APART);
}

void world_prove(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                 struct plan_call call, enum placing placing) {
    char why[BASE_TEXT_MAX], shape[BASE_TEXT_MAX];
    struct world world = emit(algorithm, topology, call, placing);
    bool proven = plan_check(world.schedules, world.calls, world.size,
                             plan_topology_is_deterministic(topology), why);
    world_close(&world);
    plan_topology_describe(topology, shape, sizeof shape);
    if (!proven)
        fail_msg("%s %s of %" PRIu64 " bytes on %u ranks (%s), root %u, placing %d: %s",
                 algorithm->name, plan_operation_name(call.operation), call.bytes, world.size,
                 shape, call.root, placing, why);
}
