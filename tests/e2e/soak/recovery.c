/* Random recoveries: in each round, one communicator gives way to another. */
#include "soak.h"

static void revoke_team(struct player *player, const struct team *team) {
    announce(player, "revoking a communicator of %d", team->size);
    NCCL(ncclCommRevoke(team->self.comm, NCCL_REVOKE_DEFAULT));
}

/* An abort or a revoke may fail a peer's last call, so the peers finish theirs first. */
static void await_all(const struct player *player) {
    announce(player, "waiting for the others to finish their calls");
    job_barrier();
}

static void revoke_at_rest(struct player *player, const struct team *team) {
    tally(player, "revokes");
    await_all(player);
    revoke_team(player, team);
}

/* The first child takes the parent's place. A parent that still works makes calls beside it. */
static void replace(struct player *player, struct team *team, struct making *making, bool works) {
    team_make(player, making);
    struct team teams[] = {making->children[0], making->children[1], *team};
    if (works)
        batch_play(player, teams, COUNT_OF(teams));
    bool aborts = draw(player, 2);
    if (aborts && works)
        await_all(player);
    if (aborts)
        tally(player, "aborts");
    (aborts ? team_abort : team_destroy)(player, team);
    batch_play(player, teams, COLORS);
    team_destroy(player, &teams[1]);
    *team = teams[0];
}

static void start_afresh(struct player *player, struct team *team) {
    struct team all = team_of_all(player);
    struct making making = team_draw_init(player, team_draw_some(player, &all, 2));
    team_share_id(player, &making, NULL);
    team_make(player, &making);
    *team = making.children[0];
}

static void abort_at_rest(struct player *player, struct team *team) {
    tally(player, "aborts");
    await_all(player);
    team_abort(player, team);
}

static void revoke_and_split(struct player *player, struct team *team) {
    struct making making = team_draw_split(player, team);
    revoke_at_rest(player, team);
    replace(player, team, &making, false);
}

static void shrink(struct player *player, struct team *team) {
    struct making making = team_draw_shrink(player, team, NO_RANK);
    bool revokes = draw(player, 3) == 0;
    bool stops = making.shrink_flags == NCCL_SHRINK_ABORT;
    if (revokes)
        revoke_at_rest(player, team);
    else if (stops)
        await_all(player);
    replace(player, team, &making, !revokes && !stops);
}

static void grow(struct player *player, struct team *team) {
    struct making making = team_draw_grow(player, team);
    bool revokes = draw(player, 3) == 0;
    if (revokes)
        revoke_at_rest(player, team);
    team_share_id(player, &making, NULL);
    replace(player, team, &making, !revokes);
}

static void survive_an_abort(struct player *player, struct team *team) {
    int lost = halfway_through_calls(player, team, true);
    struct making making = team_draw_shrink(player, team, lost);
    replace(player, team, &making, false);
}

static void follow_a_revoke(struct player *player, struct team *team) {
    int first = halfway_through_calls(player, team, false);
    if (team->self.rank != first)
        revoke_team(player, team);
    struct making making =
        draw(player, 2) ? team_draw_split(player, team) : team_draw_shrink(player, team, NO_RANK);
    replace(player, team, &making, false);
}

void recovery_round(struct player players[PLAYERS_MAX], struct team *team) {
    static void (*const moves[])(struct player *, struct team *) = {abort_at_rest,
                                                                    revoke_and_split,
                                                                    shrink,
                                                                    shrink,
                                                                    survive_an_abort,
                                                                    follow_a_revoke,
                                                                    halfway_through_making,
                                                                    halfway_through_making};
    struct player *player = &players[0];
    if (!team->size)
        start_afresh(player, team);
    batch_play(player, team, 1);
    if (team->size == 1 || (team->size < player->processes && draw(player, 2))) {
        if (draw(player, 4))
            grow(player, team);
        else
            halfway_through_making(player, team);
    } else {
        moves[draw(player, COUNT_OF(moves))](player, team);
    }
}
