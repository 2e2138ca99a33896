/* The settings that each rank tells the others at init. */
#include "comm/private.h"

#include <sodium.h>
#include <strings.h>

/* Slurm's address is the switches from the top down and then the node, with periods between. The
 * node's name may have periods too, so the pattern tells where it begins. */
static size_t switches_length(const char *address) {
    const char *pattern = setting_text(SETTING_SLURM_TOPOLOGY_ADDR_PATTERN);
    const char *end = address;
    for (const char *period = strchr(end, '.'); period; period = strchr(end, '.')) {
        if (pattern) {
            pattern = strchr(pattern, '.');
            if (!pattern)
                break;
            pattern++;
        }
        end = period + 1;
    }
    return end > address ? (size_t)(end - 1 - address) : 0;
}

/* Ranks that are not told theirs count as being on one leaf. */
static uint64_t own_leaf(void) {
    const char *name = setting_text(SETTING_LEAF);
    size_t length = name ? strlen(name) : 0;
    if (!name) {
        name = setting_text(SETTING_SLURM_TOPOLOGY_ADDR);
        length = name ? switches_length(name) : 0;
    }
    uint64_t digest[crypto_generichash_BYTES_MIN / sizeof(uint64_t)];
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)name, length, NULL, 0);
    return digest[0];
}

/* NCCL's tree sums in one order at any size, so vLLM and SGLang ask for determinism by naming it
 * for all-reduce. A bare `Tree` is a recipe's tuning. As in NCCL, a later part overrides. */
static bool pins_all_reduce_to_tree(const char *list) {
    static const char prefix[] = "allreduce:";
    bool pins = false;
    while (list && *list) {
        char part[BASE_TEXT_MAX];
        size_t length = 0;
        for (; *list && *list != ';'; list++)
            if (*list != ' ' && length < sizeof part - 1)
                part[length++] = *list;
        part[length] = '\0';
        list += *list == ';';
        if (strncasecmp(part, prefix, strlen(prefix)) == 0)
            pins = strcasecmp(part + strlen(prefix), "tree") == 0;
    }
    return pins;
}

static bool is_deterministic(void) {
    return setting_text(SETTING_DETERMINISTIC)
               ? setting_number(SETTING_DETERMINISTIC)
               : pins_all_reduce_to_tree(setting_text(SETTING_ALGO));
}

void comm_rank_config_write(uint8_t bytes[LINK_RANK_CONFIG_BYTES]) {
    struct writer writer = writer_on(bytes, LINK_RANK_CONFIG_BYTES);
    put_u8(&writer, is_deterministic());
    put_u8(&writer, setting_is(SETTING_PACK, "lossless"));
    put_u64(&writer, own_leaf());
}

struct comm_rank_config comm_rank_config_of(const struct comm *comm, uint32_t rank) {
    struct reader reader = link_group_rank_config(comm->links, rank);
    struct comm_rank_config config = {.deterministic = get_u8(&reader)};
    config.packs = get_u8(&reader);
    config.leaf = get_u64(&reader);
    return config;
}

/* Ranks that differ would plan schedules that do not fit together. */
result comm_check_rank_configs(struct comm *comm) {
    bool own = comm_rank_config_of(comm, comm->rank).deterministic;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        char peer[BASE_MESSAGE_MAX / 2];
        if (comm_rank_config_of(comm, rank).deterministic == own)
            continue;
        link_group_explain(comm->links, rank, peer, sizeof peer);
        return FAIL(ERR_USAGE,
                    "BRAID_DETERMINISTIC must be the same on every rank; it is %d on rank %u, and "
                    "%d on %s. Where it is unset, allreduce:tree in NCCL_ALGO counts as 1",
                    own, comm->rank, !own, peer);
    }
    return OK;
}

result comm_agree_on_packing(struct comm *comm) {
    bool own = comm_rank_config_of(comm, comm->rank).packs;
    uint32_t lacking = comm->size;
    for (uint32_t rank = 0; rank < comm->size && own; rank++) {
        if (!comm_rank_config_of(comm, rank).packs)
            lacking = rank;
        else if (rank != comm->rank)
            comm->exec->packs[rank] =
                link_group_reach(comm->links, comm->rank, rank).tier != LINK_SHM;
    }
    if (lacking < comm->size)
        base_warn("rank %u has BRAID_PACK=lossless and rank %u has not, so they do not pack",
                  comm->rank, lacking);
    return OK;
}
