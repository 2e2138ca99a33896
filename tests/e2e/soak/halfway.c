/* One rank, the quitter, revokes or aborts in the middle of something. Whatever the others were
 * doing must then be right, or fail with ncclRemoteError. */
#include "soak.h"

#define SUCCEEDS_OR(code, outcome) succeeds_or(__LINE__, code, outcome)

static bool succeeds_or(int line, ncclResult_t code, ncclResult_t outcome) {
    if (outcome != ncclSuccess)
        rank_expect(__FILE__, line, "a call that was cut short", outcome, code, "");
    return outcome == ncclSuccess;
}

struct interruption {
    struct player *player;
    ncclComm_t comm;
    bool aborts;
};

static void *interrupt(void *argument) {
    const struct interruption *plan = argument;
    device_start();
    dawdle(plan->player);
    NCCL(plan->aborts ? ncclCommAbort(plan->comm)
                      : ncclCommRevoke(plan->comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* Ends the open group while another thread interrupts it. The group's calls keep the communicator
 * alive, however early that thread runs. */
static ncclResult_t end_group_interrupted(struct interruption plan) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, interrupt, &plan) == 0);
    ncclResult_t outcome = ncclGroupEnd();
    CHECK(pthread_join(thread, NULL) == 0);
    return outcome;
}

static void quit_calls(struct batch *batch, struct team *team, bool aborts) {
    NCCL(ncclGroupStart());
    NCCL(batch_issue(batch));
    ncclResult_t outcome =
        end_group_interrupted((struct interruption){batch->player, team->self.comm, aborts});
    device_wait(batch->player->stream);
    /* The output of a kernel that has been released is undefined. */
    if (SUCCEEDS_OR(ncclInvalidUsage, outcome) && !device_is_gpu())
        batch_check(batch);
    if (aborts)
        team->self.comm = NULL;
}

static void outlive_calls(struct batch *batch, const struct team *team) {
    struct player *player = batch->player;
    ncclComm_t comm = team->self.comm;
    dawdle(player);
    ncclResult_t outcome = batch_issue(batch);
    if (!SUCCEEDS_OR(ncclRemoteError, outcome ? outcome : batch_await(player, comm)))
        return;
    batch_check(batch);
    announce(player, "in an all-reduce that the quitter never makes");
    outcome =
        ncclAllReduce(player->memory, player->memory, 1, ncclInt32, ncclSum, comm, player->stream);
    REFUSED(outcome ? outcome : batch_await(player, comm), ncclRemoteError, "");
}

int halfway_through_calls(struct player *player, struct team *team, bool aborts) {
    struct batch batch;
    int quitter = draw(player, team->size);
    tally(player, aborts ? "aborts during calls" : "revokes during calls");
    batch_draw_group(&batch, player, team);
    announce(player, "waiting for the others to finish their calls");
    job_barrier();
    if (team->self.comm && team->self.rank == quitter)
        quit_calls(&batch, team, aborts);
    else if (team->self.comm)
        outlive_calls(&batch, team);
    batch_close(&batch);
    return quitter;
}

static bool has_rendezvous(const struct making *making) {
    return making->way == BY_INIT || making->way == BY_GROW;
}

/* Nothing can interrupt a blocking call that has no parent. */
static struct making draw_making(struct player *player, const struct team *team) {
    struct team all = team_of_all(player);
    int way = draw(player, 4);
    if (way == BY_SPLIT)
        return team_draw_split(player, team);
    if (way == BY_SHRINK && team->size > 1)
        return team_draw_shrink(player, team, NO_RANK);
    struct making making = way != BY_INIT && team->size < all.size
                               ? team_draw_grow(player, team)
                               : team_draw_init(player, team_draw_some(player, &all, 2));
    making.children[0].blocking = false;
    team_share_id(player, &making, NULL);
    return making;
}

static void quit_making(struct player *player, struct team *team, struct making *making) {
    if (!has_rendezvous(making) && team->blocking) {
        NCCL(ncclGroupStart());
        NCCL(team_begin(player, making));
        SUCCEEDS_OR(ncclInvalidUsage,
                    end_group_interrupted((struct interruption){player, team->self.comm, true}));
        team->self.comm = NULL;
    } else {
        REFUSED(team_begin(player, making), ncclInProgress, "");
        dawdle(player);
    }
    /* A split's handle may be set at any moment until its parent has been aborted. */
    if (making->way == BY_SPLIT)
        team_abort(player, team);
    NCCL(ncclCommAbort(making->made));
    making->made = NULL;
}

/* The ranks of a rendezvous wait for one that quit before it came, so they do not wait here. */
static void outlive_making(struct player *player, struct making *making) {
    ncclResult_t begun = team_begin(player, making);
    if (has_rendezvous(making))
        REFUSED(begun, ncclInProgress, "");
    else
        SUCCEEDS_OR(ncclRemoteError, team_settle(making, begun));
}

void halfway_through_making(struct player *player, struct team *team) {
    static const char *const names[] = {[BY_INIT] = "aborts during inits",
                                        [BY_SPLIT] = "aborts during splits",
                                        [BY_SHRINK] = "aborts during shrinks",
                                        [BY_GROW] = "aborts during grows"};
    struct making making = draw_making(player, team);
    int quitter = making.children[0].members[draw(player, making.children[0].size)];
    tally(player, names[making.way]);
    announce(player, "waiting for the others to finish their calls");
    job_barrier();
    dawdle(player);
    if (player->process == quitter)
        quit_making(player, team, &making);
    else if (team_has_part(player, &making))
        outlive_making(player, &making);

    announce(player, "waiting for the others to notice the abort of process %d", quitter);
    job_barrier();
    dawdle(player);
    ncclResult_t state = ncclInProgress;
    if (making.made)
        NCCL(ncclCommGetAsyncError(making.made, &state));
    /* An id is forgotten if its maker aborts before any rank has come with it. */
    bool turned_away = state == ncclSystemError && has_rendezvous(&making);
    if (state != ncclInProgress && !turned_away)
        SUCCEEDS_OR(ncclRemoteError, state);
    NCCL(ncclCommAbort(making.made));
    team_abort(player, team);
}
