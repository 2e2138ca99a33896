/* When and where communicators are made: at once or at a group's end, side by side, and for a
 * non-blocking caller in the background. An init job keeps its communicator and its parent from
 * being freed, since another thread may abort either. */
#include "comm/private.h"

#include <stdlib.h>

result comm_detach(void *(*run)(void *), void *argument) {
    pthread_t thread;
    TRY(base_thread_start("braid-init", run, argument, &thread));
    pthread_detach(thread);
    return OK;
}

void comm_pending_begin(struct comm *comm) {
    comm->callers++;
    if (atomic_fetch_add(&comm->pending, 1) == 0)
        comm->async_error = OK;
}

void comm_pending_end(struct comm *comm, result outcome) {
    if (outcome != OK)
        comm->async_error = outcome;
    comm->pending--;
    comm->callers--;
}

result comm_init_job_make(const struct comm_target *target, struct comm *parent,
                          struct comm_init_job **job) {
    *job = calloc(1, sizeof **job + (parent ? parent->size : 0) * sizeof(uint32_t));
    if (!*job)
        return FAIL_MEMORY();
    (*job)->target = *target;
    (*job)->parent = parent;
    (*job)->blocking = target->config.blocking;
    if (!parent)
        return OK;
    parent->callers++;
    for (uint32_t rank = 0; rank < parent->size; rank++)
        (*job)->partners[(*job)->partner_count++] = rank;
    return OK;
}

static void free_job(struct comm_init_job *job) {
    if (job->comm)
        job->comm->callers--;
    if (job->parent) {
        comm_inbox_forget(job);
        job->parent->callers--;
    }
    free(job);
}

/* Newcomers to a grow are reached only through its rendezvous. So are the other ranks of an init,
 * and that sees an abort by itself only if this rank had come. */
static void cancel(struct comm_init_job *job, const char *cause) {
    comm_init_cancel(job, cause);
    if (job->begun && job->has_id)
        bootstrap_id_fail(&job->id, cause, false);
    else if (!job->parent && job->comm && comm_is_destroyed(job->comm))
        bootstrap_id_fail(&job->id, cause, true);
}

static void drop(struct comm_init_job *job, const char *cause) {
    if (!job->comm)
        return;
    if (!job->is_split)
        (void)comm_hand_over(job->comm, job->target.handle, NULL);
    comm_release(job->comm, cause);
}

static void deliver(struct comm_init_job *job) {
    if (!job->comm)
        return;
    /* Refused if another thread has aborted it. */
    (void)comm_state_apply(&job->comm->state, COMM_ON_INIT_DONE, NULL);
    if (job->is_split && !comm_hand_over(job->parent, job->target.handle, job->comm))
        comm_release(job->comm, "it aborted the communicator that it was splitting");
}

/* A caller polls the new communicator, if it has the handle, or a parent that is non-blocking. */
static struct comm *polled_child(const struct comm_init_job *job) {
    return job->is_split ? NULL : job->comm;
}

static struct comm *polled_parent(const struct comm_init_job *job) {
    return job->parent && !job->parent->config.blocking ? job->parent : NULL;
}

static void end_in_background(struct comm_init_job *job) {
    if (job->error.code == OK)
        deliver(job);
    else if (job->is_split)
        drop(job, job->error.text);
    else
        (void)comm_stop(job->comm, COMM_ON_INIT_ERROR, job->error.text);
    /* The parent first: a caller that sees the child ready may use both. */
    if (polled_parent(job))
        comm_pending_end(job->parent, job->error.code);
    if (polled_child(job))
        comm_pending_end(job->comm, job->error.code);
    free_job(job);
    comm_reap();
}

static void *run_job(void *argument) {
    struct comm_init_job *job = argument;
    if (base_catch(job->run(job), &job->error) != OK) {
        /* A failure in the self-test is found by the watchdog, which leaves its text in `why`. */
        if (job->comm && job->comm->error == job->error.code)
            base_format(job->error.text, sizeof job->error.text, "%s", job->comm->why);
        cancel(job, job->error.text);
    }
    if (!job->blocking)
        end_in_background(job);
    return NULL;
}

static result run_in_background(struct comm_init_job *list) {
    LIST_EACH (job, list) {
        if (polled_parent(job))
            comm_pending_begin(job->parent);
        if (polled_child(job))
            comm_pending_begin(job->comm);
    }
    while (list) {
        struct comm_init_job *job = list;
        list = job->next;
        /* Once the thread has started, the job is that thread's. */
        struct base_cause error;
        if (base_catch(comm_detach(run_job, job), &error) != OK) {
            job->error = error;
            cancel(job, error.text);
            end_in_background(job);
        }
    }
    return COMM_IN_PROGRESS;
}

static void run_in_parallel(struct comm_init_job *list) {
    LIST_EACH (job, list->next) {
        result started = base_thread_start("braid-init", run_job, job, &job->thread);
        job->threaded = started == OK;
        if (!job->threaded) {
            (void)base_catch(started, &job->error);
            cancel(job, job->error.text);
        }
    }
    run_job(list);
    LIST_EACH (job, list) {
        if (job->threaded)
            pthread_join(job->thread, NULL);
    }
}

static void begin_all(struct comm_init_job *list) {
    comm_reap();
    link_collect();
    LIST_EACH (job, list) {
        if (!job->begin)
            continue;
        result outcome = job->begin(job);
        job->begun = true;
        if (job->error.code == OK)
            (void)base_catch(outcome, &job->error);
    }
}

/* NULL if no job has failed. */
static const struct base_cause *first_error(const struct comm_init_job *list) {
    LIST_EACH (job, list) {
        if (job->error.code != OK)
            return &job->error;
    }
    return NULL;
}

static void free_all(struct comm_init_job *list) {
    while (list) {
        struct comm_init_job *job = list;
        list = job->next;
        free_job(job);
    }
    comm_reap();
}

/* `cause` is for the jobs that have no error of their own. */
static const char *cause_for(const struct comm_init_job *job, const char *cause) {
    return job->error.code != OK ? job->error.text : cause;
}

static void cancel_all(struct comm_init_job *list, const char *cause) {
    LIST_EACH (job, list)
        cancel(job, cause_for(job, cause));
}

static void drop_all(struct comm_init_job *list, const char *cause) {
    LIST_EACH (job, list)
        drop(job, cause_for(job, cause));
}

result comm_init_jobs_run(struct comm_init_job *list) {
    if (!list)
        return OK;
    begin_all(list);
    if (first_error(list))
        cancel_all(list, first_error(list)->text);
    else if (list->blocking)
        run_in_parallel(list);
    else
        return run_in_background(list);

    const struct base_cause *error = first_error(list);
    result outcome = error ? error->code : OK;
    if (error) {
        drop_all(list, error->text);
    } else {
        LIST_EACH (job, list)
            deliver(job);
    }
    free_all(list);
    return outcome;
}

void comm_init_jobs_drop(struct comm_init_job *list, const char *cause) {
    if (!list)
        return;
    /* A refused call leaves no trace, and can be made again. A valid call that has failed takes its
     * place in the order of calls, as do the others of its group, and their partners are told. */
    if (first_error(list))
        begin_all(list);
    cancel_all(list, cause);
    drop_all(list, cause);
    free_all(list);
}

result comm_init_job_submit(struct comm_init_job *job, struct exec_device *device, uint32_t size,
                            uint32_t rank) {
    result outcome = size ? comm_make(device, size, rank, &job->target.config, &job->comm) : OK;
    if (base_catch(outcome, &job->error) != OK) {
        if (!comm_group_defer(job))
            comm_init_jobs_drop(job, job->error.text);
        return outcome;
    }
    *job->target.handle = job->comm;
    return comm_group_defer(job) ? OK : comm_init_jobs_run(job);
}
