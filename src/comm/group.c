/* Groups: calls and inits that are held back until the outermost group ends. */
#include "comm/private.h"

#include <stdlib.h>

struct group {
    uint32_t depth;
    result error;
    struct comm_call *calls;
    uint32_t count, capacity;
    struct comm_init_job *init_jobs;
};

static _Thread_local struct group group;

/* A thread keeps its array of calls from group to group, until it ends. */
static pthread_key_t free_at_thread_exit;

static void free_calls(void *unused) {
    (void)unused;
    free(group.calls);
    group = (struct group){0};
}

static void make_key(void) {
    (void)pthread_key_create(&free_at_thread_exit, free_calls);
}

static result hold_back(const struct comm_call *call) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!group.calls) {
        pthread_once(&once, make_key);
        (void)pthread_setspecific(free_at_thread_exit, &group);
    }
    if (!RESERVE(group.calls, group.capacity, group.count + 1))
        return FAIL_MEMORY();
    group.calls[group.count++] = *call;
    call->comm->callers++;
    return OK;
}

result comm_submit(const struct comm_call *call) {
    if (!call->count && call->operation < PLAN_SEND)
        return call->event ? exec_record(call->comm->exec, call->event, call->stream) : OK;
    if (group.depth)
        return hold_back(call);
    call->comm->callers++;
    result outcome = comm_launch(call, 1);
    call->comm->callers--;
    return outcome;
}

bool comm_group_defer(struct comm_init_job *job) {
    if (!group.depth)
        return false;
    struct comm_init_job **last = &group.init_jobs;
    while (*last)
        last = &(*last)->next;
    *last = job;
    return true;
}

void comm_group_start(void) {
    group.depth++;
}

result comm_group_record(result outcome) {
    if (group.depth && group.error == OK)
        group.error = outcome;
    return outcome;
}

static result check_mixture(void) {
    bool modes[2] = {false, false};
    if (group.init_jobs && group.count)
        return FAIL(ERR_USAGE, "one group cannot both make communicators and communicate");
    LIST_EACH (job, group.init_jobs)
        modes[job->blocking] = true;
    for (uint32_t i = 0; i < group.count; i++)
        modes[group.calls[i].comm->config.blocking] = true;
    if (modes[false] && modes[true])
        return FAIL(ERR_USAGE, "one group cannot mix blocking and non-blocking communicators");
    return OK;
}

result comm_group_end(double *microseconds) {
    if (!group.depth)
        return FAIL(ERR_USAGE, "ncclGroupEnd has no ncclGroupStart to match on this thread");
    if (--group.depth)
        return OK;
    result outcome = group.error ? group.error : check_mixture();
    bool launch = outcome == OK && !microseconds;
    if (launch && group.count)
        outcome = comm_launch(group.calls, group.count);
    else if (outcome == OK && microseconds)
        *microseconds = comm_predict(group.calls, group.count);
    result initialized = comm_init_jobs_finish(group.init_jobs, launch);
    for (uint32_t i = 0; i < group.count; i++)
        group.calls[i].comm->callers--;
    group.error = OK;
    group.count = 0;
    group.init_jobs = NULL;
    return outcome ? outcome : initialized;
}
