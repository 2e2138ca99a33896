/* Entry points that concern no communicator. */
#include "nccl/entry.h"

const char *braidGetVersion(void) {
    return BRAID_VERSION;
}

ncclResult_t braidUsesGpu(int *gpu) {
    bool uses = false;
    result outcome = entry_check_pointer("braidUsesGpu", "gpu", gpu);
    if (outcome == OK)
        outcome = exec_uses_gpu(&uses);
    if (outcome == OK)
        *gpu = uses;
    return (ncclResult_t)outcome;
}

TWIN(ncclGetVersion);
ncclResult_t pncclGetVersion(int *version) {
    result outcome = entry_check_pointer("ncclGetVersion", "version", version);
    if (outcome == OK)
        *version = (int)setting_number(SETTING_NCCL_VERSION);
    return (ncclResult_t)outcome;
}

TWIN(ncclGetErrorString);
const char *pncclGetErrorString(ncclResult_t code) {
    static const char *const texts[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "a CUDA call failed (Braid has written the cause to stderr)",
        [ncclSystemError] = "a system call failed (Braid has written the cause to stderr)",
        [ncclInternalError] = "internal error in Braid (please report what it wrote to stderr)",
        [ncclInvalidArgument] = "invalid argument (Braid has written which to stderr)",
        [ncclInvalidUsage] = "invalid usage (Braid has written the cause to stderr)",
        [ncclRemoteError] = "another rank, or the way to it, has failed (see stderr for which)",
        [ncclInProgress] = "the operation is still in progress",
    };
    return (unsigned)code < ncclNumResults ? texts[code] : "unknown result code";
}

TWIN(ncclGetLastError);
const char *pncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return base_last_error();
}

TWIN(ncclResetDebugInit);
void pncclResetDebugInit(void) {
    base_log_refresh();
}

/* NCCL exports this name too, with no twin. */
extern __typeof__(ncclResetDebugInit) ncclResetDebugInitInternal
    __attribute__((alias("pncclResetDebugInit")));

TWIN(ncclGroupStart);
ncclResult_t pncclGroupStart(void) {
    comm_group_start();
    return ncclSuccess;
}

TWIN(ncclGroupEnd);
ncclResult_t pncclGroupEnd(void) {
    return entry_flushed(comm_group_end(NULL));
}

TWIN(ncclGroupSimulateEnd);
ncclResult_t pncclGroupSimulateEnd(ncclSimInfo_t *simInfo) {
    static const char function[] = "ncclGroupSimulateEnd";
    const ncclSimInfo_t fresh = NCCL_SIM_INFO_INITIALIZER;
    double microseconds = fresh.estimatedTime;
    /* The group ends whatever else is wrong. */
    result outcome = comm_group_end(&microseconds);
    if (outcome == OK)
        outcome = entry_check_pointer(function, "simInfo", simInfo);
    if (outcome == OK)
        outcome = entry_check_head(function, simInfo, sizeof fresh, fresh.magic,
                                   "NCCL_SIM_INFO_INITIALIZER");
    if (outcome == OK)
        simInfo->estimatedTime = (float)microseconds;
    return entry_result(outcome);
}

static result set_encryption(const ncclEncryptionConfig_t *config) {
    TRY(entry_check_pointer("ncclSetEncryption", "config", config));
    TRY(entry_check_head("ncclSetEncryption", config, sizeof *config, NCCL_API_MAGIC,
                         "NCCL_ENCRYPTION_CONFIG_INITIALIZER"));
    if (config->mode == NCCL_ENCRYPTION_MODE_NONE)
        return OK;
    if (config->mode == NCCL_ENCRYPTION_MODE_PSK)
        return FAIL(ERR_USAGE, "ncclSetEncryption: Braid authenticates every connection, but does "
                               "not encrypt payloads on the fabric");
    return FAIL(ERR_ARGUMENT, "ncclSetEncryption: mode is %d, and must be 0 or 1", config->mode);
}

TWIN(ncclSetEncryption);
ncclResult_t pncclSetEncryption(const ncclEncryptionConfig_t *config) {
    return (ncclResult_t)set_encryption(config);
}
