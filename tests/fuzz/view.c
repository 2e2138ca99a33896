/* The views that a group's ranks greet each other with, and the topology that is made of them. */
#include "link/view.h"
#include "comm/private.h"
#include "fuzz.h"
#include "link/group.h"

enum { RANKS_MAX = 12 };

bool fuzz_view(struct reader *input) {
    uint32_t size = 1U + get_u8(input) % RANKS_MAX;
    size_t length = LINK_VIEW_AT + link_view_bytes(size);
    if (input->left < size * length)
        return false;
    struct link_group *group = calloc(1, sizeof *group + size * sizeof group->members[0]);
    struct link_pair *pairs = calloc(size, sizeof *pairs);
    FUZZ_CHECK(group && pairs);
    group->request.size = size;
    for (uint32_t rank = 0; rank < size; rank++) {
        group->members[rank].pair = &pairs[rank];
        FUZZ_CHECK(queue_push(&pairs[rank].hello, get_view(input, length), length));
    }

    struct comm comm = {.size = size, .links = group};
    bool made = comm_make_topology(&comm) == OK;
    if (made)
        plan_topology_free(comm.topology);
    for (uint32_t rank = 0; rank < size; rank++)
        queue_free(&pairs[rank].hello);
    free(pairs);
    free(group);
    return made;
}

/* Rings of several sizes. */
void fuzz_view_seed(uint32_t number, struct writer *seed) {
    uint32_t size = 2 + number;
    put_u8(seed, (uint8_t)(size - 1));
    for (uint32_t rank = 0; rank < size; rank++) {
        put_bytes(seed, (uint8_t[LINK_VIEW_AT]){0}, LINK_VIEW_AT);
        put_u32(seed, 200000);
        for (uint32_t other = 0; other < size; other++) {
            uint32_t ahead = (other + size - rank) % size;
            put_u8(seed, LINK_RDMA);
            put_u8(seed, false);
            put_u8(seed, (uint8_t)MIN(ahead, size - ahead));
            put_u32(seed, 200000);
        }
        put_bytes(seed, (uint8_t[LINK_RANK_CONFIG_BYTES]){0}, LINK_RANK_CONFIG_BYTES);
    }
}
