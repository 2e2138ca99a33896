/* Random programs: in each round, a few threads make calls on communicators of their own. */
#include "soak.h"

enum { TEAMS_MAX = 6, BATCHES_MAX = 8 };

struct part {
    struct player *player;
    struct team teams[TEAMS_MAX];
    int count;
    pthread_t thread;
};

/* By a split, or from a fresh id. */
static void add_teams(struct part *part, struct player *maker, const struct team *parent) {
    if (part->count + COLORS > TEAMS_MAX)
        return;
    bool splits = draw(maker, 3);
    struct making making = splits ? team_draw_split(maker, parent)
                                  : team_draw_init(maker, team_draw_some(maker, parent, 1));
    if (!splits)
        team_share_id(maker, &making, parent);
    team_make(maker, &making);
    for (int color = 0; color < COLORS && making.children[color].size; color++) {
        making.children[color].self.stream = part->player->stream;
        part->teams[part->count++] = making.children[color];
    }
}

static void *play(void *argument) {
    struct part *part = argument;
    struct player *player = part->player;
    device_start();
    for (int left = 1 + draw(player, BATCHES_MAX); left > 0; left--) {
        /* On a GPU, NCCL may deadlock if an init meets another thread's kernels. */
        if (draw(player, 8) == 0 && !device_is_gpu())
            add_teams(part, player, &part->teams[draw(player, part->count)]);
        batch_play(player, part->teams, part->count);
    }
    announce(player, "at the end of its part");
    return NULL;
}

static void end_team(struct player *player, struct team *team) {
    ncclComm_t comm = team->self.comm;
    announce(player, "finalizing a communicator of %d", team->size);
    if (draw(player, 2) && comm)
        NCCL(rank_settle(comm, ncclCommFinalize(comm)));
    team_destroy(player, team);
}

void programs_round(struct player players[PLAYERS_MAX], struct team *world) {
    struct player *first = &players[0];
    if (!world->size) {
        struct making making = team_draw_init(first, team_of_all(first));
        team_share_id(first, &making, NULL);
        team_make(first, &making);
        *world = making.children[0];
    }
    /* The first thread also has the communicator that lasts for the whole job. */
    struct part parts[PLAYERS_MAX] = {{.player = first, .teams = {*world}, .count = 1}};
    int threads = 1 + draw(first, PLAYERS_MAX);
    for (int i = 0; i < threads; i++) {
        parts[i].player = &players[i];
        while (!parts[i].count || draw(first, 3) == 0)
            add_teams(&parts[i], first, world);
    }
    for (int i = 1; i < threads; i++)
        CHECK(pthread_create(&parts[i].thread, NULL, play, &parts[i]) == 0);
    play(&parts[0]);
    for (int i = 1; i < threads; i++)
        CHECK(pthread_join(parts[i].thread, NULL) == 0);
    for (int i = 0; i < threads; i++)
        for (int team = i == 0; team < parts[i].count; team++)
            end_team(first, &parts[i].teams[team]);
}
