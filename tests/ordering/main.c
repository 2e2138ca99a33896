/* Each scenario is sound as the product has it, and unsound once any one of its hand-offs is made
 * relaxed, on either side. The argument, if any, multiplies the number of runs. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { WORDS_MAX = 8, RUNS_TO_CATCH = 5000 };

static const struct check {
    const char *title;
    const struct model_scenario *scenario;
    unsigned runs;
    const char *words[WORDS_MAX];
} checks[] = {
    {"executors share a ring", &executors_share_a_ring, 500, {"ready", "freed"}},
    {"slots cross shared memory",
     &slots_cross_shared_memory,
     300,
     {"sender's ready", "sender's freed", "receiver's ready", "receiver's freed", "gone",
      "number"}},
    {"slots cross a worker",
     &slots_cross_a_worker,
     300,
     {"sender's ready", "sender's freed", "receiver's ready", "receiver's freed", "in.written"}},
    {"a replay wakes a sleeper", &a_replay_wakes_a_sleeper, 300, {"sender's ready"}},
    {"control messages fill the shared queue",
     &ctrl_msgs_fill_the_shared_queue,
     500,
     {"number", "taken", "closed"}},
    {"a worker sends and sleeps",
     &a_worker_sends_and_sleeps,
     500,
     {"out.written", "out.read", "held"}},
    {"a worker receives", &a_worker_receives, 500, {"in.written", "in.read", "has_sink", "failed"}},
};

static bool passes(const struct check *check, unsigned factor) {
    const char *verdict =
        model_check(check->scenario, check->runs * factor, (struct model_weakening){0});
    printf("%s, %u runs: %s\n", check->title, check->runs * factor, verdict ? verdict : "sound");
    bool good = !verdict;
    for (const char *const *word = check->words; *word; word++) {
        for (int stores = 0; stores < 2; stores++) {
            verdict = model_check(check->scenario, RUNS_TO_CATCH,
                                  (struct model_weakening){*word, stores});
            printf("    with relaxed %s %s: %s\n", stores ? "stores to" : "loads of", *word,
                   verdict ? verdict : "NOT CAUGHT");
            good &= verdict != NULL;
        }
    }
    return good;
}

int main(int argc, char **argv) {
    long factor = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
    if (argc > 2 || factor < 1 || factor > 100000) {
        fprintf(stderr, "usage: ordering_model [FACTOR], from 1 to 100000\n");
        return 2;
    }
    bool good = true;
    for (size_t i = 0; i < sizeof checks / sizeof checks[0]; i++)
        good &= passes(&checks[i], (unsigned)factor);
    return !good;
}
