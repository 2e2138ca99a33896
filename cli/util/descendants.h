/* The processes below this one, which must be a subreaper. A process group would miss those that
 * start a session, as Ray's and torchrun's workers do; a subreaper inherits even the orphans. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

void descendants_walk(void (*visit)(pid_t pid, void *context), void *context);
void descendants_signal(int number);
/* Ends them all: by SIGTERM, and by SIGKILL after `grace`. */
void descendants_end(int64_t grace);
