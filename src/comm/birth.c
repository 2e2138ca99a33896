/* When and where communicators are made: at once or at a group's end, side by side, and for a
 * non-blocking caller in the background. A birth keeps its communicator and its parent from being
 * freed, since another thread may abort either. */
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
        comm->setback = OK;
}

void comm_pending_end(struct comm *comm, result outcome) {
    if (outcome != OK)
        comm->setback = outcome;
    comm->pending--;
    comm->callers--;
}

result comm_birth_make(const struct comm_order *order, struct comm *parent,
                       struct comm_birth **birth) {
    *birth = calloc(1, sizeof **birth + (parent ? parent->size : 0) * sizeof(uint32_t));
    if (!*birth)
        return FAIL_MEMORY();
    (*birth)->order = *order;
    (*birth)->parent = parent;
    (*birth)->blocking = order->config.blocking;
    if (!parent)
        return OK;
    parent->callers++;
    for (uint32_t rank = 0; rank < parent->size; rank++)
        (*birth)->partners[(*birth)->partner_count++] = rank;
    return OK;
}

static void free_birth(struct comm_birth *birth) {
    if (birth->comm)
        birth->comm->callers--;
    if (birth->parent)
        birth->parent->callers--;
    free(birth);
}

/* Newcomers to a grow are reached only through its rendezvous. */
static void withdraw(struct comm_birth *birth) {
    comm_birth_withdraw(birth);
    if (birth->begun && birth->has_id)
        bootstrap_id_discard(&birth->id);
}

static void drop(struct comm_birth *birth) {
    if (!birth->comm)
        return;
    if (!birth->is_split)
        (void)comm_hand_over(birth->comm, birth->order.handle, NULL);
    comm_retire(birth->comm, base_last_error());
}

static void deliver(struct comm_birth *birth) {
    if (!birth->comm)
        return;
    birth->comm->ready = true;
    if (birth->is_split && !comm_hand_over(birth->parent, birth->order.handle, birth->comm))
        comm_retire(birth->comm, "it aborted the communicator that it was splitting");
}

/* A caller polls the new communicator, if it has the handle, or a parent that is non-blocking. */
static struct comm *polled_child(const struct comm_birth *birth) {
    return birth->is_split ? NULL : birth->comm;
}

static struct comm *polled_parent(const struct comm_birth *birth) {
    return birth->parent && !birth->parent->config.blocking ? birth->parent : NULL;
}

static void end_in_background(struct comm_birth *birth) {
    if (birth->outcome == OK)
        deliver(birth);
    else if (birth->is_split)
        drop(birth);
    else
        comm_stop(birth->comm, base_last_error());
    /* The parent first: a caller that sees the child ready may use both. */
    if (polled_parent(birth))
        comm_pending_end(birth->parent, birth->outcome);
    if (polled_child(birth))
        comm_pending_end(birth->comm, birth->outcome);
    free_birth(birth);
    comm_reap();
}

static void *run_birth(void *argument) {
    struct comm_birth *birth = argument;
    birth->outcome = birth->run(birth);
    if (birth->outcome != OK)
        withdraw(birth);
    if (!birth->blocking)
        end_in_background(birth);
    return NULL;
}

static result run_in_background(struct comm_birth *list) {
    LIST_EACH (birth, list) {
        if (polled_parent(birth))
            comm_pending_begin(birth->parent);
        if (polled_child(birth))
            comm_pending_begin(birth->comm);
    }
    while (list) {
        struct comm_birth *birth = list;
        list = birth->next;
        result started = comm_detach(run_birth, birth);
        if (started != OK) {
            birth->outcome = started;
            withdraw(birth);
            end_in_background(birth);
        }
    }
    return COMM_IN_PROGRESS;
}

static result run_side_by_side(struct comm_birth *list) {
    result outcome = OK;
    LIST_EACH (birth, list->next) {
        result started = base_thread_start("braid-init", run_birth, birth, &birth->thread);
        if (!(birth->threaded = started == OK)) {
            birth->outcome = started;
            withdraw(birth);
        }
    }
    run_birth(list);
    LIST_EACH (birth, list) {
        if (birth->threaded)
            pthread_join(birth->thread, NULL);
        outcome = outcome ? outcome : birth->outcome;
    }
    return outcome;
}

static result begin_all(struct comm_birth *list) {
    comm_reap();
    link_collect();
    result outcome = OK;
    LIST_EACH (birth, list) {
        result begun = birth->begin ? birth->begin(birth) : OK;
        birth->begun = birth->begin;
        outcome = outcome ? outcome : begun;
    }
    return outcome;
}

/* A call that is refused leaves no trace, and can be made again. One that was sound, and failed,
 * counts, and so do the others of its group: their partners are told. */
static bool has_failed_already(const struct comm_birth *list) {
    while (list && list->outcome == OK)
        list = list->next;
    return list;
}

result comm_births_finish(struct comm_birth *list, bool run) {
    if (!list)
        return OK;
    result outcome = run || has_failed_already(list) ? begin_all(list) : OK;
    if (run && outcome == OK && !list->blocking)
        return run_in_background(list);
    if (run && outcome == OK) {
        outcome = run_side_by_side(list);
    } else {
        LIST_EACH (birth, list)
            withdraw(birth);
    }
    while (list) {
        struct comm_birth *birth = list;
        list = birth->next;
        if (run && outcome == OK)
            deliver(birth);
        else
            drop(birth);
        free_birth(birth);
    }
    comm_reap();
    return outcome;
}

result comm_birth_submit(struct comm_birth *birth, struct exec_device *device, uint32_t size,
                         uint32_t rank) {
    result outcome = size ? comm_make(device, size, rank, &birth->order.config, &birth->comm) : OK;
    if (outcome != OK) {
        birth->outcome = outcome;
        if (!comm_group_defer(birth))
            (void)comm_births_finish(birth, false);
        return outcome;
    }
    *birth->order.handle = birth->comm;
    return comm_group_defer(birth) ? OK : comm_births_finish(birth, true);
}
