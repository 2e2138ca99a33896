/* Halves that lose packets. The session's owner reads the transports' counters, which is I/O, and
 * hands them to these calls. docs/internals/protocol.md#loss gives the reasons. */
#pragma once

#include "transport/transport.h"

struct link_path;
struct link_session;

/* A half's place in a session's table is its number in the traits, which counts from 1. */
enum { LINK_HALVES = FABRIC_NICS_MAX + 1, LINK_MILLION = 1000000 };

/* How often the owner samples: usually, and while link_loss_judge says that it is measuring. */
#define LINK_LOSS_SAMPLE_EVERY (250 * MILLISECOND)
#define LINK_LOSS_MEASURE_EVERY (25 * MILLISECOND)

/* What one end has measured of the packets that it sends by a half. */
struct link_loss_figure {
    uint32_t per_million;
    bool lossy;
};

struct link_half {
    struct link_loss_figure out, in; /* by this end, and by the other */
    bool suspect;                    /* the job's traffic seems to lose packets there */
    bool due, measured;              /* in this round */
    uint32_t false_alarms;           /* in a row */
    int64_t trusted_until;
};

/* A path's counters, as of its latest sample. */
struct link_loss_sample {
    int64_t at; /* or 0 */
    struct transport_packets packets;
    uint64_t puts, put_bytes;
    int64_t slot_landed_at;
    bool sound;    /* it was heard at both ends */
    double excess; /* packets lost, beyond those that are tolerated */
};

struct link_measurement {
    struct link_path *path; /* or NULL */
    int64_t began_at, padded_at, counted_at;
    uint32_t samples, samples_with_loss;
    int64_t sent, puts, lost;
};

struct link_loss {
    struct link_half halves[LINK_HALVES];
    struct link_measurement measurement;
    bool in_round; /* figures are being measured that the other end has yet to be told */
    bool troubled; /* some half is suspect or lossy, or a round is on */
    uint32_t retries;
    int64_t retry_at; /* or 0 */
};

/* Whether the path's loss matters now: it is on a half, and on the tier that slots take. */
bool link_loss_watches(const struct link_path *path);
/* Whether a watched path has done anything that calls for a sample. More samples do no harm. */
bool link_loss_wants_sample(const struct link_path *path);
void link_loss_sample(struct link_path *path, struct transport_packets packets);
/* After the samples of all sessions. Returns whether the session is measuring, or waits to. */
bool link_loss_judge(struct link_session *session);

/* The worse of a half's two directions. */
struct link_loss_figure link_loss_of(const struct link_half *half);
/* Whether a watched path is lossy, and another half is much better. */
bool link_loss_is_demoted(const struct link_path *path);
