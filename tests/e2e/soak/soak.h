/* A rank of the soak tests. Every process draws the same program from the seed, and plays its own
 * part of it. All keep to one order of calls, so NCCL too would run it without a deadlock. */
#pragma once

#include "support/call.h"

enum { PROCESSES_MAX = 8, PLAYERS_MAX = 3, BATCH_CALLS_MAX = 96 };

/* One thread's part in the program. */
struct player {
    int index, process, processes;
    uint64_t shared_chance, own_chance;
    cudaStream_t stream;
    uint8_t *memory; /* PLAYER_BYTES, for the buffers of one batch */
    uint64_t checked_calls;
};
enum { PLAYER_BYTES = 24 << 20 };

/* main.c */

/* A number below `bound`. Every process must make each draw, whether or not it has a part. */
int draw(struct player *player, int bound);
/* Sleeps for a time that differs between processes: often none, and a few milliseconds at most. */
void dawdle(struct player *player);
/* Says what the thread is about to do, for the report of a failure. */
void announce(const struct player *player, const char *format, ...) PRINTF_LIKE(2, 3);
/* Counts something that the processes have done together. */
void tally(const struct player *player, const char *what);

/* team.c */

/* A communicator, as every process knows it. `self.comm` is NULL in those that are not members. */
struct team {
    int size, members[PROCESSES_MAX]; /* the process of each rank */
    bool blocking;
    struct rank self;
};

enum { NO_RANK = -1, COLORS = 2 };

/* A split, shrink, grow or init, with its arguments. */
struct making {
    enum { BY_INIT, BY_SPLIT, BY_SHRINK, BY_GROW } way;
    const struct team *parent;
    struct team children[COLORS]; /* the first has members, and only a split has a second */
    ncclUniqueId id;
    int id_maker; /* a process */
    bool passes_id;
    int color, key;
    int excluded[PROCESSES_MAX], excluded_count, shrink_flags;
    ncclComm_t made;
};

int team_rank_of(const struct team *team, int process);
/* All processes in their own order, with no communicator yet. */
struct team team_of_all(const struct player *player);
/* For the ranks of `children[0]`, which the caller gives. It draws who makes the id. */
struct making team_draw_init(struct player *player, struct team child);
/* Some of those members, at least `least`, in any order. */
struct team team_draw_some(struct player *player, const struct team *among, int least);
struct making team_draw_split(struct player *player, const struct team *parent);
/* Excludes `lost`, unless that is NO_RANK, and perhaps others. */
struct making team_draw_shrink(struct player *player, const struct team *parent, int lost);
struct making team_draw_grow(struct player *player, const struct team *parent);
/* Makes the id. It travels by a broadcast on `carrier`, or with NULL, outside the library. */
void team_share_id(struct player *player, struct making *making, const struct team *carrier);
bool team_has_part(const struct player *player, const struct making *making);
/* The call itself, and then the wait for it if it is in progress. */
ncclResult_t team_begin(const struct player *player, struct making *making);
ncclResult_t team_settle(struct making *making, ncclResult_t begun);
/* Both, which must succeed and give the ranks that were drawn. */
void team_make(struct player *player, struct making *making);
/* These leave the team empty. */
void team_destroy(struct player *player, struct team *team);
void team_abort(struct player *player, struct team *team);

/* batch.c */

/* This process's share of some calls and groups, which are all issued before any is checked. */
struct batch {
    struct player *player;
    int count;
    size_t bytes; /* the most that any process may need */
    struct batch_entry {
        struct call call;
        int opens, closes; /* groups, before the call and after it */
    } entries[BATCH_CALLS_MAX];
};

/* Draws one group, and fills its buffers. */
void batch_draw_group(struct batch *batch, struct player *player, const struct team *team);
/* Returns the first error. */
ncclResult_t batch_issue(const struct batch *batch);
/* Waits until the stream is idle, or the communicator has an error. */
ncclResult_t batch_await(const struct player *player, ncclComm_t comm);
void batch_check(struct batch *batch);
void batch_close(struct batch *batch);
/* Draws, issues and checks a whole batch on these teams. Empty ones are passed over. */
void batch_play(struct player *player, const struct team *teams, int count);

/* programs.c, recovery.c: a round of each test. `team` lasts from round to round. */

void programs_round(struct player players[PLAYERS_MAX], struct team *world);
void recovery_round(struct player players[PLAYERS_MAX], struct team *team);

/* halfway.c: one rank gives up in the middle */

/* Returns that rank, which has revoked or aborted. The others' communicators have failed. */
int halfway_through_calls(struct player *player, struct team *team, bool aborts);
/* Leaves the team empty. */
void halfway_through_making(struct player *player, struct team *team);

/* census.c: what the process holds while it has no communicator */

void census_take(void);
/* Fails unless the process comes back to what census_take found. */
void census_compare(void);
/* Seconds that either waits for closes to be confirmed, and for threads to end. */
extern int census_patience;

/* plant.c: faults of the test's own, which show that its checks can fail */

void plant_choose(const struct player *player, const char *name);
void plant_in_call(const struct player *player, const struct call *call);
void plant_in_round(void);
