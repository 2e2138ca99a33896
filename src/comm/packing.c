/* What BRAID_PACK comes to for one communicator. Every rank works it out from what all have told
 * each other, so they agree. */
#include "comm/private.h"
#include "exec/quantise.h"

/* In host memory one thread packs and unpacks, and it cannot outrun a faster path. */
enum { HOST_TRIAL_SPEED_MAX = 2500 }; /* Mbit/s */

enum { QUANTISED_BYTES_MIN = 1 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct comm_pack_verdict latest; /* of this process */

struct comm_pack_verdict comm_pack_verdict_latest(void) {
    base_lock(&lock);
    struct comm_pack_verdict verdict = latest;
    base_unlock(&lock);
    return verdict;
}

/* Its speed is 0 if all the ranks share a host. */
static struct link_reach fastest_network_path(const struct comm *comm) {
    struct link_reach fastest = {.speed = 0};
    for (uint32_t a = 0; a < comm->size; a++)
        for (uint32_t b = a + 1; b < comm->size; b++) {
            struct link_reach reach = link_group_reach(comm->links, a, b);
            if (reach.tier != LINK_SHM && reach.speed > fastest.speed)
                fastest = reach;
        }
    return fastest;
}

/* Never 0. */
static uint16_t kind_of(struct link_reach reach) {
    enum { SPEED_UNIT = 100 };
    return (uint16_t)(MIN(reach.speed / SPEED_UNIT, UINT16_MAX / LINK_NO_TIER - 1) * LINK_NO_TIER +
                      reach.tier);
}

static bool is_on_network(const struct comm *comm, uint32_t peer) {
    return peer != comm->rank && link_group_reach(comm->links, comm->rank, peer).tier != LINK_SHM;
}

static void agree_on_lossless(struct comm *comm) {
    uint32_t lacking = comm->size;
    comm->exec->packing.always = true;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        if (comm_rank_config_of(comm, rank).pack == COMM_PACK_LOSSLESS)
            comm->exec->packing.peers[rank] = is_on_network(comm, rank);
        else
            lacking = rank;
    }
    if (lacking < comm->size)
        base_warn("rank %u has BRAID_PACK=lossless and rank %u has not, so they do not pack",
                  comm->rank, lacking);
}

static bool all_want_a_trial(const struct comm *comm, struct link_reach fastest) {
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        struct comm_rank_config config = comm_rank_config_of(comm, rank);
        if (config.pack == COMM_PACK_OFF || config.pack == COMM_PACK_LOSSLESS ||
            (!config.has_gpu && fastest.speed > HOST_TRIAL_SPEED_MAX))
            return false;
    }
    return true;
}

static uint8_t least_blocks_max(const struct comm *comm) {
    uint8_t least = UINT8_MAX;
    for (uint32_t rank = 0; rank < comm->size; rank++)
        least = MIN(least, comm_rank_config_of(comm, rank).blocks_max);
    return least;
}

/* False unless every rank has had a trial on such a path, and under such a limit. Their trials may
 * differ, and then a size is packed only if all gained, with the most blocks that any needed. */
static bool recall_verdicts(const struct comm *comm, uint16_t path_kind,
                            uint8_t blocks[EXEC_PACK_SIZES]) {
    uint8_t blocks_max = least_blocks_max(comm);
    struct comm_pack_verdict joint = comm_rank_config_of(comm, 0).verdict;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        struct comm_pack_verdict verdict = comm_rank_config_of(comm, rank).verdict;
        if (verdict.path_kind != path_kind || verdict.blocks_max != blocks_max)
            return false;
        for (uint32_t i = 0; i < EXEC_PACK_SIZES; i++) {
            bool both_gain = joint.blocks[i] && verdict.blocks[i];
            joint.blocks[i] = both_gain ? MAX(joint.blocks[i], verdict.blocks[i]) : 0;
        }
    }
    memcpy(blocks, joint.blocks, sizeof joint.blocks);
    return true;
}

void comm_packing_agree(struct comm *comm) {
    struct exec_packing *packing = &comm->exec->packing;
    enum comm_pack own = comm_rank_config_of(comm, comm->rank).pack;
    struct link_reach fastest = fastest_network_path(comm);
    comm->quantises = own == COMM_PACK_8BIT && fastest.speed;
    if (own == COMM_PACK_LOSSLESS)
        agree_on_lossless(comm);
    if (!fastest.speed || !all_want_a_trial(comm, fastest))
        return;
    for (uint32_t rank = 0; rank < comm->size; rank++)
        packing->peers[rank] = is_on_network(comm, rank);
    if (!recall_verdicts(comm, kind_of(fastest), packing->blocks))
        comm->untried = (struct comm_pack_verdict){.path_kind = kind_of(fastest),
                                                   .blocks_max = least_blocks_max(comm)};
}

result comm_packing_try(struct comm *comm) {
    struct comm_pack_verdict verdict = comm->untried;
    if (!verdict.path_kind)
        return OK;
    TRY(comm_pack_trial(comm, verdict.blocks));
    memcpy(comm->exec->packing.blocks, verdict.blocks, sizeof verdict.blocks);
    base_lock(&lock);
    latest = verdict;
    base_unlock(&lock);
    return OK;
}

bool comm_call_wants_quantising(const struct comm_call *call) {
    return call->comm->quantises && !call->is_unlogged && plan_operation_reduces(call->operation) &&
           call->reduction == (enum comm_operator)EXEC_SUM && quant_takes(call->arithmetic.type) &&
           comm_call_buffers(call).input >= QUANTISED_BYTES_MIN;
}
