/* A library with NCCL's interface, opened at run time, and this rank's communicator in it. */
#pragma once

#include "braid.h"
#include "util/array.h"

#define LIBRARY_NEEDED(X)                                                                          \
    X(ncclGetVersion)                                                                              \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRank)                                                                            \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommAbort)                                                                               \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclRedOpCreatePreMulSum)                                                                    \
    X(ncclRedOpDestroy)                                                                            \
    X(ncclAllReduce)                                                                               \
    X(ncclAllGather)                                                                               \
    X(ncclReduceScatter)                                                                           \
    X(ncclBroadcast)                                                                               \
    X(ncclReduce)                                                                                  \
    X(ncclSend)                                                                                    \
    X(ncclRecv)                                                                                    \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)

/* NULL in a library that lacks them. */
#define LIBRARY_OPTIONAL(X)                                                                        \
    X(ncclGetLastError)                                                                            \
    X(ncclAlltoAll)                                                                                \
    X(ncclGather)                                                                                  \
    X(ncclScatter)                                                                                 \
    X(braidCommDescribePaths)                                                                      \
    X(braidCommGetTraffic)                                                                         \
    X(braidGetVersion)                                                                             \
    X(braidUsesGpu)

enum { LIBRARY_SETTINGS_MAX = 16 };

struct library_choice {
    const char *path;
    struct texts settings; /* NAME=VALUE */
};

struct library {
    const struct library_choice *choice;
    const char *displaced[LIBRARY_SETTINGS_MAX]; /* what its settings' names held before */
    const char *path;
    const char *name; /* "Braid 0.1.0" or "NCCL 2.28.9" */
    ncclComm_t comm;
#define LIBRARY_FIELD(name) __typeof__(name) *(name);
    LIBRARY_NEEDED(LIBRARY_FIELD)
    LIBRARY_OPTIONAL(LIBRARY_FIELD)
};

/* Returns the name of a function that is needed and missing, or NULL. */
const char *library_bind(void *handle, struct library *library);
/* A file that is open already is loaded anew from a copy, since libraries read a setting once. */
void library_open(const struct library_choice *choice, struct library *library);
/* Puts the library's settings into the environment, and takes them out again. */
void library_settings_apply(struct library *library);
void library_settings_undo(struct library *library);
/* Ends the rank, with the library's own account of the error. */
_Noreturn void library_fail(const struct library *library, const char *what, ncclResult_t error);

static inline void library_check(const struct library *library, const char *what,
                                 ncclResult_t outcome) {
    if (outcome != ncclSuccess)
        library_fail(library, what, outcome);
}

#define LIBRARY_CALL(library, function, ...)                                                       \
    library_check(library, #function, (library)->function(__VA_ARGS__))
