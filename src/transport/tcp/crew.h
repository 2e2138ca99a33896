/* The threads that copy TCP's bytes, and the sharing of the work among them. Private to this
 * folder.
 *
 * A job is one socket. It belongs to a worker: number 0 is whoever owns the paths, and the others
 * are threads of a pool. That keeps a socket in one core's cache. But any worker may do any job,
 * and does those of one that is asleep, has lost its core or is deep in a long copy. So no message
 * waits for a thread to wake, and a wake-up that is lost costs only speed. */
#pragma once

#include "transport/transport.h"

/* Each returns whether bytes of a put moved, and is called again until it says that it has
 * finished, whatever the socket shows. One thread at a time calls them. */
struct crew_duties {
    bool (*send)(void *context, bool *finished);
    bool (*receive)(void *context, bool *finished);
};

struct crew_job;

/* While its worker sleeps, a job with an `fd` receives only once that has been seen readable, which
 * is cheaper to keep up and a little slower. NULL if there is no room or no thread. */
struct crew_job *crew_add(uint32_t worker, int fd, const struct crew_duties *duties, void *context,
                          struct transport_thread **load);
void crew_ask_to_send(struct crew_job *job);
/* While all the threads sleep, the owner's lock holds nobody up. So it does its own jobs that have
 * no `fd` by this call, within its turn, which saves a small message a microsecond. Returns what
 * the duty did, or false. */
bool crew_do_if_alone(struct crew_job *job, bool sends);
/* Waits for a duty that is under way, which never blocks. */
void crew_remove(struct crew_job *job);
