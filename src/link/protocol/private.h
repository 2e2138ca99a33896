/* What the files of the link protocol call in each other. */
#pragma once

#include "link/protocol/session.h"
#include "link/word.h"

/* Whether slots may move between the two ends. */
static inline bool link_pair_is_live(const struct link_pair *pair) {
    return pair && pair->stage == LINK_OPEN && pair->peer_stage == LINK_OPEN;
}

/* Whether slots take the path, or would but for loss. */
static inline bool link_path_is_fit(const struct link_path *path) {
    return path->chosen || path->resting;
}

/* The answers to work, such as acknowledgements, follow it within this time. */
static inline bool link_session_has_work(const struct link_session *session) {
    return session->now - session->worked_at < LINK_HEARTBEAT;
}

static inline uint64_t link_commands_end(const struct link_session *session) {
    return session->commands_acknowledged + queue_length(&session->commands_out);
}

/* The first pair that is awake, from that index on; or NULL. */
static inline struct link_pair *link_next_awake(const struct link_session *session,
                                                uint32_t index) {
    for (; index < session->pair_count; index = (index | 63) + 1) {
        uint64_t bits = session->awake[index / 64] >> index % 64;
        if (bits)
            return session->pairs[index + (uint32_t)__builtin_ctzll(bits)];
    }
    return NULL;
}

#define EACH_AWAKE(pair, session, first)                                                           \
    for (struct link_pair *pair = link_next_awake(session, first); pair;                           \
         pair = link_next_awake(session, pair->index + 1))

/* Visits the channels whose bits are set in `mask`. */
#define EACH_CHANNEL(channel, mask)                                                                \
    for (uint32_t left_ = (mask), channel; left_ && (channel = (uint32_t)__builtin_ctz(left_), 1); \
         left_ &= left_ - 1)

/* pair.c */
void link_pair_put_name(const struct link_pair *pair, enum link_command kind,
                        struct writer *message);
/* Obeys a command about a pair. False if it is malformed. */
bool link_pair_obey(struct link_session *session, enum link_command kind, struct reader *message);
void link_pair_mark_gone(struct link_pair *pair);

/* stream.c */
/* Returns whether any slot went. */
bool link_stream_send(struct link_session *session, struct link_pair *pair);
void link_stream_collect(struct link_session *session, struct link_pair *pair, bool tick);
void link_stream_start(struct link_pair *pair, uint32_t channel);
/* Lets slots land in a ring, or with NULL stops them. False if memory has run out. */
bool link_stream_set_recv_ring(struct link_session *session, const struct link_pair *pair,
                               uint32_t channel, uint8_t *ring);
/* The one function here that any thread may call. */
uint8_t *link_stream_locate(void *path, uint32_t tag, uint32_t length);
void link_stream_landed(void *owner, uint32_t tag, uint32_t length);
/* False if the counts are impossible. */
bool link_stream_credit(struct link_pair *pair, uint32_t channel, uint32_t received,
                        uint32_t consumed);
/* The two halves of recovery: say what has arrived, and resend what a fenced path lost. */
void link_stream_report(struct link_session *session, struct link_pair *pair, uint32_t path);
bool link_stream_recover(struct link_pair *pair, struct reader *report);

/* stripe.c */
enum { LINK_LARGE_PUT = 2 * LINK_SMALL_PAYLOAD }; /* from here on, a slot's time is its bytes' */
struct link_path *link_stripe_choose(struct link_session *session, struct link_pair *pair,
                                     uint32_t channel, uint32_t length);
void link_stripe_add_path(struct link_path *path);
void link_stripe_remove_path(struct link_path *path);
/* How many RDMA paths share the PCIe link at this end of the path, for the other end to know. */
uint8_t link_stripe_senders(const struct link_path *path);
/* The path is then taken to be as fast as the others, until it is timed again. */
void link_stripe_forget_rate(struct link_path *path);
void link_stripe_count_put(struct link_path *path, uint32_t length);
void link_stripe_count_delivery(struct link_path *path, uint64_t delivered_bytes);

/* health.c */
bool link_health_is_audible(const struct link_path *path);
bool link_health_wants_heartbeat(const struct link_path *path);
void link_health_hear(struct link_path *path);
void link_health_choose(struct link_session *session);
void link_health_judge(struct link_session *session);

/* loss.c */
/* Whether slots should leave a path of the session's tier to another half. */
bool link_loss_rests(const struct link_path *path);
/* At each tick: sends what a measurement needs. */
void link_loss_pad(struct link_session *session);
void link_loss_take_figures(struct link_session *session, struct reader *message);
void link_loss_remove_path(struct link_path *path);

/* ctrl_msg.c */
void link_ctrl_msg_send(struct link_path *path);
void link_ctrl_msg_take(void *owner, const uint8_t *bytes, uint32_t length);
