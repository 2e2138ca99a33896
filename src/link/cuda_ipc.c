/* Rings in the executors' own memory, for ranks of one host that can reach each other's. Each end
 * offers a ring set for what it receives, and the other says whether it could open it. A direction
 * that gets none uses the arena. */
#include "link/cuda_ipc.h"

#include "link/group.h"
#include "link/state.h"

/* A ring set passes from communicator to communicator under one IPC handle, and is opened only
 * once. */
struct link_ipc_mapping {
    struct link_ipc_mapping *next;
    struct link_memory *memory;
    uint8_t handle[LINK_IPC_HANDLE_BYTES];
    uint8_t *ring_set;
};

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

void link_cuda_ipc_offer(struct link_group *group, struct link_member *member,
                         struct writer *hello) {
    BASE_ASSERT(!link_lock_is_held());
    struct link_memory *memory = group->request.memory;
    uint8_t handle[LINK_IPC_HANDLE_BYTES] = {0};
    if (member->direct && memory->cuda_ipc)
        member->own_ipc_set = memory->cuda_ipc->make(memory, handle);
    put_u8(hello, member->own_ipc_set != NULL);
    put_bytes(hello, handle, sizeof handle);
}

static uint8_t *open_once(struct link_peer *peer, struct link_memory *memory,
                          const uint8_t *handle) {
    LIST_EACH (mapping, peer->ipc_mappings) {
        if (mapping->memory == memory &&
            memcmp(mapping->handle, handle, LINK_IPC_HANDLE_BYTES) == 0)
            return mapping->ring_set;
    }
    struct link_ipc_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return NULL;
    *mapping = (struct link_ipc_mapping){
        peer->ipc_mappings, memory, {0}, memory->cuda_ipc->open(memory, handle, false)};
    memcpy(mapping->handle, handle, LINK_IPC_HANDLE_BYTES);
    peer->ipc_mappings = mapping;
    return mapping->ring_set;
}

void link_cuda_ipc_take(struct link_group *group, struct link_member *member,
                        struct reader *hello) {
    BASE_ASSERT(!link_lock_is_held());
    struct link_memory *memory = group->request.memory;
    bool offered = get_u8(hello);
    const uint8_t *handle = get_view(hello, LINK_IPC_HANDLE_BYTES);
    if (!offered || !handle || !member->direct || !memory->cuda_ipc)
        return;
    base_lock(&opening);
    member->ipc_rings[true] = member->peer->info.node == link_self()->node
                                  ? memory->cuda_ipc->open(memory, handle, true)
                                  : open_once(member->peer, memory, handle);
    base_unlock(&opening);
}

void link_cuda_ipc_settle(struct link_member *member, bool accepted) {
    if (accepted && member->own_ipc_set) {
        member->ipc_rings[false] = member->own_ipc_set->bytes;
        return;
    }
    link_pool_give(member->own_ipc_set);
    member->own_ipc_set = NULL;
}

void link_cuda_ipc_forget(struct link_peer *peer) {
    BASE_ASSERT(!link_lock_is_held());
    while (peer->ipc_mappings) {
        struct link_ipc_mapping *mapping = peer->ipc_mappings;
        peer->ipc_mappings = mapping->next;
        if (mapping->ring_set)
            mapping->memory->cuda_ipc->close(mapping->memory, mapping->ring_set);
        free(mapping);
    }
}
