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

static enum comm_pack own_pack(void) {
    return setting_is(SETTING_PACK, "lossless") ? COMM_PACK_LOSSLESS
           : setting_is(SETTING_PACK, "8bit")   ? COMM_PACK_8BIT
           : setting_is(SETTING_PACK, "off")    ? COMM_PACK_OFF
                                                : COMM_PACK_AUTO;
}

void comm_rank_config_write(const struct comm *comm, uint8_t bytes[LINK_RANK_CONFIG_BYTES]) {
    struct writer writer = writer_on(bytes, LINK_RANK_CONFIG_BYTES);
    struct comm_pack_verdict verdict = comm_pack_verdict_latest();
    bool gpu = false;
    (void)exec_uses_gpu(&gpu);
    put_u8(&writer, is_deterministic());
    put_u8(&writer, gpu);
    put_u8(&writer, (uint8_t)own_pack());
    put_u8(&writer, (uint8_t)comm->exec->blocks_max);
    put_u16(&writer, verdict.path_kind);
    put_u8(&writer, verdict.blocks_max);
    for (uint32_t i = 0; i < EXEC_PACK_SIZES; i++)
        put_u8(&writer, verdict.blocks[i]);
    put_u64(&writer, own_leaf());
    BASE_ASSERT(!writer.failed);
}

struct comm_rank_config comm_rank_config_of(const struct comm *comm, uint32_t rank) {
    struct reader reader = link_group_rank_config(comm->links, rank);
    struct comm_rank_config config = {.deterministic = get_u8(&reader)};
    config.has_gpu = get_u8(&reader);
    config.pack = get_u8(&reader);
    config.blocks_max = get_u8(&reader);
    config.verdict.path_kind = get_u16(&reader);
    config.verdict.blocks_max = get_u8(&reader);
    for (uint32_t i = 0; i < EXEC_PACK_SIZES; i++)
        config.verdict.blocks[i] = get_u8(&reader);
    config.leaf = get_u64(&reader);
    return config;
}

static result check_against(struct comm *comm, struct comm_rank_config own, uint32_t rank) {
    char peer[BASE_MESSAGE_MAX / 2];
    struct comm_rank_config other = comm_rank_config_of(comm, rank);
    bool quantises = own.pack == COMM_PACK_8BIT;
    if (other.deterministic == own.deterministic && (other.pack == COMM_PACK_8BIT) == quantises)
        return OK;
    link_group_explain(comm->links, rank, peer, sizeof peer);
    if (other.deterministic != own.deterministic)
        return FAIL(ERR_USAGE,
                    "BRAID_DETERMINISTIC must be the same on every rank; it is %d on rank %u, and "
                    "%d on %s. Where it is unset, allreduce:tree in NCCL_ALGO counts as 1",
                    own.deterministic, comm->rank, other.deterministic, peer);
    return FAIL(ERR_USAGE,
                "BRAID_PACK=8bit must be set on every rank or on none; it is %s on rank %u, and %s "
                "on %s",
                quantises ? "set" : "not set", comm->rank, quantises ? "not" : "is", peer);
}

/* Ranks that differ would plan schedules that do not fit together. */
result comm_check_rank_configs(struct comm *comm) {
    struct comm_rank_config own = comm_rank_config_of(comm, comm->rank);
    for (uint32_t rank = 0; rank < comm->size; rank++)
        TRY(check_against(comm, own, rank));
    if (own.deterministic && own.pack == COMM_PACK_8BIT)
        return FAIL(ERR_USAGE,
                    "BRAID_PACK=8bit makes a sum depend on the message's size, which deterministic "
                    "mode forbids; unset it, or set BRAID_DETERMINISTIC=0. Where that is unset, "
                    "allreduce:tree in NCCL_ALGO counts as 1");
    return OK;
}
