/* Groups: calls and inits that are held back until the outermost group ends. */
#include "comm/private.h"

#include <stdlib.h>

struct group {
    uint32_t depth;
    struct base_cause error; /* the first that a call in it has returned */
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

/* The failure of a communicator that has failed or been stopped is no news to its peers. */
static result tell_if_refused(const struct comm_call *calls, uint32_t count, result outcome) {
    bool refused = outcome == ERR_USAGE || outcome == ERR_ARGUMENT;
    for (uint32_t i = 0; i < count && refused; i++)
        refused = calls[i].comm->error == OK && !comm_is_stopped(calls[i].comm);
    for (uint32_t i = 0; i < count && refused; i++)
        (void)comm_tell_refusal(calls[i].comm, outcome);
    return outcome;
}

result comm_submit(const struct comm_call *call) {
    if (!call->count && call->operation < PLAN_SEND)
        return call->event ? exec_record(call->comm->exec, call->event, call->stream) : OK;
    if (group.depth)
        return hold_back(call);
    call->comm->callers++;
    result outcome = tell_if_refused(call, 1, comm_launch(call, 1));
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
    if (outcome != OK && group.depth && group.error.code == OK)
        (void)base_catch(outcome, &group.error);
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

static result run_group(double *microseconds) {
    if (group.error.code != OK) {
        comm_init_jobs_drop(group.init_jobs, group.error.text);
        return group.error.code;
    }
    if (microseconds) {
        *microseconds = comm_predict(group.calls, group.count);
        comm_init_jobs_drop(group.init_jobs, "it only simulated its group");
        return OK;
    }
    return group.count ? comm_launch(group.calls, group.count)
                       : comm_init_jobs_run(group.init_jobs);
}

result comm_group_end(double *microseconds) {
    if (!group.depth)
        return FAIL(ERR_USAGE, "ncclGroupEnd has no ncclGroupStart to match on this thread");
    if (group.depth > 1) {
        group.depth--;
        return OK;
    }
    if (group.error.code == OK)
        (void)comm_group_record(check_mixture());
    group.depth = 0;
    result outcome = tell_if_refused(group.calls, group.count, run_group(microseconds));
    for (uint32_t i = 0; i < group.count; i++)
        group.calls[i].comm->callers--;
    group.error.code = OK;
    group.count = 0;
    group.init_jobs = NULL;
    return outcome;
}
