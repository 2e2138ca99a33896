/* The bound on an init in which a rank has met the others, lives, and goes no further. It has a
 * program to itself, since it sleeps for ten timeouts. */
#include <stdlib.h>

#include "comm/private.h"
#include "support/call.h"

/* Rank 0 opens its side to rank 1, and then waits for memory before it has got to rank 2. */
RANKS_TEST(a_rank_that_stalls_after_the_rendezvous_is_given_up_and_named, 3, OVER_TCP) {
    pthread_mutex_t *memory = &((struct comm *)self->comm)->device->memory.rings.lock;
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = self->rank > 0;
    setenv("BRAID_TIMEOUT", "1", true);
    setenv("BRAID_PATIENCE", "1", true);
    ncclUniqueId id = rank_share_id(self, 0);
    if (self->rank == 0)
        pthread_mutex_lock(memory);
    ncclResult_t got = ncclCommInitRankConfig(&comm, 3, id, self->rank, &config);
    if (self->rank > 0) {
        REFUSED(got, ncclRemoteError, "cannot connect to rank 0 (host host0");
        REFUSED(got, ncclRemoteError, "it met the others and went no further");
    }
    job_barrier();
    if (self->rank > 0)
        return;
    pthread_mutex_unlock(memory);
    REFUSED(rank_settle(comm, got), ncclRemoteError, "went no further");
    NCCL(ncclCommAbort(comm));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_that_stalls_after_the_rendezvous_is_given_up_and_named),
    };
    return RUN_TESTS(tests, argc, argv);
}
