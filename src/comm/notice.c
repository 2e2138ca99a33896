/* Notices: why a rank's peers may wait for it in vain.
 *
 * A rank whose call was refused may correct it and call again, as on NCCL, however much later. So a
 * notice fails nothing. A peer that waits warns of it, and gives it with the error if the rank then
 * leaves. The rank's next call withdraws it. */
#include "comm/watchdog.h"

#include <stdlib.h>

static void send_locked(struct comm *comm, const bool *to, const char *text) {
    uint8_t bytes[8 + COMM_NOTICE_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, COMM_OOB_NOTICE);
    put_text(&message, text);
    for (uint32_t peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank && (!to || to[peer]))
            link_group_send_oob_locked(comm->links, peer, &message);
}

void comm_notice_send(struct comm *comm, const bool *to, const char *text) {
    char cut[COMM_NOTICE_MAX];
    base_format(cut, sizeof cut, "%s", text);
    link_lock();
    send_locked(comm, to, cut);
    link_unlock();
    comm->notice_hash = cut[0] ? comm_hash_bytes(cut, strlen(cut)) : 0;
}

result comm_tell_refusal(struct comm *comm, result error) {
    struct base_cause cause;
    char text[COMM_NOTICE_MAX];
    enum comm_state state = comm->state;
    if (comm->pending || state < COMM_READY || state >= COMM_INIT_FAILED)
        return error;
    (void)base_catch(error, &cause);
    base_format(text, sizeof text, "rank %u's last call was refused: %s", comm->rank, cause.text);
    /* A program may repeat one mistake in a loop. */
    if (comm_hash_bytes(text, strlen(text)) != comm->notice_hash)
        comm_notice_send(comm, NULL, text);
    return error;
}

void comm_notice_keep_locked(struct comm *comm, uint32_t rank, const char *text) {
    struct comm_peer *peer = &comm->watchdog->peers[rank];
    free(peer->notice);
    peer->notice = text[0] ? strdup(text) : NULL;
    peer->is_notice_new = peer->notice;
    comm->watchdog->has_new_notice |= peer->is_notice_new;
}

void comm_notice_receive(struct comm *comm, uint32_t rank, struct reader *message) {
    char text[COMM_NOTICE_MAX];
    get_text(message, text, sizeof text);
    if (!message->failed)
        comm_notice_keep_locked(comm, rank, text);
}

void comm_notice_append_locked(const struct comm *comm, uint32_t rank, char *text, size_t size) {
    if (comm->watchdog->peers[rank].notice)
        base_append(text, size, "; %s", comm->watchdog->peers[rank].notice);
}

void comm_notices_warn_locked(struct comm *comm) {
    if (!comm->watchdog->has_new_notice)
        return;
    comm->watchdog->has_new_notice = false;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        struct comm_peer *peer = &comm->watchdog->peers[rank];
        if (peer->is_notice_new)
            base_warn("%s%srank %u is waiting, and %s", comm->config.name,
                      comm->config.name[0] ? ": " : "", comm->rank, peer->notice);
        peer->is_notice_new = false;
    }
}

void comm_notices_pass_on(struct comm_init_job *job, uint32_t awaited) {
    struct comm *comm = job->parent;
    char text[COMM_NOTICE_MAX];
    link_lock();
    const char *notice = comm->watchdog->peers[awaited].notice;
    base_format(text, sizeof text, "%s", notice ? notice : "");
    comm_notices_warn_locked(comm);
    link_unlock();
    uint64_t hash = comm_hash_bytes(text, strlen(text));
    if (!job->has_id || !text[0] || hash == job->passed_on)
        return;
    job->passed_on = hash;
    bootstrap_pass_on(&job->id, awaited, text);
}

void comm_notices_free(struct comm *comm) {
    for (uint32_t rank = 0; comm->watchdog && rank < comm->size; rank++)
        free(comm->watchdog->peers[rank].notice);
}
