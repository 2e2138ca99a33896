/* The processes below this one, which must be a subreaper. A process group would miss those that
 * start a session, as Ray's and torchrun's workers do; a subreaper inherits even the orphans. */
#pragma once

#include "util/array.h"

struct pids ARRAY_OF(pid_t);
struct pids descendants_list(void);
void descendants_signal(int number);
/* Ends them all: by SIGTERM, and by SIGKILL after `grace`. */
void descendants_end(int64_t grace);

/* The names of any process's threads, which anyone may read. */
struct texts process_thread_names(pid_t pid);
