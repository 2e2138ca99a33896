/* The threads that seal and open large messages, since one core's cipher does not fill 10 Gb/s both
 * ways. They touch no socket and sleep while they have no task, so a sealed path that only stands
 * by costs the fabric nothing. Private to this folder. */
#pragma once

#include "base/base.h"

/* Its owner sets `run`, and leaves the task alone from its start until it is finished. */
struct tcp_cipher_task {
    void (*run)(struct tcp_cipher_task *task);
    atomic_bool done;
    int64_t overdue_at;
    /* Under the pool's lock. */
    struct tcp_cipher_task *next;
    atomic_bool waiting;
};

/* Starts the threads, unless that has been done. Without any, owners run their own tasks. */
void tcp_cipher_pool_start(void);
void tcp_cipher_pool_stop(void);
/* A task of few bytes is run at once. */
void tcp_cipher_task_start(struct tcp_cipher_task *task, uint32_t bytes);
/* Whether it is finished. One that no thread has taken in good time is run here. */
bool tcp_cipher_task_finish(struct tcp_cipher_task *task);
/* Withdraws it, or waits for the thread that is running it, which never blocks. */
void tcp_cipher_task_cancel(struct tcp_cipher_task *task);
