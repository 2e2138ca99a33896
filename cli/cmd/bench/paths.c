/* The paths between the ranks, as Braid's library tells them. */
#include "cmd/bench/report.h"

#include <string.h>

enum { ALL_PAIRS_UP_TO = 8, PIECES = 3 };

struct description {
    char pieces[PIECES][BENCH_RECORD_MAX];
};

/* Each rank describes the paths to the one that is `distance` after it. */
static void gather_at(struct bench_rank *self, const struct library *library, uint32_t distance,
                      struct description *all) {
    static char pieces[BENCH_RANKS_MAX][BENCH_RECORD_MAX];
    uint32_t ranks = self->options->ranks;
    struct description own = {0};
    LIBRARY_CALL(library, braidCommDescribePaths, library->comm,
                 (int)((self->rank + distance) % ranks), (char *)&own, sizeof own);
    for (int piece = 0; piece < PIECES; piece++) {
        bench_exchange(self, library, own.pieces[piece], BENCH_RECORD_MAX, pieces);
        for (uint32_t rank = 0; rank < ranks; rank++)
            memcpy(all[rank].pieces[piece], pieces[rank], BENCH_RECORD_MAX);
    }
}

struct bench_paths bench_paths_gather(struct bench_rank *self, const struct bench_member *members) {
    static struct description all[BENCH_RANKS_MAX];
    const struct library *library = &self->libraries[0];
    uint32_t ranks = self->options->ranks;
    uint32_t farthest = ranks > ALL_PAIRS_UP_TO ? 1 : ranks / 2;
    struct bench_paths paths = {0};
    for (uint32_t rank = 0; rank < ranks; rank++)
        if (!members[rank].describes_paths)
            return paths;
    for (uint32_t distance = 1; distance <= farthest; distance++) {
        gather_at(self, library, distance, all);
        /* Half way round, the later ranks would name the same pairs again. */
        for (uint32_t rank = 0; rank < (2 * distance == ranks ? distance : ranks); rank++) {
            const char *text = cli_format("%.*s", (int)sizeof *all, (const char *)&all[rank]);
            *ARRAY_ADD(paths) = (struct bench_path){rank, (rank + distance) % ranks,
                                                    *text ? cli_printable(text) : "no path"};
        }
    }
    return paths;
}
