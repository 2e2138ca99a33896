/* Communicators of two ranks, with executors that know what every slot and out-of-band message must
 * hold. */
#include "link/word.h"
#include "sim.h"

enum { SERIES_MAX = 4, JOBS_MAX = 3 * SERIES_MAX + 1, FLOWS_MAX = 3, OOB_MSG_MAX = 1200 };
enum { ENDLESS = 1 << 30 };

enum stage { WAITING, RUNNING, LEFT, CLOSED, FREED };

/* One end of a stream. It may do two slots in the wrong order, as several workers would. */
struct cursor {
    struct link_block *ring;
    uint32_t next;
    bool did_following;
    int64_t rests_until;
};

struct flow {
    uint32_t channel, sender, slots;
    struct cursor cursors[2]; /* by side */
};

struct rank {
    struct job *job;
    uint32_t node;
    enum stage stage;
    struct sim_contact *peer;
    struct link_pair *pair;
    uint32_t gone, oob_msgs_sent, oob_msgs_heard;
    int64_t acts_at, aborts_at;
    bool aborted, cut_off;
    uint32_t closed_in; /* the incarnation of the session in which its pair became quiet; or 0 */
    bool absent;        /* its init failed before it had claimed the pair */
};

struct job {
    uint64_t group;
    const struct job *earlier; /* between the same nodes, whose place and rings it may take */
    enum stage follows;        /* the stage of that one which it waits for */
    uint32_t flow_count, oob_msgs;
    struct flow flows[FLOWS_MAX];
    struct rank ranks[2];
};

static struct job jobs[JOBS_MAX];
static uint32_t job_count;

#define EACH_JOB(job) for (struct job *job = jobs; job < jobs + job_count; job++)
#define EACH_FLOW(flow, job)                                                                       \
    for (struct flow *flow = (job)->flows; flow < (job)->flows + (job)->flow_count; flow++)

static uint32_t side_of(const struct rank *rank) {
    return (uint32_t)(rank - rank->job->ranks);
}

static struct link_session *session_of(const struct rank *rank) {
    return &rank->peer->contact.session;
}

static void make_job(uint32_t a, uint32_t b, const struct job *earlier) {
    struct job *job = &jobs[job_count++];
    *job = (struct job){.group = job_count, .earlier = earlier, .oob_msgs = sim_below(3)};
    job->follows = sim_one_in(2) ? FREED : LEFT;
    job->flow_count = 1 + sim_below(FLOWS_MAX);
    uint32_t stream = sim_below(2 * LINK_CHANNELS);
    EACH_FLOW (flow, job) {
        flow->sender = stream % 2;
        flow->channel = stream++ / 2 % LINK_CHANNELS;
        flow->slots = 1 + sim_below(sim_one_in(3) ? 3 * link_slots(flow->channel) : 8);
    }
    int64_t start = earlier || sim_one_in(2) ? 0 : sim_up_to(sim.calm_at);
    for (uint32_t side = 0; side < 2; side++) {
        struct rank *rank = &job->ranks[side];
        *rank = (struct rank){.job = job, .node = side ? b : a, .aborts_at = SIM_NEVER};
        rank->acts_at = start + (sim_one_in(4) ? sim_up_to(100 * MILLISECOND) : 0);
    }
}

static void make_series(uint32_t count) {
    uint32_t a = sim_below(sim.node_count);
    uint32_t b = (a + 1 + sim_below(sim.node_count - 1)) % sim.node_count;
    sim_tie_make(a, b, NULL);
    for (uint32_t i = 0; i < count; i++)
        make_job(a, b, i ? &jobs[job_count - 1] : NULL);
}

void sim_jobs_make(void) {
    job_count = 0;
    /* A stream that goes on until all the others are done, so that starving them is a hang. */
    if (!sim.large && sim_one_in(32)) {
        make_series(1);
        jobs[0].flows[0].slots = ENDLESS;
        jobs[0].flows[0].channel |= 1;
        jobs[0].flow_count = 1;
    }
    for (uint32_t series = 1 + sim_below(SERIES_MAX); series; series--)
        make_series(1 + sim_below(3));
}

/* All that a slot or an out-of-band message holds follows from this. */
static uint64_t essence(const struct job *job, uint64_t stream, uint32_t number) {
    return sim_mix(sim.seed ^ job->group << 56 ^ stream << 48 ^ (uint64_t)number << 32);
}

static uint32_t length_of(uint64_t essence, uint32_t channel) {
    return sim.large && essence % 8 == 0 ? link_payload_max(channel) : (uint32_t)(essence % 5) * 8;
}

/* Every word of a short payload, and the two ends of a long one. */
static uint32_t next_word(uint32_t at, uint32_t length) {
    return at == 16 && length > 32 ? length - 8 : at + 8;
}

static bool write_slot(const struct job *job, const struct flow *flow, uint8_t *ring,
                       uint32_t sequence) {
    uint32_t place = link_place(flow->channel, sequence);
    uint32_t lap = link_lap(flow->channel, sequence);
    if (word_observe(ring + link_freed_at(place)) != lap)
        return false;
    uint64_t value = essence(job, flow->channel * 2 + flow->sender, sequence);
    struct link_header *header = (void *)(ring + link_header_at(flow->channel, place));
    *header = (struct link_header){.signature = {{value << 8, ~value}},
                                   .sequence = sequence,
                                   .length = length_of(value, flow->channel)};
    for (uint32_t at = 0; at < header->length; at = next_word(at, header->length))
        ((uint64_t *)(header + 1))[at / 8] = value + at;
    word_publish(ring + link_ready_at(place), lap + 1);
    return true;
}

static bool read_slot(const struct job *job, const struct flow *flow, uint8_t *ring,
                      uint32_t sequence) {
    uint32_t place = link_place(flow->channel, sequence);
    uint32_t lap = link_lap(flow->channel, sequence);
    uint32_t ready = word_observe(ring + link_ready_at(place));
    if (ready == lap)
        return false;
    uint64_t value = essence(job, flow->channel * 2 + flow->sender, sequence);
    const struct link_header *header = (void *)(ring + link_header_at(flow->channel, place));
    bool right = ready == lap + 1 && sequence < flow->slots && header->sequence == sequence &&
                 header->signature.words[0] == value << 8 && header->signature.words[1] == ~value &&
                 header->length == length_of(value, flow->channel);
    for (uint32_t at = 0; right && at < header->length; at = next_word(at, header->length))
        right = ((const uint64_t *)(header + 1))[at / 8] == value + at;
    if (!right)
        sim_fail("slot %u of communicator %d is wrong", sequence, (int)job->group);
    word_publish(ring + link_freed_at(place), lap + 1);
    sim_tallies.slots++;
    return true;
}

static void open_ring(struct rank *rank, const struct flow *flow, struct cursor *cursor) {
    struct link_block *ring = cursor->ring = sim_ring_take(flow->channel, rank->job->group);
    if (flow->sender == side_of(rank))
        link_pair_open_out(rank->pair, flow->channel, ring->bytes, &ring->region, 0);
    else
        link_pair_open_in(session_of(rank), rank->pair, flow->channel, ring->bytes, &ring->region);
}

static bool step_flow(struct rank *rank, struct flow *flow) {
    struct cursor *cursor = &flow->cursors[side_of(rank)];
    bool sends = flow->sender == side_of(rank);
    bool (*work)(const struct job *, const struct flow *, uint8_t *, uint32_t) =
        sends ? write_slot : read_slot;
    bool moved = !cursor->ring;
    if (sim.now < cursor->rests_until)
        return false;
    if (!cursor->ring)
        open_ring(rank, flow, cursor);
    /* A reader looks beyond the end too, where nothing may come. */
    for (uint32_t burst = 1 + sim_below(40); burst && cursor->next < flow->slots + !sends;
         burst--) {
        if (!cursor->did_following && cursor->next + 1 < flow->slots && sim_one_in(8)) {
            if ((cursor->did_following =
                     work(rank->job, flow, cursor->ring->bytes, cursor->next + 1)))
                return true;
        }
        if (!work(rank->job, flow, cursor->ring->bytes, cursor->next))
            break;
        cursor->next += 1U + cursor->did_following;
        cursor->did_following = false;
        moved = true;
    }
    if (moved && sim.now < sim.calm_at && sim_one_in(6))
        cursor->rests_until = sim.now + sim_up_to(sim.calm_at / 2);
    return moved;
}

static uint32_t compose_oob_msg(const struct job *job, uint32_t side, uint32_t number,
                                uint8_t bytes[OOB_MSG_MAX]) {
    uint64_t value = essence(job, 2 * LINK_CHANNELS + side, number);
    uint32_t length = 8 + (uint32_t)(value >> 32) % (OOB_MSG_MAX - 8);
    for (uint32_t at = 0; at < length; at += 8, value *= 3)
        memcpy(bytes + at, &value, 8);
    return length;
}

static void on_oob_msg(void *listener, uint32_t peer, struct reader *oob_msg) {
    struct rank *rank = listener;
    uint8_t bytes[OOB_MSG_MAX];
    uint32_t length = compose_oob_msg(rank->job, peer, rank->oob_msgs_heard, bytes);
    if (rank->oob_msgs_heard++ == rank->job->oob_msgs || oob_msg->left != length ||
        memcmp(oob_msg->bytes, bytes, length) != 0)
        sim_fail("an out-of-band message of communicator %d is wrong", (int)rank->job->group);
    sim_tallies.oob_msgs++;
}

static bool send_oob_msg(struct rank *rank) {
    if (rank->oob_msgs_sent == rank->job->oob_msgs || rank->pair->peer_stage == LINK_UNOPENED)
        return false;
    uint8_t bytes[OOB_MSG_MAX];
    uint32_t length = compose_oob_msg(rank->job, side_of(rank), rank->oob_msgs_sent++, bytes);
    link_pair_send_oob(session_of(rank), rank->pair,
                       &(struct writer){.bytes = bytes, .used = length});
    return true;
}

static bool leave(struct rank *rank) {
    link_pair_leave(session_of(rank), rank->pair, "it is done");
    rank->stage = LEFT;
    rank->acts_at = sim.now + (sim_one_in(4) ? sim_up_to(100 * MILLISECOND) : 0);
    return true;
}

static bool open_rank(struct rank *rank) {
    const struct job *job = rank->job;
    uint32_t side = side_of(rank);
    if (job->earlier && job->earlier->ranks[side].stage < job->follows)
        return false;
    rank->peer = (struct sim_contact *)link_mesh_meet(&sim.nodes[rank->node].mesh,
                                                      job->ranks[!side].node + 1);
    rank->aborted = sim_one_in(64);
    rank->absent = rank->aborted && essence(job, 0, side) % 2;
    if (rank->absent) {
        rank->stage = FREED;
        return true;
    }
    rank->peer->users++;
    rank->pair = link_pair_find(session_of(rank), (struct link_name){job->group, side, !side});
    if (rank->aborted)
        return leave(rank);
    rank->pair->gone = &rank->gone;
    rank->pair->on_oob_msg = on_oob_msg;
    rank->pair->listener = rank;
    link_pair_open(session_of(rank), rank->pair, &(struct writer){0});
    if (sim_one_in(8))
        rank->aborts_at = sim.now + sim_up_to(sim_one_in(2) ? sim.calm_at : 20 * MILLISECOND);
    rank->stage = RUNNING;
    return true;
}

static bool must_abort(struct rank *rank) {
    const struct rank *other = &rank->job->ranks[!side_of(rank)];
    const struct link_session *session = session_of(rank);
    if (rank->gone && !session->lost[0] && other->stage < LEFT)
        sim_fail("a rank of communicator %d is said to be gone", (int)rank->job->group);
    if (session->lost[0] && !rank->gone)
        sim_fail("a rank of communicator %d was not told of a loss", (int)rank->job->group);
    return sim.now >= rank->aborts_at || session->lost[0] || (rank->gone && other->aborted) ||
           other->absent;
}

static void on_wake(void *unused) {
    (void)unused;
}

/* Half the communicators sleep whenever they can, so that the session has to wake them. */
static void sleep_or_wake(const struct rank *rank, bool moved) {
    if (moved)
        link_pair_wake(rank->pair);
    else if (essence(rank->job, 1, 0) % 2 && link_pair_is_idle(rank->pair))
        link_pair_sleep(rank->pair, on_wake, NULL);
}

static bool run_rank(struct rank *rank) {
    struct job *job = rank->job;
    (void)link_liveness_await(&rank->peer->contact);
    bool moved = send_oob_msg(rank);
    bool done = rank->oob_msgs_sent == job->oob_msgs && rank->oob_msgs_heard == job->oob_msgs;
    EACH_FLOW (flow, job) {
        moved |= step_flow(rank, flow);
        done &= flow->cursors[side_of(rank)].next == flow->slots;
    }
    sleep_or_wake(rank, moved);
    rank->aborted = must_abort(rank);
    if (!rank->aborted && !(done && link_pair_is_delivered(session_of(rank), rank->pair)))
        return moved;
    return leave(rank);
}

static void free_rank(struct rank *rank) {
    EACH_FLOW (flow, rank->job)
        sim_ring_give(flow->cursors[side_of(rank)].ring);
    if (rank->pair) {
        link_pair_free(session_of(rank), rank->pair);
        rank->peer->users--;
    }
    rank->stage = FREED;
}

/* Init gives up on a peer that it has never heard. And where the other end has already lost the
 * session, this end may have opened its pair in a later one, in which nobody will answer. */
static bool waits_in_vain(const struct rank *rank) {
    const struct rank *other = &rank->job->ranks[!side_of(rank)];
    bool was_in_another = other->closed_in && other->closed_in != rank->peer->contact.incarnation;
    return (sim.nodes[other->node].dead && !session_of(rank)->ever_heard) ||
           ((other->cut_off || was_in_another) && rank->pair->peer_stage == LINK_UNOPENED);
}

static bool step_rank(struct rank *rank) {
    if (rank->stage == FREED || sim.now < rank->acts_at)
        return false;
    if (rank->stage == WAITING)
        return open_rank(rank);
    if (waits_in_vain(rank))
        link_session_lose(session_of(rank), "it never answered");
    rank->cut_off = session_of(rank)->lost[0];
    if (rank->stage == RUNNING)
        return run_rank(rank);
    if (rank->stage == LEFT) {
        link_pair_close(session_of(rank), rank->pair);
        rank->stage = CLOSED;
        return true;
    }
    if (!link_pair_is_quiet(session_of(rank), rank->pair))
        return false;
    rank->closed_in = rank->peer->contact.incarnation;
    free_rank(rank);
    return true;
}

bool sim_jobs_step(const struct sim_node *node) {
    bool moved = false;
    EACH_JOB (job) {
        struct rank *rank = &job->ranks[job->ranks[1].node == node->index];
        enum stage stage = rank->stage;
        if (rank->node == node->index)
            moved |= step_rank(rank);
        if (stage != rank->stage)
            SIM_TRACE("node %u takes communicator %d to stage %d%s", node->index, (int)job->group,
                      rank->stage, rank->aborted ? ", aborted" : "");
    }
    return moved;
}

void sim_jobs_kill(const struct sim_node *node) {
    EACH_JOB (job) {
        struct rank *rank = &job->ranks[job->ranks[1].node == node->index];
        if (rank->node == node->index && rank->stage != FREED)
            free_rank(rank);
    }
}

bool sim_jobs_are_done(void) {
    for (struct job *job = jobs + job_count - 1; job >= jobs; job--) {
        struct flow *flow = &job->flows[0];
        if (flow->slots == ENDLESS)
            flow->slots = flow->cursors[flow->sender].next + 2;
        if (job->ranks[0].stage != FREED || job->ranks[1].stage != FREED)
            return false;
    }
    return true;
}

void sim_jobs_describe(void) {
    EACH_JOB (job) {
        sim_print("communicator %d: node %u at stage %d, node %u at stage %d", (int)job->group,
                  job->ranks[0].node, job->ranks[0].stage, job->ranks[1].node, job->ranks[1].stage);
        EACH_FLOW (flow, job)
            sim_print("  channel %u: %u written and %u read, of %u", flow->channel,
                      flow->cursors[flow->sender].next, flow->cursors[!flow->sender].next,
                      flow->slots);
    }
}
