#include "base/base.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

static const struct {
    const char *name;
    int64_t usual, least, most; /* for numbers */
} settings[SETTING_COUNT] = {
    [SETTING_DEVICE] = {"BRAID_DEVICE", 0, 0, 0},
    [SETTING_TIMEOUT] = {"BRAID_TIMEOUT", 30, 1, 1000000},
    [SETTING_PATIENCE] = {"BRAID_PATIENCE", 60, 1, 1000000},
    [SETTING_ON_FAILURE] = {"BRAID_ON_FAILURE", 0, 0, 0},
    [SETTING_NCCL_VERSION] = {"BRAID_NCCL_VERSION", 22809, 20900, 99999},
    [SETTING_COMM_BLOCKING] = {"NCCL_COMM_BLOCKING", -1, -1, 1},
    [SETTING_PACK] = {"BRAID_PACK", 0, 0, 0},
    [SETTING_DETERMINISTIC] = {"BRAID_DETERMINISTIC", 0, 0, 1},
    [SETTING_LEAF] = {"BRAID_LEAF", 0, 0, 0},
    [SETTING_SLURM_TOPOLOGY_ADDR] = {"SLURM_TOPOLOGY_ADDR", 0, 0, 0},
    [SETTING_SLURM_TOPOLOGY_ADDR_PATTERN] = {"SLURM_TOPOLOGY_ADDR_PATTERN", 0, 0, 0},
    [SETTING_MANAGEMENT] = {"BRAID_MANAGEMENT", 0, 0, 0},
    [SETTING_TCP_THREADS] = {"BRAID_TCP_THREADS", -1, -1, 16},
    [SETTING_SHM_DIRECT] = {"BRAID_SHM_DIRECT", 1, 0, 1},
    [SETTING_VERBS_DEPTH] = {"BRAID_VERBS_DEPTH", 256, 4, 4096},
    [SETTING_VERBS_RNR_RETRY] = {"BRAID_VERBS_RNR_RETRY", 6, 0, 7},
    [SETTING_JOB] = {"BRAID_JOB", 0, 0, 0},
    [SETTING_TRACE] = {"BRAID_TRACE", 0, 0, 0},
    [SETTING_PULSE_DIR] = {"BRAID_PULSE_DIR", 0, 0, 0},
    [SETTING_STATE_DIR] = {"BRAID_STATE_DIR", 0, 0, 0},
    [SETTING_ROOT] = {"BRAID_ROOT", 0, 0, 0},
    [SETTING_PORTS] = {"BRAID_PORTS", 0, 0, 0},
    [SETTING_KEY_FILE] = {"BRAID_KEY_FILE", 0, 0, 0},
    [SETTING_COMM_ID] = {"NCCL_COMM_ID", 0, 0, 0},
    [SETTING_CONF_FILE] = {"NCCL_CONF_FILE", 0, 0, 0},
    [SETTING_DEBUG] = {"NCCL_DEBUG", 0, 0, 0},
    [SETTING_DEBUG_FILE] = {"NCCL_DEBUG_FILE", 0, 0, 0},
    [SETTING_HOSTID] = {"NCCL_HOSTID", 0, 0, 0},
    [SETTING_NET] = {"NCCL_NET", 0, 0, 0},
    [SETTING_P2P_DISABLE] = {"NCCL_P2P_DISABLE", 0, 0, 1},
    [SETTING_SHM_DISABLE] = {"NCCL_SHM_DISABLE", 0, 0, 1},
    [SETTING_SOCKET_IFNAME] = {"NCCL_SOCKET_IFNAME", 0, 0, 0},
    [SETTING_SOCKET_FAMILY] = {"NCCL_SOCKET_FAMILY", 0, 0, 0},
    [SETTING_SOCKET_RETRY_CNT] = {"NCCL_SOCKET_RETRY_CNT", 34, 0, 10000},
    [SETTING_SOCKET_RETRY_SLEEP_MSEC] = {"NCCL_SOCKET_RETRY_SLEEP_MSEC", 100, 0, 10000},
    [SETTING_IB_DISABLE] = {"NCCL_IB_DISABLE", 0, 0, 1},
    [SETTING_IB_HCA] = {"NCCL_IB_HCA", 0, 0, 0},
    [SETTING_IB_GID_INDEX] = {"NCCL_IB_GID_INDEX", -1, -1, 255},
    [SETTING_IB_ADDR_FAMILY] = {"NCCL_IB_ADDR_FAMILY", 0, 0, 0},
    [SETTING_IB_ADDR_RANGE] = {"NCCL_IB_ADDR_RANGE", 0, 0, 0},
    [SETTING_IB_TC] = {"NCCL_IB_TC", 0, 0, 255},
    [SETTING_IB_SL] = {"NCCL_IB_SL", 0, 0, 15},
    /* The least that a ConnectX takes. */
    [SETTING_IB_TIMEOUT] = {"NCCL_IB_TIMEOUT", 16, 0, 31},
    /* Not 7, which Soft-RoCE takes to mean for ever. */
    [SETTING_IB_RETRY_CNT] = {"NCCL_IB_RETRY_CNT", 6, 0, 7},
};

const char *setting_name(enum setting setting) {
    return settings[setting].name;
}

const char *setting_text(enum setting setting) {
    const char *value = getenv(settings[setting].name);
    if (!value)
        value = setting_in_files(setting);
    return value && *value ? value : NULL;
}

bool setting_is(enum setting setting, const char *word) {
    const char *value = setting_text(setting);
    return value && strcasecmp(value, word) == 0;
}

bool setting_is_numeric(enum setting setting) {
    return settings[setting].least < settings[setting].most;
}

int64_t setting_number(enum setting setting) {
    static atomic_bool warned[SETTING_COUNT];
    const char *text = setting_text(setting);
    if (!text)
        return settings[setting].usual;

    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (!errno && !*end && value >= settings[setting].least && value <= settings[setting].most)
        return value;
    if (!atomic_exchange(&warned[setting], true))
        base_warn("%s=%s is not a whole number from %" PRId64 " to %" PRId64 "; using %" PRId64,
                  settings[setting].name, text, settings[setting].least, settings[setting].most,
                  settings[setting].usual);
    return settings[setting].usual;
}
