#include "link/nap.h"

#define SPELL (40 * MILLISECOND)
#define SHORTEST (200 * MICROSECOND)
#define LONGEST (2500 * MICROSECOND)
/* With the library's other threads, an idle process then takes under 3%. */
#define SHARE_OF_A_CORE 0.022

bool link_nap_is_due(const struct link_nap *nap, int64_t now) {
    return !nap->since || now - nap->since >= SPELL;
}

void link_nap_adjust(struct link_nap *nap, int64_t now, int64_t cpu) {
    if (nap->since) {
        double share = (double)(cpu - nap->cpu_before) / (double)(now - nap->since);
        /* One spell may have been stalled, or have had a stray piece of work. */
        double factor = MIN(MAX(share / SHARE_OF_A_CORE, 0.75), 2);
        nap->length = MIN(MAX((int64_t)((double)nap->length * factor), SHORTEST), LONGEST);
    }
    nap->since = now;
    nap->cpu_before = cpu;
}
