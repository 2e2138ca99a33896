/* Usage: soak_rank programs|recovery SEED PROCESS PROCESSES FOLDER PATIENCE [PLANT]; job.py starts
 * it.
 *
 * It plays rounds until FOLDER has a file called `stop`. On stdout it says `ready` once faults may
 * begin, and at the end its counts and `done`. It then lives until stdin ends, so that no peer has
 * cause to call it dead. FOLDER/doing.PROCESS has a line with the number of rounds that all
 * processes have finished, and then one for each thread. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "soak.h"

enum { LINE_BYTES = 256, TALLIES_MAX = 32, WARM_ROUNDS = 12 };

static const char *folder;
static char (*lines)[LINE_BYTES];

static pthread_mutex_t tally_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    const char *what;
    unsigned count;
} tallies[TALLIES_MAX];

/* SplitMix64. */
static uint64_t next(uint64_t *chance) {
    uint64_t x = *chance += 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

int draw(struct player *player, int bound) {
    CHECK(bound > 0);
    return (int)(next(&player->shared_chance) % (uint64_t)bound);
}

void dawdle(struct player *player) {
    uint64_t scale = next(&player->own_chance) % 12;
    if (scale > 2)
        base_sleep((int64_t)(next(&player->own_chance) % (4U << scale)) * MICROSECOND);
}

void announce(const struct player *player, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    base_format_list(lines[1 + player->index], LINE_BYTES, format, arguments);
    va_end(arguments);
}

void tally(const struct player *player, const char *what) {
    if (player->process != 0)
        return;
    pthread_mutex_lock(&tally_lock);
    size_t i = 0;
    while (tallies[i].what && strcmp(tallies[i].what, what) != 0)
        CHECK(++i < TALLIES_MAX);
    tallies[i].what = what;
    tallies[i].count++;
    pthread_mutex_unlock(&tally_lock);
}

static void open_files(int process, int processes) {
    const size_t bytes = (1 + PLAYERS_MAX) * sizeof *lines;
    char path[PATH_MAX];
    base_format(path, sizeof path, "%s/job", folder);
    job_join(path, process, processes);
    base_format(path, sizeof path, "%s/doing.%d", folder, process);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    CHECK(fd >= 0 && ftruncate(fd, (off_t)bytes) == 0);
    lines = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(lines != MAP_FAILED && close(fd) == 0);
}

/* The processes have to stop after the same round. */
static bool is_told_to_stop(void) {
    char path[PATH_MAX];
    base_format(path, sizeof path, "%s/stop", folder);
    bool told = access(path, F_OK) == 0;
    job_share(&told, sizeof told, 0);
    return told;
}

struct game {
    void (*round)(struct player players[PLAYERS_MAX], struct team *team);
    struct player players[PLAYERS_MAX];
    struct team team;
    uint64_t chance;
    unsigned rounds;
};

/* Each round has chances of its own, so that one's draws do not move the next one's. */
static void play_round(struct game *game) {
    for (int i = 0; i < PLAYERS_MAX; i++) {
        struct player *player = &game->players[i];
        player->shared_chance = next(&game->chance);
        player->own_chance = next(&game->chance) ^ (uint64_t)player->process;
    }
    game->round(game->players, &game->team);
    announce(game->players, "at the end of the round");
    job_barrier();
    base_format(lines[0], LINE_BYTES, "%u", ++game->rounds);
}

/* The process makes its connections and threads, and whatever else it keeps for good. */
static void warm_up(struct game *game) {
    struct making world = team_draw_init(game->players, team_of_all(game->players));
    team_share_id(game->players, &world, NULL);
    team_make(game->players, &world);
    game->team = world.children[0];
    while (game->rounds < WARM_ROUNDS)
        play_round(game);
    team_destroy(game->players, &game->team);
    announce(game->players, "in the first census");
    job_barrier();
    census_take();
    job_barrier();
}

static void print_counts(const struct game *game) {
    uint64_t calls = 0;
    for (int i = 0; i < PLAYERS_MAX; i++)
        calls += game->players[i].checked_calls;
    printf("%ju checked calls\n", (uintmax_t)calls);
    for (size_t i = 0; i < TALLIES_MAX && tallies[i].what; i++)
        printf("%u %s\n", tallies[i].count, tallies[i].what);
}

int main(int argc, char **argv) {
    CHECK(argc == 7 || argc == 8);
    bool recovers = strcmp(argv[1], "recovery") == 0;
    struct game game = {.round = recovers ? recovery_round : programs_round,
                        .chance = strtoull(argv[2], NULL, 10)};
    int process = (int)strtol(argv[3], NULL, 10);
    int processes = (int)strtol(argv[4], NULL, 10);
    CHECK(processes >= 2 && processes <= PROCESSES_MAX);
    folder = argv[5];
    census_patience = (int)strtol(argv[6], NULL, 10);
    CHECK(setvbuf(stdout, NULL, _IOLBF, 0) == 0);
    open_files(process, processes);
    device_start();
    for (int i = 0; i < PLAYERS_MAX; i++)
        game.players[i] = (struct player){i, process, processes, .stream = device_stream(),
                                          .memory = device_allocate(PLAYER_BYTES)};
    if (recovers)
        warm_up(&game);
    if (argc == 8)
        plant_choose(game.players, argv[7]);
    puts("ready");

    do {
        plant_in_round();
        play_round(&game);
    } while (!is_told_to_stop());
    team_destroy(game.players, &game.team);
    job_barrier();
    announce(game.players, "in the last census");
    if (recovers)
        census_compare();
    for (int i = 0; i < PLAYERS_MAX; i++)
        NCCL(ncclMemFree(game.players[i].memory));
    print_counts(&game);
    puts("done");
    while (getchar() != EOF)
        continue;
    return 0;
}
