/* A bounded queue of records, with a thread that writes them in order. Output can block for ever,
 * on a pipe that nobody reads or a file server that is down, and a rank that waited for it would
 * stop its heartbeats. Any thread may call.
 *
 * Until a spool is started, and in a forked child, its caller writes each record itself: such a
 * process has no links to hold up. */
#pragma once

#include "base/queue.h"

/* How many bytes may wait, beside those that the thread has taken. */
enum { BASE_SPOOL_BYTES = 256 << 10 };

/* Static storage. Set the first three fields, and zero the rest. */
struct base_spool {
    const char *thread_name;
    void (*write)(const uint8_t *record, size_t size);
    /* Called at the place in the order where records found no room. May be NULL. */
    void (*report_drops)(uint64_t count);

    struct base_spool *next;
    atomic_bool started;
    pthread_mutex_t lock; /* never held across I/O, and no lock is taken after it */
    pthread_cond_t has_work, has_written;
    struct queue records;    /* each a uint32_t size, and then its bytes */
    uint64_t dropped;        /* since the last of `records` */
    uint64_t added, written; /* counts of records, with those that were dropped */
    bool stalled;            /* a flush has timed out, and the thread has finished nothing since */
};

/* Does nothing the second time. Calls for one spool must not overlap. */
result base_spool_start(struct base_spool *spool);
/* Copies the record, or drops it if the spool is full. Never waits for a started spool. */
void base_spool_add(struct base_spool *spool, const void *record, size_t size);
/* base_flush for one spool. */
void base_spool_flush(struct base_spool *spool);
/* Flushes every spool, with more patience, and calls _exit. In a non-blocking section another
 * thread does so, and this returns. */
void base_spool_exit(int status);
