/* Allocation and registration. All data passes through slots, so registering gains nothing. */
#include "nccl/entry.h"

TWIN(ncclMemAlloc);
ncclResult_t pncclMemAlloc(void **ptr, size_t size) {
    result outcome = entry_check_pointer("ncclMemAlloc", "ptr", (void *)ptr);
    return (ncclResult_t)(outcome ? outcome : exec_allocate(size, ptr));
}

TWIN(ncclMemFree);
ncclResult_t pncclMemFree(void *ptr) {
    return (ncclResult_t)exec_release(ptr);
}

static result check(const char *function, ncclComm_t handle, const char *argument, void *output) {
    struct comm *comm;
    /* In any state: frameworks deregister just before they abort. */
    TRY(entry_check_handle(function, handle, &comm));
    return argument ? entry_check_pointer(function, argument, output) : OK;
}

TWIN(ncclCommRegister);
ncclResult_t pncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    (void)buff, (void)size;
    result outcome = check("ncclCommRegister", comm, "handle", (void *)handle);
    if (outcome == OK)
        *handle = NULL;
    return (ncclResult_t)outcome;
}

TWIN(ncclCommDeregister);
ncclResult_t pncclCommDeregister(ncclComm_t comm, void *handle) {
    (void)handle;
    return (ncclResult_t)check("ncclCommDeregister", comm, NULL, NULL);
}

TWIN(ncclCommWindowRegister);
ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win,
                                     int winFlags) {
    (void)buff, (void)size, (void)winFlags;
    result outcome = check("ncclCommWindowRegister", comm, "win", (void *)win);
    if (outcome == OK)
        *win = NULL;
    return entry_result(outcome);
}

TWIN(ncclCommWindowDeregister);
ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
    (void)win;
    return (ncclResult_t)check("ncclCommWindowDeregister", comm, NULL, NULL);
}

TWIN(ncclWinGetUserPtr);
ncclResult_t pncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **outUserPtr) {
    (void)win;
    result outcome = check("ncclWinGetUserPtr", comm, "outUserPtr", (void *)outUserPtr);
    if (outcome == OK)
        *outUserPtr = NULL;
    return (ncclResult_t)outcome;
}

static result suspend(const char *function, ncclComm_t handle, bool suspended) {
    struct comm *comm;
    TRY(entry_check_comm(function, handle, &comm));
    comm_set_suspended(comm, suspended);
    return OK;
}

TWIN(ncclCommSuspend);
ncclResult_t pncclCommSuspend(ncclComm_t comm, int flags) {
    return entry_result(suspend("ncclCommSuspend", comm, flags & NCCL_SUSPEND_MEM));
}

TWIN(ncclCommResume);
ncclResult_t pncclCommResume(ncclComm_t comm) {
    return entry_result(suspend("ncclCommResume", comm, false));
}

static result get_stat(ncclComm_t handle, ncclCommMemStat_t stat, uint64_t *value) {
    struct comm *comm;
    TRY(entry_check_comm("ncclCommMemStats", handle, &comm));
    TRY(entry_check_pointer("ncclCommMemStats", "value", value));
    if ((unsigned)stat > ncclStatGpuMemTotal)
        return FAIL(ERR_ARGUMENT, "ncclCommMemStats: stat is %d, and must be from 0 to 3",
                    (int)stat);
    *value = stat == ncclStatGpuMemSuspend     ? 0
             : stat == ncclStatGpuMemSuspended ? comm_is_suspended(comm)
                                               : comm_bytes(comm);
    return OK;
}

TWIN(ncclCommMemStats);
ncclResult_t pncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value) {
    return (ncclResult_t)get_stat(comm, stat, value);
}
