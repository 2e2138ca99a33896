/* Preloaded into the ranks of a cluster's guests. A rank that spins, or naps only briefly, keeps
 * its guest on a core of the host, which the guest that it waits for needs. */
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/base.h"

/* Threads inherit it. */
__attribute__((constructor)) static void lengthen_naps(void) {
    (void)prctl(PR_SET_TIMERSLACK, (unsigned long)(2 * MILLISECOND));
}

int sched_yield(void) {
    return usleep(500);
}
