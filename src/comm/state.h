/* The life of a communicator. state.c has the table of transitions. Any thread may call. */
#pragma once

#include "base/base.h"

enum comm_state {
    COMM_CONNECTING = 1, /* its links may not be used yet */
    COMM_TESTING,        /* they may, and init is running the self-test */
    COMM_READY,
    COMM_FINALIZED, /* it takes no more calls, and the earlier ones run to their end */
    /* From here on it is stopped: its kernels are released, and it has left its peers. */
    COMM_STOPPED, /* by a shrink */
    COMM_STOPPED_FINALIZED,
    COMM_REVOKED,
    COMM_INIT_FAILED, /* in the background, so the caller has a handle to abort */
    COMM_DESTROYED,   /* or aborted; its memory follows once nothing can use it */
    COMM_STATES
};

enum comm_event {
    COMM_ON_CONNECTED,
    COMM_ON_INIT_DONE,
    COMM_ON_INIT_ERROR,
    COMM_ON_FINALIZE,
    COMM_ON_STOP,
    COMM_ON_REVOKE,
    COMM_ON_DESTROY,
    COMM_EVENTS
};

/* Applies the event atomically. Returns false, and changes nothing, if the state does not allow it.
 * Either way `before` gets the state that the event met, unless it is NULL. */
bool comm_state_apply(_Atomic(enum comm_state) *state, enum comm_event event,
                      enum comm_state *before);

static inline bool comm_state_is_stopped(enum comm_state state) {
    return state >= COMM_STOPPED;
}
