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
struct tcp_duties {
    bool (*send)(void *context, bool *finished);
    bool (*receive)(void *context, bool *finished);
};

struct tcp_job;

/* While its worker sleeps, a job with an `fd` receives only once that has been seen readable, which
 * is cheaper to keep up and a little slower. `unsent` gets the worker's count of bytes to send,
 * which its jobs keep. NULL if there is no room or no thread. */
struct tcp_job *tcp_pool_add(uint32_t worker, int fd, const struct tcp_duties *duties,
                             void *context, _Atomic int64_t **unsent);
void tcp_pool_ask_to_send(struct tcp_job *job);
/* While all the threads sleep, the owner's lock holds nobody up. So it does its own jobs that have
 * no `fd` by this call, within its turn, which saves a small message a microsecond. Returns what
 * the duty did, or false. */
bool tcp_pool_do_if_alone(struct tcp_job *job, bool sends);
/* Waits for a duty that is under way, which never blocks. */
void tcp_pool_remove(struct tcp_job *job);
