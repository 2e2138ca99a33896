/* The first rendezvous. The process that makes an id listens until all ranks have joined, and
 * then gives each of them everyone's peer info. Any thread may call. */
#pragma once

#include "base/base.h"
#include "bootstrap/loop.h"

enum { BOOTSTRAP_ID_BYTES = 128, BOOTSTRAP_RANKS_MAX = 1024, BOOTSTRAP_PEER_INFO_MAX = 4000 };

/* A process that is waited for, and has not run for this long, is named. */
#define BOOTSTRAP_LATE_AFTER (10 * SECOND)

/* Holds a secret, and the addresses at which its maker listens. Good for one rendezvous. */
struct bootstrap_id {
    uint8_t bytes[BOOTSTRAP_ID_BYTES];
};

struct bootstrap_roster {
    uint64_t group;           /* random, and the same for all ranks */
    struct reader peer_infos; /* one blob for each rank, in order */
    uint8_t *storage;         /* the caller frees this */
};

/* Under NCCL_COMM_ID every process gets the same id, and rank 0 listens once it joins. That id is
 * good for any number of rendezvous of one set of ranks, one after another. */
result bootstrap_id_create(struct bootstrap_id *id);
/* The same, but it ignores NCCL_COMM_ID. */
result bootstrap_id_create_fresh(struct bootstrap_id *id);
/* Forgets an id that will not be used, and fails any rank that waits with it. Does nothing unless
 * this process made the id. */
void bootstrap_id_discard(const struct bootstrap_id *id);
/* Likewise, but ranks that come in the next seconds are given the cause too. With `only_if_unused`,
 * it does nothing once a rank has come. */
void bootstrap_id_fail(const struct bootstrap_id *id, const char *cause, bool only_if_unused);
/* Where the maker of an id listens. */
struct bootstrap_maker {
    uint64_t namespace; /* or 0, and then it has one of the addresses */
    const struct fabric_address *addresses;
    uint32_t address_count;
    uint64_t local; /* for bootstrap_connect_local there */
};
/* Gives a socket whose bytes reach the maker by some other way than IP; or -1. */
typedef int bootstrap_tunnel_opener(const struct bootstrap_maker *maker);
/* From then on, a join that cannot reach the maker at once tries that too. */
void bootstrap_use_tunnels(bootstrap_tunnel_opener *open);

/* Blocks until every rank has joined, or `cancel` (which may be NULL) turns true. Ranks that are
 * late are waited for, and named. */
result bootstrap_join(const struct bootstrap_id *id, uint32_t size, uint32_t rank,
                      const struct writer *peer_info, const atomic_bool *cancel,
                      struct bootstrap_roster *roster);
/* Wraps a step of an init that comes before the join, and returns its result. If the step has
 * failed, the ranks that wait with `id` (which may be NULL, or no id) are told why. That takes a
 * second at most, and fails nothing, since the caller may correct its init and make it again. If
 * this process ends instead, they fail. */
result bootstrap_tell_refusal(const struct bootstrap_id *id, int rank, result outcome);
/* Has the ranks that wait with `id` warn of another rank's notice, in the same time. */
void bootstrap_pass_on(const struct bootstrap_id *id, uint32_t rank, const char *notice);
