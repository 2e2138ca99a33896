/* The id that each communicator has made for its next grow. NCCL tells the other members when it
 * makes one, so no member has to pass it to ncclCommGrow, and under PyTorch none does. */
#include <stdlib.h>

#include "nccl/entry.h"

struct kept_id {
    const struct comm *comm;
    ncclUniqueId id;
    struct kept_id *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kept_id *kept_ids;

result entry_grow_id_keep(const struct comm *comm, const ncclUniqueId *id) {
    entry_grow_id_forget(comm);
    struct kept_id *kept = malloc(sizeof *kept);
    if (!kept)
        return FAIL_MEMORY();
    pthread_mutex_lock(&lock);
    *kept = (struct kept_id){comm, *id, kept_ids};
    kept_ids = kept;
    pthread_mutex_unlock(&lock);
    return OK;
}

bool entry_grow_id_take(const struct comm *comm, ncclUniqueId *id) {
    pthread_mutex_lock(&lock);
    struct kept_id **link = &kept_ids;
    while (*link && (*link)->comm != comm)
        link = &(*link)->next;
    struct kept_id *kept = *link;
    if (kept)
        *link = kept->next;
    pthread_mutex_unlock(&lock);
    if (!kept)
        return false;
    *id = kept->id;
    free(kept);
    return true;
}

void entry_grow_id_forget(const struct comm *comm) {
    ncclUniqueId unused;
    (void)entry_grow_id_take(comm, &unused);
}
