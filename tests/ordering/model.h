/* Runs the product's own C under Relacy's model of relaxed memory.
 *
 * Relacy checks C++ that is written with its types. So the code under test is compiled with the
 * compiler's ThreadSanitizer hooks, which report every access and its memory order, and relacy.cc
 * stands where that sanitizer's library would, and hands them on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MODEL_THREADS = 4 };

struct model_scenario {
    void (*before)(void); /* nothing is checked in these two */
    void (*after)(void);
    void (*threads[MODEL_THREADS])(void);
};

/* Makes one side of a hand-off relaxed: the stores to the words with that name, or the loads. */
struct model_weakening {
    const char *name;
    bool stores;
};

/* NULL if all `runs` were sound, and otherwise Relacy's verdict. Without a weakening, it then also
 * prints the history of the run that failed. */
const char *model_check(const struct model_scenario *scenario, unsigned runs,
                        struct model_weakening weakening);

/* Zeroed memory for one run. Only accesses to it are modelled; threads may share no other, unless
 * it stands for something that orders nothing. Of more than `zeroed` bytes, the rest is stale. */
void *model_allocate(size_t size, size_t zeroed);
void model_name(const void *words, size_t size, const char *name);

void model_assert(bool claim);
void model_yield(void);
unsigned model_below(unsigned bound);

extern const struct model_scenario executors_share_a_ring, slots_cross_shared_memory,
    slots_cross_a_worker, ctrl_msgs_fill_the_shared_queue, a_worker_sends_and_sleeps,
    a_worker_receives, a_replay_wakes_a_sleeper;

struct transport_path;
/* shm.c: two ends of a new path. */
void shm_open_both(struct transport_path *ends[2]);
/* tcp_pool.c: a worker whose socket loops back. One thread must be `pool_run`. */
struct transport_path *pool_open_loop(void);
void pool_run(void);
/* The owner's share. */
void pool_work(void);

#ifdef __cplusplus
}
#endif
