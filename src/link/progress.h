/* Turning the sessions. Private to this layer, and called without the lock. */
#pragma once

#include "base/base.h"

/* The progress thread. */
void *link_progress_run(void *unused);
/* For TCP's workers. Turns the sessions once, unless another thread has the lock. */
void link_progress_try(void);
/* Turns the sessions until `done`, which is called with the lock held. False after `deadline`. */
bool link_await(bool (*done)(void *context), void *context, int64_t deadline);
