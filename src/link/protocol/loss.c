/* Finds the halves that lose packets, and keeps slots off them.
 *
 * The job's own traffic only raises a suspicion, since congestion loses packets too, and an RDMA
 * device counts for all its peers together. The half then rests, and is measured with padding,
 * which costs the job nothing. Each end measures what it sends, in rounds, and tells the other.
 * Both then choose from the same figures. */
#include "link/protocol/private.h"

/* In packets for each million. A half is lossy from the first figure, until below the second. */
enum { LOSSY_FROM = 3000, LOSSY_UNTIL = 1500 };
/* A lossy half is demoted only for one that loses this many times less. So the best never is. */
enum { MUCH_BETTER = 3 };

/* Each packet of the job's excuses this much of a loss, and so many unexcused raise a suspicion. */
#define TOLERATED 0.002
enum { SUSPECT_AT = 3, PACKET_BYTES = 4096 };

/* Under 300 Mbit/s over TCP, which may be on a slow network. Over RDMA other peers wait for the
 * device, so it is twice that. A tick that comes late catches up, within a limit. */
#define TCP_PAD_EVERY (250 * MICROSECOND)
#define RDMA_PAD_EVERY (60 * MICROSECOND)

enum {
    PADS_A_TICK_MAX = 32,
    /* One half in three million that loses 1% would pass this many packets without a loss. */
    SENT_IF_PERFECT = 1500,
    /* At 0.1% these lose 4 and at 1% 41, and LOSSY_FROM makes 13. */
    SENT_IF_UNSURE = 4096,
    SENT_MAX = 4 * SENT_IF_UNSURE,
    LOST_IF_SURE = 30, /* which gives the figure to a fifth */
    LOST_MIN = 8,
    /* Fewer show an outage or a burst of congestion, and not a half that goes on losing. */
    SAMPLES_WITH_LOSS_MIN = 4,
};
#define MEASUREMENT_MAX (10 * SECOND)
/* After a longer pause, at either end, it starts again, and other peers get their turn meanwhile.
 */
#define PAUSE_MAX SECOND

/* Both the wait to try a lossy half again and the trust after a false alarm double from this. */
#define FIRST_WAIT (2 * SECOND)
enum { RETRY_DOUBLINGS_MAX = 4, TRUST_DOUBLINGS_MAX = 5, PEERS_PER_TRUST = 4 };

/* Why slots would rather not take a path. The greater reason weighs more. */
enum { SUSPECT = 1, IN_MEASUREMENT = 2, DEMOTED = 4 };

#define EACH_HALF(half, loss)                                                                      \
    for (struct link_half *half = (loss)->halves + 1; half < (loss)->halves + LINK_HALVES; half++)

static struct link_half *half_of(const struct link_path *path) {
    return &path->session->loss.halves[path->traits.half];
}

static bool is_sound(const struct link_path *path) {
    return path->hears_us && link_health_is_audible(path);
}

bool link_loss_watches(const struct link_path *path) {
    return path->traits.tier == path->session->tier && path->traits.tier < LINK_RELAY &&
           path->traits.half && path->transport->ops->pad && link_path_is_usable(path) &&
           !path->traits.probation;
}

/* Further streams share their half's fate, and cannot stand in for another half. */
static bool stands_for_its_half(const struct link_path *path) {
    return link_loss_watches(path) && !path->traits.for_bulk;
}

/* Choosing */

struct link_loss_figure link_loss_of(const struct link_half *half) {
    return (struct link_loss_figure){MAX(half->out.per_million, half->in.per_million),
                                     half->out.lossy || half->in.lossy};
}

bool link_loss_is_demoted(const struct link_path *path) {
    struct link_loss_figure own = link_loss_of(half_of(path));
    LIST_EACH (other, own.lossy ? path->session->paths : NULL) {
        if (stands_for_its_half(other) &&
            link_loss_of(half_of(other)).per_million * MUCH_BETTER < own.per_million)
            return true;
    }
    return false;
}

/* Whether the path's counters are in use for a measurement, in this session or another. */
static bool shares_a_measurement(const struct link_path *path) {
    const struct link_path *measured = path->bus ? path->bus->measured : NULL;
    return measured && measured->transport->counters == path->transport->counters;
}

static uint32_t reasons_against(const struct link_path *path) {
    const struct link_path *measured = path->session->loss.measurement.path;
    if (!link_loss_watches(path))
        return 0;
    /* A peer that has stopped must not keep the others off a device. */
    bool in_measurement = (measured && measured->traits.half == path->traits.half) ||
                          (shares_a_measurement(path) && is_sound(path->bus->measured));
    return (half_of(path)->suspect ? SUSPECT : 0) | (in_measurement ? IN_MEASUREMENT : 0) |
           (link_loss_is_demoted(path) ? DEMOTED : 0);
}

bool link_loss_rests(const struct link_path *path) {
    if (!path->session->loss.troubled && !shares_a_measurement(path))
        return false;
    uint32_t reasons = reasons_against(path);
    LIST_EACH (other, reasons ? path->session->paths : NULL) {
        if (stands_for_its_half(other) && reasons_against(other) < reasons)
            return true;
    }
    return false;
}

/* Sampling */

static void end_measurement(struct link_path *path) {
    if (path->bus && path->bus->measured == path)
        path->bus->measured = NULL;
    path->session->loss.measurement.path = NULL;
}

static bool has_been_busy(const struct link_path *path) {
    return path->puts != path->sample.puts || path->slot_landed_at != path->sample.slot_landed_at;
}

bool link_loss_wants_sample(const struct link_path *path) {
    return !path->sample.at || has_been_busy(path) || path == path->session->loss.measurement.path;
}

/* Where the counters are a device's, all that it has lost may be this path's. */
static void weigh_traffic(struct link_path *path, int32_t lost) {
    struct link_loss_sample *sample = &path->sample;
    struct link_half *half = half_of(path);
    uint64_t packets =
        path->puts - sample->puts + (path->flow.put_bytes - sample->put_bytes) / PACKET_BYTES;
    sample->excess = MAX(sample->excess + lost - (double)packets * TOLERATED, 0);
    if (sample->excess < SUSPECT_AT)
        return;
    sample->excess = 0;
    if (!half->out.lossy && !half->measured && path->session->now >= half->trusted_until)
        half->suspect = half->due = true;
}

static void add_to_measurement(struct link_path *path, int32_t sent, int32_t lost) {
    struct link_measurement *measurement = &path->session->loss.measurement;
    measurement->counted_at = path->session->now;
    /* The first sample still has what was on its way before the half began to rest. */
    if (!measurement->samples++)
        return;
    measurement->sent += MAX(sent, 0);
    measurement->lost += lost;
    measurement->samples_with_loss += lost > 0;
    /* A device's count goes by bytes, and so leaves out the small slots of a half in use. */
    if (path->transport->counters)
        measurement->puts += (int64_t)(path->puts - path->sample.puts);
}

void link_loss_sample(struct link_path *path, struct transport_packets packets) {
    struct link_loss_sample *sample = &path->sample;
    int32_t sent = (int32_t)(packets.sent - sample->packets.sent);
    int32_t lost = (int32_t)(packets.lost - sample->packets.lost);
    /* What is resent to a peer that is cut off or stopped says nothing of the half. */
    bool counts = sample->sound && is_sound(path);
    const struct link_measurement *measurement = &path->session->loss.measurement;
    if (path == measurement->path && path->session->now - measurement->counted_at > PAUSE_MAX)
        end_measurement(path);
    else if (counts && path == measurement->path)
        add_to_measurement(path, sent, lost);
    else if (counts && has_been_busy(path) && !shares_a_measurement(path))
        weigh_traffic(path, lost);
    *sample = (struct link_loss_sample){.at = path->session->now,
                                        .packets = packets,
                                        .puts = path->puts,
                                        .put_bytes = path->flow.put_bytes,
                                        .slot_landed_at = path->slot_landed_at,
                                        .sound = is_sound(path),
                                        .excess = sample->excess};
}

/* Measuring */

static bool pad(struct transport_path *transport) {
    const struct transport_ops *ops = transport->ops;
    return ops->pad(transport) || (ops->flush(transport) && ops->pad(transport));
}

void link_loss_pad(struct link_session *session) {
    struct link_measurement *measurement = &session->loss.measurement;
    const struct link_path *path = measurement->path;
    if (!path || !is_sound(path))
        return;
    int64_t every = path->traits.tier == LINK_RDMA ? RDMA_PAD_EVERY : TCP_PAD_EVERY;
    measurement->padded_at = MAX(measurement->padded_at, session->now - PADS_A_TICK_MAX * every);
    while (measurement->padded_at < session->now && pad(path->transport))
        measurement->padded_at += every;
}

static bool is_any_device_measured(const struct link_bus *buses) {
    for (uint32_t i = 0; i < LINK_BUSES_MAX; i++)
        if (buses[i].measured)
            return true;
    return false;
}

/* One device at a time, or the slots for other peers would have none to turn to. */
static void begin_measurement(struct link_path *path) {
    struct link_bus *bus = path->transport->counters ? path->bus : NULL;
    if (!is_sound(path) || (bus && is_any_device_measured(path->session->buses)))
        return;
    if (bus)
        bus->measured = path;
    path->session->loss.measurement = (struct link_measurement){
        .path = path, .began_at = path->session->now, .counted_at = path->session->now};
}

static struct link_loss_figure figure_of(const struct link_measurement *measurement) {
    int64_t packets = MAX(measurement->sent + measurement->puts, 1);
    int64_t lost = MIN(MAX(measurement->lost, 0), packets);
    uint32_t per_million = (uint32_t)(lost * LINK_MILLION / packets);
    uint32_t limit = half_of(measurement->path)->out.lossy ? LOSSY_UNTIL : LOSSY_FROM;
    bool goes_on = lost >= LOST_MIN && measurement->samples_with_loss >= SAMPLES_WITH_LOSS_MIN;
    return (struct link_loss_figure){goes_on ? per_million : MIN(per_million, limit),
                                     goes_on && per_million >= limit};
}

static bool is_conclusive(const struct link_measurement *measurement) {
    struct link_loss_figure figure = figure_of(measurement);
    if (figure.lossy)
        return measurement->lost >= LOST_IF_SURE || measurement->sent >= SENT_IF_UNSURE;
    if (measurement->lost <= 0)
        return measurement->sent >= SENT_IF_PERFECT;
    bool lacks_samples =
        measurement->lost >= LOST_MIN && measurement->samples_with_loss < SAMPLES_WITH_LOSS_MIN;
    return measurement->sent >= (lacks_samples ? SENT_MAX : SENT_IF_UNSURE);
}

/* The more peers share a device, the more measurements one alarm costs. */
static void trust_for_a_while(const struct link_path *path) {
    struct link_half *half = half_of(path);
    int64_t wait = FIRST_WAIT << MIN(half->false_alarms, TRUST_DOUBLINGS_MAX);
    half->trusted_until =
        path->session->now + wait * (1 + link_stripe_senders(path) / PEERS_PER_TRUST);
    half->false_alarms++;
}

static void take_figure(struct link_path *path, struct link_loss_figure figure) {
    struct link_half *half = half_of(path);
    if (figure.lossy && !half->out.lossy) {
        half->false_alarms = 0;
        /* The others may be no better. */
        EACH_HALF (other, &path->session->loss)
            other->due |= !other->measured;
    }
    half->out = figure;
}

static void review_measurement(struct link_measurement *measurement) {
    struct link_path *path = measurement->path;
    struct link_half *half = half_of(path);
    bool is_over =
        path->session->now - measurement->began_at > MEASUREMENT_MAX || !link_loss_watches(path);
    bool has_figure = is_conclusive(measurement) || (is_over && figure_of(measurement).lossy);
    if (!has_figure && !is_over)
        return;
    if (has_figure)
        take_figure(path, figure_of(measurement));
    else if (!half->out.lossy)
        half->out.per_million = 0;
    if (half->suspect && !half->out.lossy)
        trust_for_a_while(path);
    half->suspect = half->due = false;
    half->measured = true;
    end_measurement(path);
}

/* Rounds */

static void tell_figures(struct link_session *session) {
    uint8_t bytes[2 + LINK_HALVES * 6];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, LINK_SAY_LOSS);
    EACH_HALF (half, &session->loss) {
        put_u32(&message, half->out.per_million);
        put_u8(&message, half->out.lossy);
    }
    link_session_say(session, &message);
}

static void note_trouble(struct link_loss *loss) {
    loss->troubled = loss->in_round;
    EACH_HALF (half, loss)
        loss->troubled |= link_loss_of(half).lossy;
}

void link_loss_take_figures(struct link_session *session, struct reader *message) {
    EACH_HALF (half, &session->loss) {
        half->in.per_million = get_count(message, LINK_MILLION);
        half->in.lossy = get_u8(message);
    }
    note_trouble(&session->loss);
}

static void end_round(struct link_session *session) {
    struct link_loss *loss = &session->loss;
    uint32_t worst = 0;
    EACH_HALF (half, loss)
        worst = MAX(worst, half->out.lossy ? half->out.per_million : 0);
    bool any_lossy = worst > 0;
    EACH_HALF (half, loss) {
        /* One that has had no path to measure counts as no better, until it has. */
        if (half->due && !half->out.lossy)
            half->out.per_million = worst;
        half->due &= any_lossy;
        half->suspect = half->measured = false;
    }
    loss->in_round = false;
    loss->retry_at =
        any_lossy ? session->now + (FIRST_WAIT << MIN(loss->retries, RETRY_DOUBLINGS_MAX)) : 0;
    loss->retries = any_lossy ? loss->retries + 1 : 0;
    tell_figures(session);
}

static void retry_lossy_halves(struct link_session *session) {
    LIST_EACH (path, session->paths) {
        if (stands_for_its_half(path))
            half_of(path)->due |= half_of(path)->out.lossy;
    }
}

bool link_loss_judge(struct link_session *session) {
    struct link_loss *loss = &session->loss;
    if (loss->measurement.path)
        review_measurement(&loss->measurement);
    if (!loss->in_round && loss->retry_at && session->now >= loss->retry_at)
        retry_lossy_halves(session);
    bool any_due = false;
    LIST_EACH (path, session->paths) {
        /* A rate that was timed under loss would keep slots off it once it is sound. */
        if (path->resting && link_loss_is_demoted(path))
            link_stripe_forget_rate(path);
        if (!stands_for_its_half(path) || !half_of(path)->due)
            continue;
        any_due = true;
        if (!loss->measurement.path)
            begin_measurement(path);
    }
    if (any_due)
        loss->in_round = true;
    else if (loss->in_round)
        end_round(session);
    note_trouble(loss);
    return loss->in_round;
}

void link_loss_remove_path(struct link_path *path) {
    struct link_loss *loss = &path->session->loss;
    if (path == loss->measurement.path)
        end_measurement(path);
    /* The cable may be changed meanwhile, so the next path is measured as soon as it works. */
    if (path->traits.tier == path->session->tier && half_of(path)->out.lossy)
        loss->retry_at = path->session->now;
}
