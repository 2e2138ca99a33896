/* From calls to running programs: plan, bind, run. */
#include "comm/private.h"

#include <inttypes.h>

struct plan_buffers comm_call_buffers(const struct comm_call *call) {
    struct plan_call plan = {call->operation, call->root, comm_call_bytes(call), false};
    return plan_call_buffers(&plan, call->comm->size, call->comm->rank);
}

bool comm_call_is_in_place(const struct comm_call *call) {
    struct plan_buffers buffers = comm_call_buffers(call);
    return (uintptr_t)call->input + buffers.output_at == (uintptr_t)call->output + buffers.input_at;
}

static struct plan_call plan_of(const struct comm_call *call) {
    return (struct plan_call){call->operation, call->root, comm_call_bytes(call),
                              comm_call_is_in_place(call)};
}

static result emit(const struct comm_call *call, const struct plan_call *plan) {
    struct comm *comm = call->comm;
    if (!RESERVE(comm->requests, comm->request_capacity, comm->request_count + 1))
        return FAIL_MEMORY();
    comm->has_rooted_calls |=
        call->operation < PLAN_SEND && plan_operation_has_root(call->operation);
    uint32_t lanes_before = comm->schedule.lane_count;
    uint32_t ports_before = comm->schedule.port_count;
    const struct plan_algorithm *algorithm = plan_choose(comm->topology, plan);
    TRY(call->norm.row_bytes
            ? plan_emit_rows(algorithm, comm->topology, plan, call->norm.row_bytes, comm->rank,
                             &comm->schedule)
            : plan_emit(algorithm, comm->topology, plan, comm->rank, &comm->schedule));
    bool is_quantised =
        comm_call_wants_quantising(call) && plan_quantise(algorithm, &comm->schedule, lanes_before);
    if (call->on_collective_rings) {
        for (uint32_t port = ports_before; port < comm->schedule.port_count; port++)
            comm->schedule.ports[port].channel -= LINK_MESSAGE_SMALL - LINK_COLLECTIVE_SMALL;
    }
    comm->requests[comm->request_count++] =
        (struct exec_request){.call = {.signature = comm_signature_of(call),
                                       .input = call->input,
                                       .output = call->output,
                                       .arithmetic = call->arithmetic,
                                       .norm = call->norm},
                              .lane_count = comm->schedule.lane_count - lanes_before,
                              .is_message = call->operation >= PLAN_SEND || call->is_unlogged,
                              .is_quantised = is_quantised,
                              .stream = call->stream};
    return OK;
}

/* A large message takes another ring than a small one, so ends that disagree about a size might
 * never meet. An empty slot therefore announces it on the small ring, with its signature. */
static result add_request(const struct comm_call *call) {
    struct plan_schedule *schedule = &call->comm->schedule;
    const struct plan_schedule before = *schedule;
    struct plan_call plan = plan_of(call);
    TRY(emit(call, &plan));
    if (schedule->port_count == before.port_count ||
        schedule->ports[before.port_count].channel != LINK_MESSAGE_BULK)
        return OK;
    /* Only the planner knows what is large. Take it back, and start again. */
    schedule->lane_count = before.lane_count;
    schedule->step_count = before.step_count;
    schedule->operand_count = before.operand_count;
    schedule->port_count = before.port_count;
    call->comm->request_count--;
    TRY(emit(call, &(struct plan_call){.operation = call->operation, .root = call->root}));
    return emit(call, &plan);
}

static bool is_to_self(const struct comm_call *call, const struct comm *comm,
                       enum plan_operation operation) {
    return call->comm == comm && call->operation == operation && call->root == comm->rank;
}

static const struct comm_call *next_self_receive(const struct comm *comm,
                                                 const struct comm_call *from,
                                                 const struct comm_call *end) {
    while (from < end && !is_to_self(from, comm, PLAN_RECEIVE))
        from++;
    return from;
}

/* A send to oneself and its receive become one copy. */
static result add_self_send(const struct comm_call *send, const struct comm_call *receive) {
    if (comm_call_bytes(send) != comm_call_bytes(receive))
        return FAIL(ERR_USAGE,
                    "rank %u sends itself %" PRIu64 " of %s, and receives %" PRIu64 " of %s",
                    send->root, send->count, exec_type_name(send->arithmetic.type), receive->count,
                    exec_type_name(receive->arithmetic.type));
    struct comm_call copy = *send;
    copy.output = receive->output;
    TRY(add_request(&copy));
    if (receive->stream == send->stream)
        return OK;
    /* This adds no lane, only the receive's stream. */
    copy.input = copy.output;
    copy.stream = receive->stream;
    return add_request(&copy);
}

static result fail_unmatched(const struct comm *comm, const char *call, const char *missing) {
    return FAIL(ERR_USAGE, "rank %u has a %s itself with no matching %s in the same group",
                comm->rank, call, missing);
}

/* Binds those of the calls that are for the first one's communicator. */
static result bind_comm(const struct comm_call *calls, const struct comm_call *end) {
    struct comm *comm = calls->comm;
    const struct comm_call *receive = next_self_receive(comm, calls, end);
    plan_schedule_clear(&comm->schedule);
    comm->request_count = 0;
    for (const struct comm_call *call = calls; call < end; call++) {
        if (call->comm != comm || is_to_self(call, comm, PLAN_RECEIVE))
            continue;
        if (!is_to_self(call, comm, PLAN_SEND)) {
            TRY(add_request(call));
            continue;
        }
        if (receive == end)
            return fail_unmatched(comm, "send to", "receive");
        TRY(add_self_send(call, receive));
        receive = next_self_receive(comm, receive + 1, end);
    }
    if (receive < end)
        return fail_unmatched(comm, "receive from", "send");
    return exec_bind(comm->exec, comm->requests, comm->request_count, &comm->schedule);
}

static bool is_listed(const struct exec *list, const struct exec *wanted) {
    while (list && list != wanted)
        list = list->next;
    return list;
}

void comm_drop_calls(const struct comm_call *calls, uint32_t count, result error) {
    struct base_cause cause;
    (void)base_catch(error, &cause);
    for (uint32_t i = 0; i < count; i++)
        comm_drop_call(calls[i].comm, &cause);
}

result comm_launch_apart(const struct comm_call *calls, uint32_t count) {
    struct exec *list = NULL;
    struct exec **last = &list;
    for (uint32_t i = 0; i < count; i++) {
        struct exec *exec = calls[i].comm->exec;
        if (is_listed(list, exec))
            continue;
        TRY(comm_check(calls[i].comm));
        result bound = bind_comm(&calls[i], calls + count);
        if (bound == ERR_SYSTEM || bound == ERR_CUDA)
            comm_drop_calls(calls, count, bound);
        TRY(bound);
        /* Only a hint: if the group falls asleep just now, the program's start wakes it. */
        if (link_group_is_asleep(exec->links))
            link_group_wake(exec->links);
        comm_count_call(calls[i].comm);
        comm_notice_withdraw(calls[i].comm);
        exec->next = NULL;
        *last = exec;
        last = &exec->next;
    }
    /* Before the kernel, since after it the event would wait for the peers. */
    for (uint32_t i = 0; i < count; i++)
        if (calls[i].event)
            TRY(exec_record(calls[i].comm->exec, calls[i].event, calls[i].stream));
    comm_clock_host_calls(calls, count, true);
    result outcome = exec_run(list);
    comm_clock_host_calls(calls, count, false);
    for (uint32_t i = 0; i < count && outcome == OK; i++) {
        struct comm *comm = calls[i].comm;
        if (!comm->device->is_asynchronous)
            outcome = comm_outcome(comm);
    }
    return outcome;
}

result comm_launch(const struct comm_call *calls, uint32_t count) {
    if (!atomic_load_explicit(&telemetry_tracing, memory_order_relaxed))
        return comm_launch_overlapping(calls, count);
    struct telemetry_span span;
    comm_span_begin(calls, count, &span);
    result outcome = comm_launch_overlapping(calls, count);
    telemetry_span_end(&span);
    return outcome;
}

/* A communicator's collectives run one after another, and its messages beside them. */
static double predict_comm(const struct comm_call *calls, const struct comm_call *end) {
    const struct plan_topology *topology = calls->comm->topology;
    double collectives = 0;
    double messages = 0;
    for (const struct comm_call *call = calls; call < end; call++) {
        if (call->comm != calls->comm)
            continue;
        struct plan_call plan = plan_of(call);
        double time = plan_predict(plan_choose(topology, &plan), topology, &plan);
        if (call->operation < PLAN_SEND)
            collectives += time;
        else
            messages = MAX(messages, time);
    }
    return MAX(collectives, messages);
}

double comm_predict(const struct comm_call *calls, uint32_t count) {
    double longest = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (i > 0 && calls[i].comm == calls[i - 1].comm)
            continue;
        double time = predict_comm(&calls[i], calls + count);
        longest = MAX(longest, time);
    }
    return longest;
}
