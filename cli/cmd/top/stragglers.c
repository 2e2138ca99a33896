/* Splits the ranks' time in collectives into waiting and moving data, and finds who is waited for.
 *
 * The last rank to enter a collective waits for nobody, so its time there is what moving the data
 * takes, and the rest of another rank's is waiting. That holds however the wait is passed along. A
 * slow cable lengthens every rank's time alike, and so names none. Calls are matched by their
 * numbers, so the nodes' clocks need not agree. */
#include "cmd/top/top.h"

#include <math.h>
#include <stdlib.h>

#include "telemetry/telemetry.h"

#define STRAGGLER_DELAY 0.10
/* The window has the calls of so many seconds, and more if those are fewer than WINDOW_CALLS. */
#define WINDOW_SECONDS 10.0
#define WINDOW_SECONDS_MIN 0.5
enum { WINDOW_CALLS = 8 };
/* Timings are off by up to a tick. So a shorter wait than this shows only in sums. */
#define CLEAR_SECONDS 0.003

_Static_assert((int)WINDOW_SECONDS < SAMPLE_TIMINGS_SECONDS, "a sample covers the window");

struct call {
    int64_t number; /* 0 is the last collective that all ranks have finished */
    double ended, seconds;
};

/* What one rank was seen to do. */
struct history {
    struct top_rank *rank;
    struct ARRAY_OF(struct call) collectives; /* in order, without those that no tick saw */
    struct ARRAY_OF(struct call) others;      /* its process's messages and other communicators */
    double total;                             /* of `collectives` */
    double reach;                             /* how many seconds back it goes */
    uint32_t next;                            /* split's place in `collectives` */
};
struct histories ARRAY_OF(struct history);

static struct history read_history(struct top_rank *rank, int64_t finished) {
    struct history history = {.rank = rank, .reach = HUGE_VAL};
    size_t size = 0;
    const char *bytes = base64_decode(rank->process->timings, &size);
    for (size_t at = 0; bytes && at + sizeof(struct telemetry_timing) <= size;
         at += sizeof(struct telemetry_timing)) {
        struct telemetry_timing timing;
        memcpy(&timing, bytes + at, sizeof timing);
        struct call call = {(int32_t)(timing.number - (uint32_t)finished),
                            (double)timing.ended / SECOND, timing.microseconds * 1e-6};
        uint32_t count = history.collectives.count;
        if (!at && rank->process->has_earlier_timings)
            history.reach = rank->sampled_at - call.ended;
        uint32_t whose = timing.rank - (uint32_t)(rank->sample.tag - rank->sample.rank);
        if (whose < rank->sample.size && whose != rank->sample.rank) /* a peer in this process */
            continue;
        if (timing.is_message || timing.rank != rank->sample.tag) {
            *ARRAY_ADD(history.others) = call;
        } else if (call.number <= 0 &&
                   (!count || call.number > history.collectives.items[count - 1].number)) {
            *ARRAY_ADD(history.collectives) = call;
            history.total += call.seconds;
        }
    }
    return history;
}

static struct histories read_histories(struct top_comm *comm) {
    struct histories histories = {0};
    int64_t finished = INT64_MAX;
    ARRAY_EACH (rank, comm->ranks) {
        const struct sample_rank *sample = &rank->sample;
        finished = MIN(finished, sample->collectives - (sample->running && !sample->is_message));
    }
    ARRAY_EACH (rank, comm->ranks)
        *ARRAY_ADD(histories) = read_history(rank, finished);
    return histories;
}

/* The collectives after `first`, up to `last`. */
struct window {
    const struct call *first, *last;
};

static double length_of(struct window window) {
    return window.last->ended - window.first->ended;
}

/* From the calls of the rank that waits most, since the ticks see most of those. False if there are
 * too few, or the job has moved on. */
static bool find_window(struct histories histories, struct window *window) {
    const struct history *longest = NULL;
    /* What a page no longer holds would pass for time outside collectives. */
    int64_t earliest = INT64_MIN;
    double reach = HUGE_VAL;
    ARRAY_EACH (history, histories) {
        longest = !longest || history->total > longest->total ? history : longest;
        reach = MIN(reach, history->reach);
        if (history->rank->process->has_earlier_timings && history->collectives.count)
            earliest = MAX(earliest, history->collectives.items[0].number);
    }
    const struct call *calls = longest ? longest->collectives.items : NULL;
    if (!calls)
        return false;
    const struct call *last = calls + longest->collectives.count - 1;
    const struct call *first = last;
    while (first > calls && first[-1].number >= earliest &&
           longest->rank->sampled_at - first[-1].ended <= reach &&
           (last - first < WINDOW_CALLS || last->ended - first[-1].ended <= WINDOW_SECONDS))
        first--;
    *window = (struct window){first, last};
    double age = longest->rank->sampled_at - last->ended;
    return last - first >= 2 && length_of(*window) >= WINDOW_SECONDS_MIN &&
           age <= MAX(WINDOW_SECONDS, length_of(*window)) / 2;
}

/* A rank's part in one collective. */
struct part {
    double inside;
    double before; /* since the collective before it, at most */
    bool is_exact; /* `before` is no more than that */
};

/* Moves `next` past that number. */
static struct part take_part(struct history *history, int64_t number) {
    const struct call *calls = history->collectives.items;
    uint32_t next = history->next;
    bool has_later = next < history->collectives.count;
    bool was_seen = has_later && calls[next].number == number;
    struct part part = {.inside = was_seen ? calls[next].seconds : 0, .before = HUGE_VAL};
    if (next && has_later) {
        part.before = calls[next].ended - calls[next].seconds - calls[next - 1].ended;
        part.is_exact = was_seen && calls[next - 1].number == number - 1;
    }
    history->next += was_seen;
    return part;
}

/* How long a rank clearly waited for the last to enter. That one may only have been later out of
 * the collective before, because its data came later, and that is the network's time. */
static double wait_for(const struct part *last, const struct part *own) {
    double wait = MIN(own->inside - last->inside, last->before - (own->is_exact ? own->before : 0));
    return wait >= CLEAR_SECONDS ? wait : 0;
}

static int64_t next_number(struct histories histories) {
    int64_t number = INT64_MAX;
    ARRAY_EACH (history, histories)
        if (history->next < history->collectives.count)
            number = MIN(number, history->collectives.items[history->next].number);
    return number;
}

static double least_of(const double *values, uint32_t count) {
    double least = values[0];
    for (uint32_t i = 1; i < count; i++)
        least = MIN(least, values[i]);
    return least;
}

/* Shares of a window. */
struct split {
    double *inside; /* each rank's, in collectives */
    double moving;  /* the part of those that is not waiting */
};

/* A wait that no single call shows is still in the sums, unless every rank has as much of it. */
static struct split split(struct histories histories, struct window window) {
    uint32_t count = histories.count;
    struct split shares = {.inside = cli_new(count, sizeof(double))};
    double *rest = cli_new(count, sizeof(double));
    struct part *parts = cli_new(count, sizeof *parts);
    double length = length_of(window);
    ARRAY_EACH (history, histories)
        history->next = 0;
    for (int64_t number; (number = next_number(histories)) <= window.last->number;) {
        const struct part *last = parts;
        for (uint32_t i = 0; i < count; i++) {
            parts[i] = take_part(&histories.items[i], number);
            last = parts[i].inside < last->inside ? &parts[i] : last;
        }
        for (uint32_t i = 0; i < count && number > window.first->number && length > 0; i++) {
            shares.inside[i] += parts[i].inside / length;
            rest[i] += (parts[i].inside - wait_for(last, &parts[i])) / length;
        }
    }
    shares.moving = least_of(rest, count);
    return shares;
}

/* Other calls have other numbers, so this goes by the rank's own clock, back from its latest call.
 */
static double share_elsewhere(const struct history *history, double length) {
    double end = history->rank->sampled_at - history->rank->sample.seconds;
    double seconds = 0;
    ARRAY_EACH (call, history->others)
        seconds += MAX(MIN(call->ended, end) - MAX(call->ended - call->seconds, end - length), 0);
    return seconds / length;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The lower median of all but `own`. So one rank with little to do makes no other a straggler. */
static double usual_of_others(const double *values, uint32_t count, uint32_t own) {
    double *others = cli_copy(values, count * sizeof *values);
    others[own] = others[count - 1];
    qsort(others, count - 1, sizeof *others, by_value);
    return others[(count - 2) / 2];
}

/* A rank that is late because it was held up in another call only passes a wait along. */
static double delay_of(struct split shares, const double *elsewhere, uint32_t count, uint32_t own) {
    double lateness = usual_of_others(shares.inside, count, own) - shares.inside[own];
    double excuse = MAX(elsewhere[own] - usual_of_others(elsewhere, count, own), 0);
    return MAX(lateness - excuse, 0);
}

static void judge_window(struct histories histories, struct window window) {
    uint32_t count = histories.count;
    const struct call *middle = window.first + (window.last - window.first) / 2;
    struct split whole = split(histories, window);
    /* One hiccup falls in only one of these. */
    struct split early = split(histories, (struct window){window.first, middle});
    struct split late = split(histories, (struct window){middle, window.last});
    double *elsewhere = cli_new(count, sizeof(double));
    for (uint32_t i = 0; i < count; i++)
        elsewhere[i] = share_elsewhere(&histories.items[i], length_of(window));
    for (uint32_t i = 0; i < count; i++) {
        struct top_rank *rank = histories.items[i].rank;
        double inside = MIN(whole.inside[i], 1);
        double moving = MIN(whole.moving, inside);
        rank->moving = CLI_BOX(double, moving);
        rank->waiting = CLI_BOX(double, inside - moving);
        rank->delay = CLI_BOX(double, MIN(delay_of(whole, elsewhere, count, i), 1));
        bool waits_for_a_slower = inside - least_of(whole.inside, count) >= STRAGGLER_DELAY;
        rank->is_slow = !waits_for_a_slower &&
                        delay_of(early, elsewhere, count, i) >= STRAGGLER_DELAY &&
                        delay_of(late, elsewhere, count, i) >= STRAGGLER_DELAY;
    }
}

/* Whether all the others sit in a call that only this rank has yet to make. */
static bool holds_all_up(const struct top_comm *comm, const struct top_rank *rank) {
    ARRAY_EACH (other, comm->ranks) {
        struct sample_rank_numbers awaited = other->sample.waits_for;
        if (other != rank && (awaited.count != 1 || awaited.items[0] != rank->sample.rank))
            return false;
    }
    return rank->state != TOP_WAITING;
}

void top_find_stragglers(struct top_comm *comm) {
    const struct top_rank *worst = NULL;
    struct window window;
    if (comm->ranks.count < 2)
        return;
    /* A rank that is out of sight may be the one that all wait for. */
    if (comm->ranks.count == comm->size) {
        struct histories histories = read_histories(comm);
        if (find_window(histories, &window))
            judge_window(histories, window);
    }
    ARRAY_EACH (rank, comm->ranks)
        if (rank->is_slow && (!worst || *rank->delay > *worst->delay))
            worst = rank;
    ARRAY_EACH (rank, comm->ranks)
        if (holds_all_up(comm, rank))
            worst = rank;
    comm->straggler = worst ? &worst->sample.rank : NULL;
}

bool top_is_straggler(const struct top_comm *comm, const struct top_rank *rank) {
    return rank->is_slow || (comm->straggler && *comm->straggler == rank->sample.rank);
}
