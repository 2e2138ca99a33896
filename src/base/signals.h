/* Keeping out of the way of the application's signals. Any thread may call. */
#pragma once

#include <signal.h>

#include "base/base.h"

/* Blocks all but the signals of faults, which keep the state that they have. */
void base_signals_block(sigset_t *before);

/* For a short lock that an exit handler needs. A signal handler that calls exit() then never finds
 * it held by its own thread. The first returns the mask that the second restores. */
sigset_t base_lock_masked(pthread_mutex_t *lock);
void base_unlock_masked(pthread_mutex_t *lock, const sigset_t *mask);

/* write(), but a pipe with no reader or a file at `ulimit -f` gives only an error, and no signal.
 */
ssize_t base_write_quietly(int fd, const void *bytes, size_t size);
