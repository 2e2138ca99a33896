/* From schedules to a program.
 *
 * The calls of a group must all progress, except that those which share a ring take their turns on
 * it. So the messages to a peer form one track, those from it another, and the i-th lanes of all
 * the collectives a track for each i. The earliest unfinished call is then at the head of its
 * tracks and first on its rings, and nothing later can hold it up. */
#include "exec/backend.h"
#include "exec/pack.h"
#include "exec/task.h"

#include <stdlib.h>

enum { PROGRAM_ALIGNMENT = 16, PROGRAM_BYTES_MAX = 256 << 20 };

struct track {
    uint32_t key, first, last;
    uint32_t width; /* the most workers that any of its lanes can employ */
    bool has_bulk_chunks;
};

/* Kept from call to call, so that binding allocates nothing once it is warm. */
struct exec_binder {
    uint8_t *program;
    void **streams;
    struct track *tracks;
    uint32_t program_capacity, stream_capacity, track_capacity, track_count;
    /* These two are all zero between calls. */
    uint32_t *track_of; /* by key: an index, plus one */
    uint64_t *taken;    /* by counter: slots */
};

struct exec_binder *exec_binder_make(uint32_t size) {
    struct exec_binder *binder = calloc(1, sizeof *binder);
    if (!binder)
        return NULL;
    /* Two keys for each peer, one for copies, and at most that many lanes in a collective. */
    binder->track_of = calloc(2 * (2 * (size_t)size + 1), sizeof *binder->track_of);
    binder->taken = calloc(exec_counter_count(size), sizeof *binder->taken);
    if (binder->track_of && binder->taken)
        return binder;
    exec_binder_free(binder);
    return NULL;
}

void exec_binder_free(struct exec_binder *binder) {
    if (!binder)
        return;
    free(binder->program);
    free((void *)binder->streams);
    free(binder->tracks);
    free(binder->track_of);
    free(binder->taken);
    free(binder);
}

static uint32_t place_array(size_t *end, size_t count, size_t item_size) {
    size_t start = *end;
    *end = ROUND_UP(start + count * item_size, PROGRAM_ALIGNMENT);
    return (uint32_t)start;
}

/* The workers come last, since how many there are is not known yet. */
static result lay_out(struct exec *exec, uint32_t count, const struct plan_schedule *schedule) {
    struct exec_binder *binder = exec->binder;
    struct exec_program program = {.call_count = count,
                                   .lane_count = schedule->lane_count,
                                   .port_count = schedule->port_count};
    size_t end = ROUND_UP(sizeof program, PROGRAM_ALIGNMENT);
    program.calls = place_array(&end, count, sizeof(struct exec_call));
    program.lanes = place_array(&end, schedule->lane_count, sizeof(struct exec_lane));
    program.steps = place_array(&end, schedule->step_count, sizeof(struct plan_step));
    program.operands = place_array(&end, schedule->operand_count, sizeof(struct plan_operand));
    program.ports = place_array(&end, schedule->port_count, sizeof(struct exec_port));
    program.workers = place_array(
        &end, MAX(EXEC_BULK_BLOCKS_MIN * (size_t)schedule->lane_count, exec->device->workers_max),
        sizeof(struct exec_worker));
    if (end > PROGRAM_BYTES_MAX)
        return FAIL(ERR_USAGE,
                    "the schedules of this group's %u calls exceed %d MiB; split the group", count,
                    PROGRAM_BYTES_MAX >> 20);
    if (!RESERVE(binder->program, binder->program_capacity, end + EXEC_PROGRAM_SLACK) ||
        !RESERVE(binder->streams, binder->stream_capacity, count) ||
        !RESERVE(binder->tracks, binder->track_capacity, schedule->lane_count))
        return FAIL_MEMORY();
    exec->program = memcpy(binder->program, &program, sizeof program);
    exec->streams = binder->streams;
    exec->stream_count = 0;
    binder->track_count = 0;
    return OK;
}

static void add_stream(struct exec *exec, void *stream) {
    for (uint32_t i = 0; i < exec->stream_count; i++)
        if (exec->streams[i] == stream)
            return;
    exec->streams[exec->stream_count++] = stream;
}

static void join_track(struct exec *exec, uint32_t key, uint32_t lane) {
    struct exec_binder *binder = exec->binder;
    struct exec_lane *lanes = EXEC_ARRAY(exec->program, exec_lane, lanes);
    if (!binder->track_of[key]) {
        binder->tracks[binder->track_count++] =
            (struct track){.key = key, .first = lane, .last = lane};
        binder->track_of[key] = binder->track_count;
    }
    struct track *track = &binder->tracks[binder->track_of[key] - 1];
    lanes[track->last].next = lane;
    lanes[lane].next = EXEC_NO_LANE;
    track->last = lane;
    track->width = MAX(track->width, plan_batch_width(&lanes[lane].plan, 0));
    track->has_bulk_chunks |= lanes[lane].plan.chunk_bytes > LINK_SMALL_PAYLOAD;
}

/* A scratch slot for each source, and one for the destinations. */
static void need_scratch(struct exec_program *program, const struct plan_schedule *schedule,
                         const struct plan_lane *lane) {
    for (uint32_t step = lane->first_step; step < lane->first_step + lane->steps; step++)
        program->scratch_slots = MAX(program->scratch_slots, schedule->steps[step].sources + 1U);
}

/* Those that the trial has found to keep up in a call of this size, or 0. */
static uint32_t blocks_for_packing(const struct exec *exec, const struct exec_call *call) {
    uint32_t blocks = 0;
    for (uint32_t i = 0; i < EXEC_PACK_SIZES && call->signature.words[0] >= exec_pack_size(i); i++)
        blocks = exec->packing.blocks[i];
    return blocks;
}

static enum link_encoding encoding_of(const struct exec *exec, const struct exec_request *request,
                                      const struct plan_port *port) {
    const struct exec_call *call = &request->call;
    if (request->is_quantised)
        return LINK_QUANTISED;
    if (!exec->packing.peers[port->peer] || link_payload_max(port->channel) != LINK_BULK_PAYLOAD ||
        !(exec->packing.always || blocks_for_packing(exec, call)))
        return LINK_PLAIN;
    /* The sender packs by its own type, which in such a call need not be the receiver's. */
    if (call->signature.words[1] & EXEC_SIGNATURE_MOVES && !port->sends)
        return LINK_PACKED;
    bool is_packable = exec->packing.always ? pack_format_of(call->arithmetic.type).size > 0
                                            : call->arithmetic.type == EXEC_BFLOAT16;
    return is_packable ? LINK_PACKED : LINK_PLAIN;
}

enum { QUANTISING_BLOCKS_MIN = 8 };

static void add_lane(struct exec *exec, const struct plan_schedule *schedule, uint32_t index,
                     const struct exec_request *request, uint32_t call) {
    const struct plan_lane *lane = &schedule->lanes[index];
    bool packs = false;
    EXEC_ARRAY(exec->program, exec_lane, lanes)[index] = (struct exec_lane){*lane, call, 0};
    for (uint32_t p = lane->first_port; p < lane->first_port + lane->ports; p++) {
        const struct plan_port *port = &schedule->ports[p];
        uint64_t *taken = &exec->binder->taken[exec_counter_of(port)];
        enum link_encoding encoding = encoding_of(exec, request, port);
        uint64_t slots = lane->chunks * port->uses;
        EXEC_ARRAY(exec->program, exec_port, ports)
        [p] = (struct exec_port){*port, NULL, *taken, slots, (uint8_t)encoding, false};
        *taken += slots;
        packs |= encoding != LINK_PLAIN;
    }
    if (!packs)
        return;
    need_scratch(exec->program, schedule, lane);
    uint32_t enough = blocks_for_packing(exec, &request->call);
    /* Quantising takes more arithmetic than the trial's packing, and feeds a faster call. */
    if (enough && request->is_quantised)
        enough = MAX(2 * enough, QUANTISING_BLOCKS_MIN);
    exec->program->packing_blocks =
        MAX(exec->program->packing_blocks, enough ? enough : exec->device->workers_max);
}

static uint32_t message_key(const struct exec *exec, const struct plan_schedule *schedule,
                            uint32_t lane) {
    if (!schedule->lanes[lane].ports)
        return 2 * exec->size;
    const struct plan_port *port = &schedule->ports[schedule->lanes[lane].first_port];
    return 2U * port->peer + port->sends;
}

/* Workers are dealt to blocks in turn. So a bulk team has a member for each of the fewest blocks,
 * or some would only send and the rest only receive. A power of two divides a batch evenly. */
static uint32_t team_size_for(const struct exec *exec, const struct track *track) {
    uint32_t size = MAX(exec->device->workers_max / exec->binder->track_count, 1);
    if (track->has_bulk_chunks)
        size = MAX(1U << (31 - __builtin_clz(size)), EXEC_BULK_BLOCKS_MIN);
    return MIN(size, track->width);
}

static void add_workers(struct exec *exec) {
    struct exec_binder *binder = exec->binder;
    struct exec_program *program = exec->program;
    for (uint32_t t = 0; t < binder->track_count; t++) {
        const struct track *track = &binder->tracks[t];
        uint32_t team_size = team_size_for(exec, track);
        for (uint32_t member = 0; member < team_size; member++) {
            struct exec_worker *worker =
                &EXEC_ARRAY(program, exec_worker, workers)[program->worker_count++];
            /* The first members get the chunks that are left over, so teams begin at different
             * ones. */
            worker->member = (uint16_t)((member + (track->has_bulk_chunks ? t : 0)) % team_size);
            worker->team_size = (uint16_t)team_size;
            exec_worker_enter(program, worker, track->first);
        }
        binder->track_of[track->key] = 0;
    }
    size_t end = program->workers;
    place_array(&end, program->worker_count, sizeof(struct exec_worker));
    program->bytes = (uint32_t)end;
}

static result find_rings(struct exec *exec) {
    struct exec_port *ports = EXEC_ARRAY(exec->program, exec_port, ports);
    for (uint32_t p = 0; p < exec->program->port_count; p++)
        exec->binder->taken[exec_counter_of(&ports[p].plan)] = 0;
    for (uint32_t p = 0; p < exec->program->port_count; p++) {
        const struct plan_port *port = &ports[p].plan;
        TRY(link_group_ring(exec->links, port->peer, port->channel, port->sends, &ports[p].ring));
        ports[p].can_forward =
            link_group_can_forward(exec->links, port->peer, port->channel, port->sends);
    }
    return OK;
}

result exec_bind(struct exec *exec, const struct exec_request *requests, uint32_t count,
                 const struct plan_schedule *schedule) {
    TRY(lay_out(exec, count, schedule));
    struct exec_program *program = exec->program;
    if (schedule->lane_count) {
        memcpy(EXEC_ARRAY(program, plan_step, steps), schedule->steps,
               schedule->step_count * sizeof *schedule->steps);
        memcpy(EXEC_ARRAY(program, plan_operand, operands), schedule->operands,
               schedule->operand_count * sizeof *schedule->operands);
    }
    for (uint32_t call = 0, lane = 0; call < count; call++) {
        EXEC_ARRAY(program, exec_call, calls)[call] = requests[call].call;
        EXEC_ARRAY(program, exec_call, calls)[call].earlier = program->collectives;
        program->collectives += !requests[call].is_message;
        program->normalises |= requests[call].call.norm.row_bytes > 0;
        add_stream(exec, requests[call].stream);
        for (uint32_t i = 0; i < requests[call].lane_count; i++, lane++) {
            add_lane(exec, schedule, lane, &requests[call], call);
            join_track(exec,
                       requests[call].is_message ? message_key(exec, schedule, lane)
                                                 : 2 * exec->size + 1 + i,
                       lane);
        }
    }
    add_workers(exec);
    return find_rings(exec);
}
