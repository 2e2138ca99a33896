/* Passing a slot on without the executor, which spares a small call two trips to the GPU at each
 * hop.
 *
 * The executor publishes the outgoing slot early, with its own addend if it has one, and names the
 * incoming slot in the header. The outgoing slot then waits at the head of its stream until that
 * one has arrived. The executor still receives the incoming slot, so every fault is found where it
 * would have been. It frees that slot only when the outgoing one is marked as forwarded. */
#include "link/forward.h"

#include "link/group.h"

static bool has_arrived(const struct link_in *in, uint32_t sequence) {
    int32_t ahead = (int32_t)(sequence - (uint32_t)in->received);
    return ahead < 0 || (ahead < LINK_SLOTS_MAX && in->ahead >> ahead & 1);
}

bool link_forward(void *group, const struct link_out *out, uint32_t channel) {
    const struct link_group *own = group;
    struct link_header *slot = link_header_in(out->ring, channel, out->sent);
    const struct link_in *in = &own->members[slot->source_rank].pair->in[channel];
    if (!has_arrived(in, slot->source_sequence))
        return false;
    /* A slot of another call goes no further. The executor is about to fail on it. */
    bool matches =
        own->request.merge(slot, link_header_in(in->ring, channel, slot->source_sequence));
    if (matches)
        slot->encoding = LINK_PLAIN;
    word_publish(out->ring + link_forwarded_at(link_place(channel, out->sent)),
                 link_lap(channel, out->sent) + 1);
    return matches;
}
