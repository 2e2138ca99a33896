/* The one table of environment variables. docs/settings.md lists the same names; a test compares.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum setting {
    SETTING_DEVICE,
    SETTING_TIMEOUT,
    SETTING_PATIENCE,
    SETTING_ON_FAILURE,
    SETTING_NCCL_VERSION,
    SETTING_COMM_BLOCKING,
    SETTING_MAX_CTAS,
    SETTING_PACK,
    SETTING_DETERMINISTIC,
    SETTING_ALGO,
    SETTING_LEAF,
    SETTING_SLURM_TOPOLOGY_ADDR,
    SETTING_SLURM_TOPOLOGY_ADDR_PATTERN,
    SETTING_MANAGEMENT,
    SETTING_SEAL,
    SETTING_TCP_THREADS,
    SETTING_SHM_DIRECT,
    SETTING_VERBS_DEPTH,
    SETTING_VERBS_RNR_RETRY,
    SETTING_JOB,
    SETTING_TRACE,
    SETTING_PULSE_DIR,
    SETTING_STATE_DIR,
    SETTING_ROOT,
    SETTING_PORTS,
    SETTING_KEY_FILE,
    SETTING_COMM_ID,
    SETTING_CONF_FILE,
    SETTING_DEBUG,
    SETTING_DEBUG_FILE,
    SETTING_HOSTID,
    SETTING_NET,
    SETTING_NET_PLUGIN,
    SETTING_P2P_DISABLE,
    SETTING_SHM_DISABLE,
    SETTING_SOCKET_IFNAME,
    SETTING_SOCKET_FAMILY,
    SETTING_SOCKET_RETRY_CNT,
    SETTING_SOCKET_RETRY_SLEEP_MSEC,
    SETTING_IB_DISABLE,
    SETTING_IB_HCA,
    SETTING_IB_GID_INDEX,
    SETTING_IB_ADDR_FAMILY,
    SETTING_IB_ADDR_RANGE,
    SETTING_IB_TC,
    SETTING_IB_SL,
    SETTING_IB_TIMEOUT,
    SETTING_IB_RETRY_CNT,
    SETTING_COUNT
};

const char *setting_name(enum setting setting);
/* Whether the name is Braid's own. Such a value that is not understood fails settings_check. */
bool setting_is_ours(enum setting setting);
/* The value in the environment, else in nccl.conf; NULL where it is unset or empty. One that is not
 * understood warns, once, and counts as unset. */
const char *setting_text(enum setting setting);
/* Whether the value is `word`, in any case. */
bool setting_is(enum setting setting, const char *word);
bool setting_is_numeric(enum setting setting);
/* The value of a numeric setting, or its default. */
int64_t setting_number(enum setting setting);
/* Whether the environment or a file has it. */
bool setting_is_given(enum setting setting);
/* NAME=value for a message, with the file and line if it is from a file. */
void setting_describe(enum setting setting, char *text, size_t size);

/* Reads the files afresh for any name, with /etc under `root`. Returns the value on the heap, and
 * gives its file's `path`; or NULL. */
char *setting_find_in_files(const char *root, const char *name, char *path, size_t size);
