/* Buffers that overlap, within a call or across the calls of a group.
 *
 * A schedule allows only NCCL's in-place forms, and a group's calls run all at once. Any other
 * overlap would give data that depends on the size and the timing. So:
 *
 *   - A group of one communicator's collectives on one stream runs them one after another.
 *   - Otherwise an input that is written over is copied aside first, and an output that covers an
 *     earlier one is made aside and copied into place afterwards.
 *   - A call that reads an earlier call's output, other than a send after a receive, is refused. It
 *     wants that result, and to hold it back could deadlock the group. */
#include "comm/private.h"

#include <stdlib.h>

enum { ASIDE_ALIGNMENT = 256, FEW_CALLS = 8 };

enum role { INPUT, OUTPUT, RESIDUAL, WEIGHT, SCALAR, ROLES };

struct span {
    uintptr_t start, end;
    const struct comm_call *call;
    enum role role;
    uint32_t next_written; /* the index of the next span that is written */
    /* If the span is to go aside: the call that it overlaps, and where it goes. */
    const struct comm_call *rival;
    uint8_t *aside;
};

struct overlaps {
    const struct comm_call *calls;
    uint32_t count;
    struct span *spans; /* by address */
    uint32_t span_count;
    bool any, wants_turns;
};

static bool is_written(const struct span *span) {
    return span->role == OUTPUT || span->role == RESIDUAL;
}

static bool is_message(const struct comm_call *call) {
    return call->operation >= PLAN_SEND;
}

static void add_span(struct overlaps *found, const struct comm_call *call, enum role role,
                     const void *start, uint64_t bytes) {
    if (start && bytes)
        found->spans[found->span_count++] = (struct span){
            .start = (uintptr_t)start, .end = (uintptr_t)start + bytes, .call = call, .role = role};
}

static void add_spans(struct overlaps *found, const struct comm_call *call) {
    struct plan_buffers buffers = comm_call_buffers(call);
    add_span(found, call, INPUT, call->input, buffers.input);
    add_span(found, call, OUTPUT, call->output, buffers.output);
    add_span(found, call, RESIDUAL, call->norm.residual, buffers.output);
    add_span(found, call, WEIGHT, call->norm.weight, call->norm.row_bytes);
    add_span(found, call, SCALAR, call->arithmetic.scale_at, exec_type_size(call->arithmetic.type));
}

static int by_start(const void *left, const void *right) {
    const struct span *a = left;
    const struct span *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

static int by_call(const void *left, const void *right) {
    const struct span *a = left;
    const struct span *b = right;
    return (a->call > b->call) - (a->call < b->call);
}

/* One thread may drive several ranks of the communicator. Calls on several streams stay together,
 * so that their captures are checked. */
static bool can_take_turns(const struct overlaps *found) {
    const struct comm *first = found->calls->comm;
    for (const struct comm_call *call = found->calls; call < found->calls + found->count; call++)
        if (is_message(call) || (call->comm == first && call->stream != found->calls->stream) ||
            memcmp(call->comm->secret, first->secret, sizeof first->secret) != 0)
            return false;
    return true;
}

static void describe(const struct overlaps *found, const struct span *span, char *text) {
    static const char *const roles[ROLES] = {"sendbuff", "recvbuff", "residual", "weight",
                                             "scalar"};
    base_format(text, BASE_TEXT_MAX, "%s's %s (", plan_operation_name(span->call->operation),
                roles[span->role]);
    if (found->count > 1)
        base_append(text, BASE_TEXT_MAX, "call %td of the group, ", span->call - found->calls + 1);
    base_append(text, BASE_TEXT_MAX, "%zu bytes at %#zx)", span->end - span->start, span->start);
}

static result refuse(const struct overlaps *found, const struct span *earlier,
                     const struct span *later) {
    char spans[2][BASE_TEXT_MAX];
    describe(found, earlier, spans[0]);
    describe(found, later, spans[1]);
    return FAIL(ERR_USAGE, "rank %u: %s overlaps %s; %s", later->call->comm->rank, spans[1],
                spans[0],
                earlier->call == later->call
                    ? "they must be apart"
                    : "a group's calls run at once, so put these two in separate groups");
}

/* For two spans that overlap, of which at least one is written. */
static result resolve(struct overlaps *found, struct span *earlier, struct span *later) {
    bool is_one_call = earlier->call == later->call;
    bool is_plain = earlier->role <= OUTPUT && later->role <= OUTPUT;
    if (is_one_call && is_plain && comm_call_is_in_place(later->call))
        return OK;
    found->any = true;
    if (earlier->call->comm != later->call->comm)
        return refuse(found, earlier, later);
    if (!is_one_call && (found->wants_turns || can_take_turns(found))) {
        found->wants_turns = true;
        return OK;
    }
    bool is_exchange = is_message(earlier->call) && is_message(later->call);
    if (!is_plain || (later->role == INPUT && !is_one_call && !is_exchange))
        return refuse(found, earlier, later);
    if (earlier->role == INPUT)
        earlier->rival = later->call;
    else
        later->rival = earlier->call;
    return OK;
}

/* Spans that are only read are never compared, since a group may send one buffer many times. */
static result find_overlaps(struct overlaps *found) {
    struct span *spans = found->spans;
    for (uint32_t i = 0; i < found->count; i++)
        add_spans(found, &found->calls[i]);
    qsort(spans, found->span_count, sizeof *spans, by_start);
    for (uint32_t i = found->span_count, next = i; i-- > 0;) {
        spans[i].next_written = next;
        next = is_written(&spans[i]) ? i : next;
    }
    for (uint32_t i = 0; i < found->span_count; i++) {
        for (uint32_t j = i;;) {
            j = is_written(&spans[i]) ? j + 1 : spans[j].next_written;
            if (j == found->span_count || spans[j].start >= spans[i].end)
                break;
            bool in_order = spans[i].call <= spans[j].call;
            TRY(resolve(found, &spans[in_order ? i : j], &spans[in_order ? j : i]));
        }
    }
    return OK;
}

static size_t room_for(const struct span *span) {
    return span->rival ? ROUND_UP(span->end - span->start, ASIDE_ALIGNMENT) : 0;
}

/* Finds room for all of one communicator's spans. Its kernels run one at a time, so every group
 * can have the same memory. */
static result place_aside(struct overlaps *found, struct comm *comm) {
    struct span *end = found->spans + found->span_count;
    size_t size = 0;
    uint8_t *room;
    for (const struct span *span = found->spans; span < end; span++)
        size += span->call->comm == comm ? room_for(span) : 0;
    result outcome = exec_spare_memory(comm->exec, size, &room);
    if (outcome != OK) {
        comm_drop_calls(found->calls, found->count, outcome);
        return outcome;
    }
    for (struct span *span = found->spans; span < end; span++) {
        if (span->call->comm != comm || !span->rival)
            continue;
        span->aside = room;
        room += room_for(span);
    }
    return OK;
}

/* As a message to oneself, on the streams of both calls. */
static result copy(const struct span *span) {
    const struct comm_call *call = span->call;
    struct comm_call ends[2] = {{.comm = call->comm,
                                 .operation = PLAN_SEND,
                                 .root = call->comm->rank,
                                 .count = span->end - span->start,
                                 .input = span->role == INPUT ? call->input : span->aside,
                                 .arithmetic.type = EXEC_UINT8,
                                 .stream = call->stream}};
    ends[1] = ends[0];
    ends[1].operation = PLAN_RECEIVE;
    ends[1].output = span->role == INPUT ? span->aside : call->output;
    ends[1].stream = span->rival->stream;
    return comm_launch_apart(ends, COUNT_OF(ends));
}

/* `moved` is a copy of the calls. */
static result launch_aside(struct overlaps *found, struct comm_call *moved) {
    struct span *end = found->spans + found->span_count;
    qsort(found->spans, found->span_count, sizeof *found->spans, by_call);
    for (const struct span *span = found->spans; span < end; span++) {
        if (span->rival && !span->aside)
            TRY(place_aside(found, span->call->comm));
        if (span->rival && span->role == INPUT) {
            TRY(copy(span));
            moved[span->call - found->calls].input = span->aside;
        } else if (span->rival) {
            moved[span->call - found->calls].output = span->aside;
        }
    }
    TRY(comm_launch_apart(moved, found->count));
    for (const struct span *span = found->spans; span < end; span++)
        if (span->rival && span->role == OUTPUT)
            TRY(copy(span));
    return OK;
}

/* Each turn has the next call of every rank that this thread drives. `left` is a copy of the calls,
 * with room for two more. */
static result launch_in_turns(const struct overlaps *found, struct comm_call *left) {
    struct comm_call *calls = left + found->count;
    struct comm_call *moved = calls + found->count;
    for (uint32_t count = found->count; count;) {
        struct overlaps turn = {.calls = calls, .spans = found->spans};
        uint32_t kept = 0;
        for (uint32_t i = 0; i < count; i++) {
            bool has_had_one = false;
            for (uint32_t j = 0; j < turn.count; j++)
                has_had_one |= calls[j].comm == left[i].comm;
            *(has_had_one ? &left[kept++] : &calls[turn.count++]) = left[i];
        }
        memcpy(moved, calls, turn.count * sizeof *calls);
        TRY(find_overlaps(&turn));
        TRY(launch_aside(&turn, moved));
        count = kept;
    }
    return OK;
}

static result fail_for_memory(const struct overlaps *found) {
    result error = FAIL_MEMORY();
    comm_drop_calls(found->calls, found->count, error);
    return error;
}

static result launch(struct overlaps *found) {
    TRY(find_overlaps(found));
    if (!found->any)
        return comm_launch_apart(found->calls, found->count);
    struct comm_call *copies = calloc(3 * (size_t)found->count, sizeof *copies);
    if (!copies)
        return fail_for_memory(found);
    memcpy(copies, found->calls, found->count * sizeof *copies);
    result outcome =
        found->wants_turns ? launch_in_turns(found, copies) : launch_aside(found, copies);
    free(copies);
    return outcome;
}

/* Most calls come alone, and are spared the search. */
static bool is_plainly_apart(const struct comm_call *call) {
    struct plan_buffers buffers = comm_call_buffers(call);
    uintptr_t input = (uintptr_t)call->input;
    uintptr_t output = (uintptr_t)call->output;
    return !call->norm.row_bytes && !call->arithmetic.scale_at &&
           (input + buffers.input <= output || output + buffers.output <= input ||
            comm_call_is_in_place(call));
}

result comm_launch_overlapping(const struct comm_call *calls, uint32_t count) {
    if (count == 1 && is_plainly_apart(calls))
        return comm_launch_apart(calls, count);
    struct span few[FEW_CALLS * ROLES];
    struct overlaps found = {.calls = calls, .count = count, .spans = few};
    if (count > FEW_CALLS)
        found.spans = malloc((size_t)count * ROLES * sizeof *few);
    if (!found.spans)
        return fail_for_memory(&found);
    result outcome = launch(&found);
    if (found.spans != few)
        free(found.spans);
    return outcome;
}
