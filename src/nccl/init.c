/* Making communicators: from an id, and from one another. */
#include "nccl/entry.h"

#include <strings.h>

static result make_id(const char *function, ncclUniqueId *uniqueId) {
    base_log_refresh();
    TRY(entry_check_pointer(function, "uniqueId", uniqueId));
    TRY(settings_check());
    return bootstrap_id_create((struct bootstrap_id *)uniqueId);
}

TWIN(ncclGetUniqueId);
ncclResult_t pncclGetUniqueId(ncclUniqueId *uniqueId) {
    return (ncclResult_t)make_id("ncclGetUniqueId", uniqueId);
}

static result check_range(const char *function, const char *argument, int value, int least,
                          int most) {
    if (value >= least && value <= most)
        return OK;
    return FAIL(ERR_ARGUMENT, "%s: %s is %d, and must be from %d to %d", function, argument, value,
                least, most);
}

/* The struct has grown from release to release, at times into its own padding. A field is there if
 * both the caller's size and its version say so. */
#define HAS_FIELD(config, field, major, minor)                                                     \
    ((config)->version >= NCCL_VERSION(major, minor, 0) &&                                         \
     (config)->size >= offsetof(ncclConfig_t, field) + sizeof(config)->field)

/* As in NCCL, the environment overrides the config. A plugin's name asks for nothing. */
static result read_network(const char *function, const ncclConfig_t *given,
                           struct link_network *network) {
    if (HAS_FIELD(given, netName, 2, 17) && given->netName && !setting_text(SETTING_NET))
        network->net = strcasecmp(given->netName, "IB") == 0       ? LINK_NET_IB
                       : strcasecmp(given->netName, "Socket") == 0 ? LINK_NET_SOCKET
                                                                   : LINK_NET_ANY;
    if (!HAS_FIELD(given, trafficClass, 2, 26) || given->trafficClass < 0)
        return OK;
    TRY(check_range(function, "config->trafficClass", given->trafficClass, 0, UINT8_MAX));
    network->has_class = true;
    network->traffic_class = (uint8_t)given->trafficClass;
    return OK;
}

static result read_config(const char *function, const ncclConfig_t *given,
                          struct comm_config *config) {
    TRY(entry_check_head(function, given, offsetof(ncclConfig_t, cgaClusterSize), NCCL_API_MAGIC,
                         "NCCL_CONFIG_INITIALIZER"));
    if (given->blocking != NCCL_CONFIG_UNDEF_INT && given->blocking != 0 && given->blocking != 1)
        return FAIL(ERR_ARGUMENT, "%s: config->blocking is %d, and must be 0 or 1", function,
                    given->blocking);
    *config = (struct comm_config){.blocking = given->blocking != 0};
    if (HAS_FIELD(given, maxCTAs, 2, 17) && given->maxCTAs > 0)
        config->blocks_max = (uint32_t)given->maxCTAs;
    if (HAS_FIELD(given, commName, 2, 27) && given->commName)
        base_format(config->name, sizeof config->name, "%s", given->commName);
    return read_network(function, given, &config->network);
}

static result make_target(const char *function, const char *argument, ncclComm_t *handle,
                          const ncclConfig_t *config, const struct comm *parent,
                          struct comm_target *target) {
    base_log_refresh();
    TRY(entry_check_pointer(function, argument, (void *)handle));
    *handle = NULL;
    TRY(settings_check());
    *target = (struct comm_target){(struct comm **)handle,
                                   parent ? *comm_config_of(parent)
                                          : (struct comm_config){.blocking = true}};
    if (config)
        TRY(read_config(function, config, &target->config));
    if (setting_number(SETTING_COMM_BLOCKING) >= 0)
        target->config.blocking = setting_number(SETTING_COMM_BLOCKING);
    if (setting_number(SETTING_MAX_CTAS))
        target->config.blocks_max = (uint32_t)setting_number(SETTING_MAX_CTAS);
    return OK;
}

static result check_init(const char *function, ncclComm_t *comm, int nranks, int rank,
                         const ncclConfig_t *config, struct comm_target *target) {
    TRY(make_target(function, "comm", comm, config, NULL, target));
    TRY(check_range(function, "nranks", nranks, 1, BOOTSTRAP_RANKS_MAX));
    return check_range(function, "rank", rank, 0, nranks - 1);
}

static result init(const char *function, ncclComm_t *comm, int nranks, const ncclUniqueId *id,
                   int rank, const ncclConfig_t *config) {
    struct comm_target target;
    TRY(bootstrap_tell_refusal((const struct bootstrap_id *)id, rank,
                               check_init(function, comm, nranks, rank, config, &target)));
    TRY(entry_check_pointer(function, "the id", id));
    return comm_create(&target, (const struct bootstrap_id *)id, (uint32_t)nranks, (uint32_t)rank,
                       EXEC_CURRENT_DEVICE);
}

TWIN(ncclCommInitRank);
ncclResult_t pncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    return entry_result(init("ncclCommInitRank", comm, nranks, &commId, rank, NULL));
}

TWIN(ncclCommInitRankConfig);
ncclResult_t pncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                     ncclConfig_t *config) {
    return entry_result(init("ncclCommInitRankConfig", comm, nranks, &commId, rank, config));
}

static result init_scalable(ncclComm_t *comm, int nranks, int rank, int id_count,
                            const ncclUniqueId *ids, const ncclConfig_t *config) {
    static const char function[] = "ncclCommInitRankScalable";
    TRY(entry_check_pointer(function, "commIds", ids));
    result checked = check_range(function, "nranks", nranks, 1, BOOTSTRAP_RANKS_MAX);
    if (checked == OK)
        checked = check_range(function, "nId", id_count, 1, nranks);
    TRY(bootstrap_tell_refusal(id_count > 0 ? (const struct bootstrap_id *)ids : NULL, rank,
                               checked));
    for (int i = 1; i < id_count; i++)
        if (memcmp(&ids[i], ids, sizeof *ids) != 0)
            bootstrap_id_discard((const struct bootstrap_id *)&ids[i]);
    return init(function, comm, nranks, ids, rank, config);
}

TWIN(ncclCommInitRankScalable);
ncclResult_t pncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId,
                                       ncclUniqueId *commIds, ncclConfig_t *config) {
    return entry_result(init_scalable(newcomm, nranks, myrank, nId, commIds, config));
}

static result init_one_of_all(ncclComm_t *comm, const ncclUniqueId *id, int size, int rank,
                              int ordinal) {
    struct comm_target target;
    TRY(make_target("ncclCommInitAll", "comm", comm, NULL, NULL, &target));
    return comm_create(&target, (const struct bootstrap_id *)id, (uint32_t)size, (uint32_t)rank,
                       ordinal);
}

static result init_all(ncclComm_t *comms, int ndev, const int *devlist) {
    ncclUniqueId id;
    TRY(entry_check_pointer("ncclCommInitAll", "comm", (void *)comms));
    TRY(check_range("ncclCommInitAll", "ndev", ndev, 1, BOOTSTRAP_RANKS_MAX));
    for (int rank = 0; rank < ndev; rank++) {
        comms[rank] = NULL;
        if (devlist && devlist[rank] < 0)
            return FAIL(ERR_ARGUMENT, "ncclCommInitAll: devlist[%d] is %d", rank, devlist[rank]);
    }
    TRY(make_id("ncclCommInitAll", &id));
    result outcome = OK;
    comm_group_start();
    for (int rank = 0; rank < ndev && outcome == OK; rank++)
        outcome = comm_group_record(
            init_one_of_all(&comms[rank], &id, ndev, rank, devlist ? devlist[rank] : rank));
    result ended = comm_group_end(NULL);
    if (outcome != OK)
        bootstrap_id_discard((const struct bootstrap_id *)&id);
    return outcome ? outcome : ended;
}

TWIN(ncclCommInitAll);
ncclResult_t pncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist) {
    return entry_result(init_all(comm, ndev, devlist));
}

static result split(ncclComm_t handle, int color, int key, ncclComm_t *newcomm,
                    const ncclConfig_t *config) {
    struct comm *parent;
    struct comm_target target;
    TRY(entry_check_comm("ncclCommSplit", handle, &parent));
    TRY(make_target("ncclCommSplit", "newcomm", newcomm, config, parent, &target));
    TRY(check_range("ncclCommSplit", "color", color, NCCL_SPLIT_NOCOLOR, INT_MAX));
    return comm_split(&target, parent, color, key);
}

TWIN(ncclCommSplit);
ncclResult_t pncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                            ncclConfig_t *config) {
    return entry_result_among(comm, split(comm, color, key, newcomm, config));
}

static result read_exclusions(const struct comm *parent, const int *list, int count,
                              bool *excluded) {
    static const char function[] = "ncclCommShrink";
    TRY(entry_check_pointer(function, "excludeRanksList", list));
    TRY(check_range(function, "excludeRanksCount", count, 1, (int)comm_size(parent) - 1));
    for (int i = 0; i < count; i++) {
        TRY(check_range(function, "an excluded rank", list[i], 0, (int)comm_size(parent) - 1));
        excluded[list[i]] = true;
    }
    if (excluded[comm_rank(parent)])
        return FAIL(ERR_ARGUMENT, "%s: rank %u excludes itself; only the ranks that stay call this",
                    function, comm_rank(parent));
    return OK;
}

static result shrink(ncclComm_t handle, const int *list, int count, ncclComm_t *newcomm,
                     const ncclConfig_t *config, int flags) {
    struct comm *parent;
    struct comm_target target;
    bool excluded[BOOTSTRAP_RANKS_MAX] = {false};
    TRY(entry_check_comm("ncclCommShrink", handle, &parent));
    TRY(make_target("ncclCommShrink", "newcomm", newcomm, config, parent, &target));
    TRY(check_range("ncclCommShrink", "shrinkFlags", flags, NCCL_SHRINK_DEFAULT,
                    NCCL_SHRINK_ABORT));
    TRY(read_exclusions(parent, list, count, excluded));
    return comm_shrink(&target, parent, excluded, flags == NCCL_SHRINK_ABORT);
}

TWIN(ncclCommShrink);
ncclResult_t pncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                             ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags) {
    return entry_result_among(
        comm, shrink(comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags));
}

static result make_grow_id(ncclComm_t handle, ncclUniqueId *uniqueId) {
    struct comm *comm;
    TRY(entry_check_comm("ncclCommGetUniqueId", handle, &comm));
    TRY(entry_check_pointer("ncclCommGetUniqueId", "uniqueId", uniqueId));
    return comm_grow_id_create(comm, (struct bootstrap_id *)uniqueId);
}

TWIN(ncclCommGetUniqueId);
ncclResult_t pncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId) {
    return (ncclResult_t)make_grow_id(comm, uniqueId);
}

static result check_grow(const char *function, struct comm *parent, int size, int rank,
                         ncclComm_t *newcomm, const ncclConfig_t *config,
                         struct comm_target *target) {
    TRY(make_target(function, "newcomm", newcomm, config, parent, target));
    TRY(check_range(function, "nRanks", size, (int)comm_size(parent) + 1, BOOTSTRAP_RANKS_MAX));
    if (rank != -1)
        return FAIL(ERR_ARGUMENT, "%s: rank is %d; a member keeps its rank, and passes -1",
                    function, rank);
    return OK;
}

static result grow(ncclComm_t handle, int size, const ncclUniqueId *uniqueId, int rank,
                   ncclComm_t *newcomm, const ncclConfig_t *config) {
    static const char function[] = "ncclCommGrow";
    const struct bootstrap_id *id = (const struct bootstrap_id *)uniqueId;
    struct comm *parent;
    struct comm_target target;
    if (!handle)
        return init(function, newcomm, size, uniqueId, rank, config);
    TRY(entry_check_comm(function, handle, &parent));
    if (!id)
        id = comm_grow_id(parent);
    TRY(bootstrap_tell_refusal(id, (int)comm_rank(parent),
                               check_grow(function, parent, size, rank, newcomm, config, &target)));
    return comm_grow(&target, parent, id, (uint32_t)size);
}

TWIN(ncclCommGrow);
ncclResult_t pncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank,
                           ncclComm_t *newcomm, ncclConfig_t *config) {
    return entry_result_among(comm, grow(comm, nRanks, uniqueId, rank, newcomm, config));
}
