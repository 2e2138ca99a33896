/* Puts from or to memory that the NIC does not know, as when the memlock limit is low.
 *
 * Each end has two small rings of buffers, which are registered with the path. The sender copies
 * such a put into its outgoing ring. It writes one to the receiver's incoming ring, from which the
 * receiver copies it. Both ends take the buffers in turn, so no message names one. */
#include "transport/verbs/path.h"

static uint32_t buffer_at(uint64_t number) {
    return (uint32_t)(number % VERBS_STAGE_BUFFERS) * TRANSPORT_STAGED_MAX;
}

/* The NIC has read a buffer once its request has completed. */
static bool can_copy_out(const struct verbs_path *path) {
    const struct verbs_stage *stage = &path->stage;
    return path->completed >= stage->reading[stage->copied_out % VERBS_STAGE_BUFFERS];
}

/* The peer has emptied a buffer once it has given that message's credit back. */
static bool can_write_in(const struct verbs_path *path) {
    const struct verbs_stage *stage = &path->stage;
    uint64_t emptied = path->queued - path->pads + path->credits - path->peer.depth;
    return emptied >= stage->writing[stage->written % VERBS_STAGE_BUFFERS];
}

bool verbs_stage_has_room(const struct verbs_path *path, bool source, bool target) {
    return (!source || can_copy_out(path)) && (!target || can_write_in(path));
}

const uint8_t *verbs_stage_copy_out(struct verbs_path *path, const struct transport_put *put) {
    struct verbs_stage *stage = &path->stage;
    uint8_t *buffer = stage->out + buffer_at(stage->copied_out);
    stage->reading[stage->copied_out++ % VERBS_STAGE_BUFFERS] = path->queued;
    return memcpy(buffer, put->bytes, put->length);
}

uint64_t verbs_stage_take_target(struct verbs_path *path) {
    struct verbs_stage *stage = &path->stage;
    uint64_t address = path->peer.stage_address + buffer_at(stage->written);
    stage->writing[stage->written++ % VERBS_STAGE_BUFFERS] = path->queued - path->pads;
    return address;
}

void verbs_stage_copy_in(struct verbs_path *path, const struct transport_sink *sink, uint32_t tag,
                         uint32_t length) {
    const uint8_t *buffer = path->stage.in + buffer_at(path->stage.copied_in++);
    uint8_t *place = sink->locate(sink->owner, tag, length);
    if (place)
        memcpy(place, buffer, length);
}
