/* What a process shows of itself: a page that `braid top` reads from outside, the last state of a
 * failure, and a trace of its calls.
 *
 * The page is written from the links' tick, never by a call: the timings at each tick, and the rest
 * ten times a second. A reader takes no lock. So it costs a job nothing, and can be read when the
 * job is stuck or stopped. */
#pragma once

#include "base/base.h"

/* The page is a memfd of this name, or in BRAID_PULSE_DIR a locked file that begins with it. */
#define TELEMETRY_NAME "braid-pulse"
/* Those folders, as `braid run --docker` makes them. */
#define TELEMETRY_JOB_FOLDERS "/dev/shm/braid-job-"
/* In the state folder. */
#define TELEMETRY_FAILURES "failures"

#define TELEMETRY_MAGIC 0x3165736c75706272U /* its last byte is the layout's version */
#define TELEMETRY_PERIOD (100 * MILLISECOND)
/* An entry that the page has left this far behind is of a communicator that has ended. */
#define TELEMETRY_EXPIRY (4 * TELEMETRY_PERIOD)
#define TELEMETRY_LOSS_UNIT 1e-4

enum {
    TELEMETRY_COMMS_MAX = 128,
    TELEMETRY_DEVICES_MAX = 16,
    TELEMETRY_WAITS_MAX = 8,
    TELEMETRY_TIMINGS = 4096,
    TELEMETRY_NAME_MAX = 64
};

/* One rank of a communicator. Times are base_now()'s. */
struct telemetry_comm {
    int64_t at;
    uint64_t id; /* the same on all its ranks */
    uint32_t rank, size;
    uint64_t calls;       /* launches that have started; a group is one */
    uint64_t collectives; /* that have started */
    int64_t busy;         /* all the time spent in calls */
    int64_t since;        /* when the latest call was seen to start */
    uint32_t running, is_message;
    uint32_t wait_count, waits[TELEMETRY_WAITS_MAX]; /* the ranks that a slow call needs next */
    char name[TELEMETRY_NAME_MAX], call[96], error[3 * BASE_TEXT_MAX / 2];
};

/* The time that the ticks have found a rank in one collective, or in the messages that follow it. A
 * call that is shorter than a tick is either missed or given the whole tick, so sums are right. */
struct telemetry_timing {
    int64_t ended;   /* so far */
    uint32_t rank;   /* telemetry_rank_tag's */
    uint32_t number; /* the low bits of `collectives`, the same on all ranks for the same call */
    uint32_t microseconds, is_message;
};

static inline uint32_t telemetry_rank_tag(const struct telemetry_comm *comm) {
    return (uint32_t)comm->id + comm->rank;
}

struct telemetry_device {
    char name[16];
    uint32_t failovers;
    uint32_t out;      /* a path through it is lost now */
    uint16_t for_data; /* it is not on the management network */
    uint16_t loss;     /* of its worst lossy path, in TELEMETRY_LOSS_UNITs; 0 in a page of 0.1.0 */
};

struct telemetry_links {
    uint64_t process; /* random */
    uint64_t namespace;
    uint32_t on_management; /* data goes that way now */
    uint32_t device_count;
    struct telemetry_device devices[TELEMETRY_DEVICES_MAX];
    char host[TELEMETRY_NAME_MAX];
};

struct telemetry_page {
    uint64_t magic;
    _Atomic uint32_t version; /* odd during a change */
    uint32_t pid, comm_count;
    int64_t at;
    char job[TELEMETRY_NAME_MAX];
    struct telemetry_links links;
    struct telemetry_comm comms[TELEMETRY_COMMS_MAX];

    /* A page of 0.1.0 ends here. The rest is a ring, which `version` does not cover. */
    _Atomic uint64_t timing_count;
    struct telemetry_timing timings[TELEMETRY_TIMINGS];
};

/* Makes the page, and starts the thread that writes the failure record. It may block, so it comes
 * before the links' threads start. A process that can have no page does without. */
result telemetry_start(uint64_t process);

/* These five do no I/O. Their callers hold the links' lock. */

void telemetry_put_links(const struct telemetry_links *links, int64_t now);
/* The entry stays on the page, with no further put, until it is ended. On a full page it takes the
 * place of the one whose latest call is the oldest, if its own is later. */
void telemetry_put_comm(const struct telemetry_comm *comm);
void telemetry_end_comm(const struct telemetry_comm *comm);
/* Adds to the timing at `*latest` if that is of the same call. Otherwise it makes a new one, and
 * sets `*latest`, which is 0 at first. */
void telemetry_add_timing(const struct telemetry_timing *timing, uint64_t *latest);
/* Queues `why` and the page, as text, for a file in the state folder. base_flush waits for it. */
void telemetry_save_failure(uint32_t rank, const char *why);
/* A path in the user's state folder; empty if there is none. Any thread. */
void telemetry_state_path(char *path, size_t size, const char *name);

/* trace.c. For the application's threads, around a call and with no lock held. Each writes its own
 * events, so a slow disk delays that thread alone, and no event is dropped. */

/* Whether BRAID_TRACE is set or a profiler listens to NVTX. Settled by the first init. */
extern atomic_bool telemetry_tracing;
void telemetry_trace_prepare(void);

struct telemetry_span {
    char name[96];
    uint64_t comm, bytes;
    uint32_t rank, calls;
    int64_t begun;
};
void telemetry_span_begin(struct telemetry_span *span);
void telemetry_span_end(const struct telemetry_span *span);
