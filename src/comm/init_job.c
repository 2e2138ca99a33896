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
    if (!comm->pending++)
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
    if (job->parent)
        job->parent->callers--;
    free(job);
}

/* Newcomers to a grow are reached only through its rendezvous. */
static void cancel(struct comm_init_job *job) {
    comm_init_cancel(job);
    if (job->begun && job->has_id)
        bootstrap_id_discard(&job->id);
}

static void drop(struct comm_init_job *job) {
    if (!job->comm)
        return;
    if (!job->is_split)
        (void)comm_hand_over(job->comm, job->target.handle, NULL);
    comm_release(job->comm, base_last_error());
}

static void deliver(struct comm_init_job *job) {
    if (!job->comm)
        return;
    job->comm->ready = true;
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
    if (job->outcome == OK)
        deliver(job);
    else if (job->is_split)
        drop(job);
    else
        comm_stop(job->comm, base_last_error());
    /* The parent first: a caller that sees the child ready may use both. */
    if (polled_parent(job))
        comm_pending_end(job->parent, job->outcome);
    if (polled_child(job))
        comm_pending_end(job->comm, job->outcome);
    free_job(job);
    comm_reap();
}

static void *run_job(void *argument) {
    struct comm_init_job *job = argument;
    job->outcome = job->run(job);
    if (job->outcome != OK)
        cancel(job);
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
        result started = comm_detach(run_job, job);
        if (started != OK) {
            job->outcome = started;
            cancel(job);
            end_in_background(job);
        }
    }
    return COMM_IN_PROGRESS;
}

static result run_in_parallel(struct comm_init_job *list) {
    result outcome = OK;
    LIST_EACH (job, list->next) {
        result started = base_thread_start("braid-init", run_job, job, &job->thread);
        if (!(job->threaded = started == OK)) {
            job->outcome = started;
            cancel(job);
        }
    }
    run_job(list);
    LIST_EACH (job, list) {
        if (job->threaded)
            pthread_join(job->thread, NULL);
        outcome = outcome ? outcome : job->outcome;
    }
    return outcome;
}

static result begin_all(struct comm_init_job *list) {
    comm_reap();
    link_collect();
    result outcome = OK;
    LIST_EACH (job, list) {
        result begun = job->begin ? job->begin(job) : OK;
        job->begun = job->begin;
        outcome = outcome ? outcome : begun;
    }
    return outcome;
}

/* A call that is refused leaves no trace, and can be made again. One that was sound, and failed,
 * counts, and so do the others of its group: their partners are told. */
static bool has_failed_already(const struct comm_init_job *list) {
    while (list && list->outcome == OK)
        list = list->next;
    return list;
}

result comm_init_jobs_finish(struct comm_init_job *list, bool run) {
    if (!list)
        return OK;
    result outcome = run || has_failed_already(list) ? begin_all(list) : OK;
    if (run && outcome == OK && !list->blocking)
        return run_in_background(list);
    if (run && outcome == OK) {
        outcome = run_in_parallel(list);
    } else {
        LIST_EACH (job, list)
            cancel(job);
    }
    while (list) {
        struct comm_init_job *job = list;
        list = job->next;
        if (run && outcome == OK)
            deliver(job);
        else
            drop(job);
        free_job(job);
    }
    comm_reap();
    return outcome;
}

result comm_init_job_submit(struct comm_init_job *job, struct exec_device *device, uint32_t size,
                            uint32_t rank) {
    result outcome = size ? comm_make(device, size, rank, &job->target.config, &job->comm) : OK;
    if (outcome != OK) {
        job->outcome = outcome;
        if (!comm_group_defer(job))
            (void)comm_init_jobs_finish(job, false);
        return outcome;
    }
    *job->target.handle = job->comm;
    return comm_group_defer(job) ? OK : comm_init_jobs_finish(job, true);
}
