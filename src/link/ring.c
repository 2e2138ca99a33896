/* Making a group's rings on first use. */
#include "link/group.h"
#include "link/mr.h"
#include "link/state.h"

/* A ring that the peer's executor uses too. The link has no part in its traffic. */
static result make_direct(struct link_group *group, struct link_member *member, uint32_t channel,
                          bool sends) {
    return link_ring_set_pin(member->ring_sets[sends], channel, group->request.memory,
                             &member->rings[sends][channel]);
}

/* A ring in shared memory that the peer's link copies into. */
static result make_shared_in(struct link_group *group, struct link_member *member,
                             uint32_t channel) {
    TRY(make_direct(group, member, channel, false));
    link_lock();
    link_pair_open_in(link_session_of(member), member->pair, channel,
                      link_ring_set_ring(member->ring_sets[false], channel), NULL);
    link_unlock();
    return OK;
}

static result make_pooled(struct link_group *group, struct link_member *member, uint32_t channel,
                          bool sends) {
    struct link_block **taken = &member->blocks[sends][channel];
    struct link_ring_set *ring_set = member->ring_sets[sends];
    TRY(link_pool_take(&group->request.memory->rings, link_ring_bytes(channel), taken));

    struct link_block *block = *taken;
    memset(block->bytes, 0, LINK_RING_HEAD);
    /* A put begins before its header, and must not carry off what the memory held earlier. */
    for (uint32_t place = 0; sends && place < link_slots(channel); place++)
        memset(block->bytes + link_payload_at(channel, place) - LINK_PAYLOAD_ALIGNMENT, 0,
               LINK_PAYLOAD_ALIGNMENT);
    /* Whatever the path is now, it may be RDMA later. */
    if (!ring_set)
        link_mr_register_ring(member->peer, block);
    link_lock();
    if (sends)
        link_pair_open_out(member->pair, channel, block->bytes, &block->region,
                           ring_set ? (uintptr_t)link_ring_set_ring(ring_set, channel) : 0);
    else
        link_pair_open_in(link_session_of(member), member->pair, channel, block->bytes,
                          &block->region);
    link_unlock();
    member->rings[sends][channel] = block->bytes;
    return OK;
}

result link_group_ring(struct link_group *group, uint32_t peer, enum link_channel channel,
                       bool sends, uint8_t **ring) {
    BASE_ASSERT(!link_lock_is_held());
    struct link_member *member = &group->members[peer];
    if (!member->rings[sends][channel]) {
        if (member->ipc_rings[sends])
            member->rings[sends][channel] =
                member->ipc_rings[sends] + link_cuda_ipc_ring_at(channel);
        else if (member->direct)
            TRY(make_direct(group, member, channel, sends));
        else if (member->ring_sets[false] && !sends)
            TRY(make_shared_in(group, member, channel));
        else
            TRY(make_pooled(group, member, channel, sends));
    }
    *ring = member->rings[sends][channel];
    return OK;
}

bool link_group_can_forward(const struct link_group *group, uint32_t peer,
                            enum link_channel channel, bool sends) {
    return group->members[peer].blocks[sends][channel];
}

uint64_t link_group_ring_bytes(const struct link_group *group) {
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < group->request.size; rank++)
        for (uint32_t ring = 0; ring < 2 * LINK_CHANNELS; ring++)
            if (group->members[rank].rings[ring % 2][ring / 2])
                bytes += link_ring_bytes(ring / 2);
    return bytes;
}

void link_group_traffic(struct link_group *group, uint64_t *plain, uint64_t *sent) {
    *plain = *sent = 0;
    link_lock();
    EACH_MEMBER (member, group) {
        *plain += member->pair->plain_bytes;
        *sent += member->pair->sent_bytes;
    }
    link_unlock();
}
