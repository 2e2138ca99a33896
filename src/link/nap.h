/* How long the progress thread naps while its process is quiet. A replayed graph waits for the
 * nap's end, so it should be short. But waking is many times dearer on some machines than on
 * others. So naps are the shortest that keep the thread within its share of a core. */
#pragma once

#include "base/base.h"

#define LINK_NAP_FIRST (700 * MICROSECOND)

struct link_nap {
    int64_t length;
    int64_t since, cpu_before; /* of the spell that is being measured; `since` is 0 if none is */
};

/* Whether it is time for link_nap_adjust, whose clock takes a system call to read. */
bool link_nap_is_due(const struct link_nap *nap, int64_t now);
/* Ends a spell of naps and begins the next. `cpu` is all the time that the thread has run. */
void link_nap_adjust(struct link_nap *nap, int64_t now, int64_t cpu);

/* The thread has work, whose cost says nothing of naps. */
static inline void link_nap_interrupt(struct link_nap *nap) {
    nap->since = 0;
}
