/* The executor for buffers in host memory. The caller's thread does the work, and drives the links
 * while it waits. */
#include "exec/backend.h"
#include "exec/call_log.h"
#include "exec/host/combine.h"
#include "exec/host/float_mode.h"
#include "exec/host/pack.h"
#include "exec/host/quantise.h"
#include "exec/task.h"

#include <stdlib.h>

/* A peer that is this late is waited for without holding a core. */
#define NAP_AFTER (20 * MILLISECOND)
#define NAP (100 * MICROSECOND)

struct host_exec {
    struct exec base;
    const struct host_instructions *instructions;
    uint64_t *counters;
    uint8_t *scratch; /* where packed slots stand in the arithmetic */
    struct exec_log_position log_position;
    uint32_t collectives; /* of all finished programs */
    uint32_t working;     /* workers that have tasks left */
};

static void record_fault(struct exec *exec, enum exec_fault_kind kind, const struct exec_task *task,
                         const struct exec_end *end) {
    struct exec_fault *fault = &exec->status->fault;
    fault->own = task->call->signature;
    fault->peer = end->peer;
    if (kind != EXEC_PEER_GONE)
        fault->other = exec_unstamped(exec_header_at(end)->signature);
    word_publish(&fault->kind, kind);
}

static struct link_header header_for(const struct host_exec *host, const struct exec_task *task,
                                     const struct exec_end *end) {
    struct link_signature stamped =
        exec_stamped(task->call->signature, host->collectives + task->call->earlier);
    return exec_header_for(&stamped, task->bytes, end);
}

static bool is_ready(struct host_exec *host, const struct exec_task *task,
                     const struct exec_end *end, bool source) {
    struct exec *exec = &host->base;
    if (!end->awaited)
        return true;
    /* In this order: what a peer published before it went is still good. */
    bool gone = word_observe(&exec_gone(exec->status)[end->peer]);
    bool ready = word_observe(end->awaited) == end->awaited_value;
    struct link_header due = header_for(host, task, end);
    enum exec_fault_kind fault = !ready   ? (gone ? EXEC_PEER_GONE : EXEC_NO_FAULT)
                                 : source ? exec_header_check(&due, end->packs, exec_header_at(end))
                                          : EXEC_NO_FAULT;
    if (fault)
        record_fault(exec, fault, task, end);
    return ready && !fault;
}

/* Points the work at scratch in place of packed slots. False if a source is unsound. */
static bool unpack(struct host_exec *host, const struct exec_task *task,
                   const struct exec_end *ends, struct host_work *work) {
    for (uint32_t i = 0; i < work->source_count + work->destination_count; i++) {
        bool source = i < work->source_count;
        if (!ends[i].packs || (source && exec_header_at(&ends[i])->encoding != LINK_PACKED))
            continue;
        work->data[i] = host->scratch + (size_t)(source ? i + 1 : 0) * LINK_BULK_PAYLOAD;
        if (source && !host_unpack(exec_signature_type(exec_header_at(&ends[i])->signature),
                                   ends[i].data, MIN(exec_header_at(&ends[i])->length, task->bytes),
                                   work->data[i], task->bytes)) {
            record_fault(&host->base, EXEC_BAD_SLOT, task, &ends[i]);
            return false;
        }
    }
    return true;
}

/* Writes a destination's header, and its payload too if that is still in scratch. */
static void checksum(const struct host_exec *host, const struct exec_task *task,
                     const struct exec_end *end) {
    struct link_header *header = exec_header_at(end);
    *header = header_for(host, task, end);
    if (end->packs == LINK_QUANTISED) {
        header->length = quant_length(task->bytes);
        header->encoding = LINK_QUANTISED;
    }
    if (end->packs != LINK_PACKED)
        return;
    uint32_t length = host_pack(task->call->arithmetic.type, host->scratch, task->bytes, end->data);
    if (length) {
        header->length = length;
        header->encoding = LINK_PACKED;
    } else {
        memcpy(end->data, host->scratch, task->bytes);
    }
}

static bool combine(struct host_exec *host, const struct exec_task *task,
                    const struct exec_end *ends, struct host_work *work) {
    const struct exec_program *program = host->base.program;
    struct host_quantising quantising = {.result = task->step->quantises};
    uint32_t count = program->scratch_slots ? work->source_count + work->destination_count : 0;
    for (uint32_t i = 0; i < count; i++) {
        quantising.slots |= (uint32_t)(ends[i].packs == LINK_QUANTISED) << i;
        quantising.sources |= (uint32_t)exec_quantises_source(program, task, i) << i;
    }
    if (quantising.slots) {
        host_combine_quantised(host->instructions, work, quantising);
        return true;
    }
    if (program->scratch_slots && !unpack(host, task, ends, work))
        return false;
    host_combine(host->instructions, work);
    return true;
}

static bool try_task(struct host_exec *host, struct exec_worker *worker) {
    const struct exec_program *program = host->base.program;
    struct exec_task task = exec_task_of(program, worker);
    struct exec_end ends[2 * PLAN_FAN_MAX];
    struct host_work work;
    work.arithmetic = &task.call->arithmetic;
    work.bytes = task.bytes;
    work.source_count = task.step->sources;
    work.destination_count = task.step->destinations;
    work.finishes = task.step->finishes;
    work.scaled = 0;
    uint32_t count = work.source_count + work.destination_count;
    for (uint32_t i = 0; i < count; i++) {
        ends[i] = exec_end_of(program, host->counters, &task, i);
        if (!is_ready(host, &task, &ends[i], i < work.source_count))
            return false;
        work.data[i] = ends[i].data;
        work.scaled |= (uint32_t)ends[i].scaled << i;
    }
    if (!combine(host, &task, ends, &work))
        return false;
    for (uint32_t i = count; i-- > 0;) {
        if (ends[i].released && i >= work.source_count)
            checksum(host, &task, &ends[i]);
        if (ends[i].released)
            word_publish(ends[i].released, ends[i].released_value);
    }
    if (task.step->last_touch && task.bytes)
        host_normalise(host->instructions, task.call, work.data[task.step->last_touch - 1],
                       task.bytes);
    exec_worker_advance(program, worker);
    host->working -= worker->lane == EXEC_NO_LANE;
    return true;
}

static bool is_halted(const struct exec *exec) {
    return word_observe(&exec->status->abort) || word_observe(&exec->status->fault.kind);
}

/* Gives each worker one try, and returns whether any got on. */
static bool sweep(struct host_exec *host) {
    const struct exec_program *program = host->base.program;
    struct exec_worker *workers = EXEC_ARRAY(program, exec_worker, workers);
    bool moved = false;
    uint64_t mode = float_mode_enter();
    for (uint32_t i = 0; i < program->worker_count && !is_halted(&host->base); i++)
        moved |= workers[i].lane != EXEC_NO_LANE && try_task(host, &workers[i]);
    float_mode_leave(mode);
    return moved;
}

/* Until its slots are with a transport, they would wait for the progress thread to take over. */
static bool is_finished(struct host_exec *host) {
    struct link_group *links = host->base.links;
    return !host->working && (!link_group_needs_driving(links) || link_group_is_sent(links));
}

static void begin(struct host_exec *host) {
    struct exec_status *status = host->base.status;
    host->working = host->base.program->worker_count;
    const struct exec_program *program = host->base.program;
    for (uint32_t i = 0; i < program->call_count; i++)
        exec_call_log_add(status, &host->log_position, status->started + 1,
                          EXEC_ARRAY(program, exec_call, calls)[i].signature, 0, 1);
    word_publish(&status->started, status->started + 1);
}

static void record_waits(struct host_exec *host) {
    const struct exec_program *program = host->base.program;
    const struct exec_worker *workers = EXEC_ARRAY(program, exec_worker, workers);
    for (uint32_t w = 0; w < program->worker_count; w++) {
        if (workers[w].lane == EXEC_NO_LANE)
            continue;
        struct exec_task task = exec_task_of(program, &workers[w]);
        for (uint32_t i = 0; i < task.step->sources + task.step->destinations; i++) {
            struct exec_end end = exec_end_of(program, host->counters, &task, i);
            if (end.awaited && word_observe(end.awaited) != end.awaited_value)
                exec_record_wait(host->base.status, task.call->signature, end.peer);
        }
    }
}

/* Only a recorded wait counts against the timeout. So this goes by the programs' own progress: the
 * links may never be idle, as on a rank that relays. */
static void record_long_waits(struct exec *list, int64_t *stuck_since, int64_t now) {
    if (!*stuck_since)
        *stuck_since = now;
    if (now - *stuck_since <= NAP_AFTER)
        return;
    *stuck_since = now;
    LIST_EACH (exec, list)
        record_waits((struct host_exec *)exec);
}

static void end(struct host_exec *host) {
    const struct exec_program *program = host->base.program;
    const struct exec_port *ports = EXEC_ARRAY(program, exec_port, ports);
    for (uint32_t p = 0; p < program->port_count; p++)
        host->counters[exec_counter_of(&ports[p].plan)] += ports[p].slots;
    host->collectives += program->collectives;
    word_publish(&host->base.status->finished, host->base.status->started);
}

static result make_scratch(struct host_exec *host) {
    if (!host->base.program->scratch_slots || host->scratch)
        return OK;
    host->scratch = aligned_alloc(LINK_LINE, (size_t)(PLAN_FAN_MAX + 1) * LINK_BULK_PAYLOAD);
    return host->scratch ? OK : FAIL_MEMORY();
}

static result host_run(struct exec *list) {
    static _Thread_local struct base_spinner spinner;
    bool drives = false;
    LIST_EACH (exec, list)
        TRY(make_scratch((struct host_exec *)exec));
    LIST_EACH (exec, list) {
        begin((struct host_exec *)exec);
        drives |= link_group_needs_driving(exec->links);
    }
    for (int64_t idle_since = 0, stuck_since = 0;;) {
        bool stepped = false;
        bool finished = true;
        LIST_EACH (exec, list)
            stepped |= sweep((struct host_exec *)exec);
        bool moved = (drives && link_drive()) || stepped;
        LIST_EACH (exec, list)
            finished = finished && (is_halted(exec) || is_finished((struct host_exec *)exec));
        if (finished)
            break;
        if (stepped) {
            idle_since = stuck_since = 0;
            continue;
        }
        int64_t now = base_now();
        record_long_waits(list, &stuck_since, now);
        if (moved || !idle_since)
            idle_since = now;
        if (!moved && list->is_overdue)
            break;
        if (now - idle_since > NAP_AFTER)
            base_sleep(NAP);
        else if (!moved)
            base_spin(&spinner, now, now - idle_since);
    }
    LIST_EACH (exec, list)
        end((struct host_exec *)exec);
    return OK;
}

/* One thread plays them all. With a worker for each chunk of a batch, the next batch starts as this
 * one ends, and the network is never idle between the two. */
static struct exec_device the_host = {
    .backend = &exec_host_backend, .workers_max = 32, .buffer_pool = &the_host.local_pool};

static void prepare_host(void) {
    link_pool_init(&the_host.memory.rings, EXEC_RING_SLAB, link_pool_map, NULL);
    link_pool_init(&the_host.local_pool, EXEC_LOCAL_SLAB, link_pool_map, NULL);
}

static result host_find(int ordinal, struct exec_device **device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)ordinal;
    pthread_once(&once, prepare_host);
    *device = &the_host;
    return OK;
}

static result host_allocate(size_t size, void **bytes) {
    return posix_memalign(bytes, 4096, size) == 0 ? OK : FAIL_MEMORY();
}

static result host_release(void *bytes) {
    free(bytes);
    return OK;
}

static result host_open(struct exec *exec) {
    struct host_exec *host = (struct host_exec *)exec;
    host->instructions = host_instructions(0);
    host->counters = calloc(exec_counter_count(exec->size), sizeof *host->counters);
    return host->counters ? OK : FAIL_MEMORY();
}

static void host_close(struct exec *exec) {
    free(((struct host_exec *)exec)->counters);
    free(((struct host_exec *)exec)->scratch);
}

const struct exec_backend exec_host_backend = {
    .exec_size = sizeof(struct host_exec),
    .find = host_find,
    .allocate = host_allocate,
    .release = host_release,
    .open = host_open,
    .run = host_run,
    .close = host_close,
};
