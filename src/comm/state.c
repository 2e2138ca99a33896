#include "comm/state.h"

/* An event that a row lacks is refused. An abort may come from any thread, in any state. */
static const enum comm_state transitions[COMM_STATES][COMM_EVENTS] = {
    [COMM_CONNECTING] =
        {
            [COMM_ON_CONNECTED] = COMM_TESTING,
            [COMM_ON_INIT_ERROR] = COMM_INIT_FAILED,
            [COMM_ON_DESTROY] = COMM_DESTROYED,
        },
    [COMM_TESTING] =
        {
            [COMM_ON_INIT_DONE] = COMM_READY,
            [COMM_ON_INIT_ERROR] = COMM_INIT_FAILED,
            [COMM_ON_DESTROY] = COMM_DESTROYED,
        },
    [COMM_READY] =
        {
            [COMM_ON_FINALIZE] = COMM_FINALIZED,
            [COMM_ON_STOP] = COMM_STOPPED,
            [COMM_ON_REVOKE] = COMM_REVOKED,
            [COMM_ON_DESTROY] = COMM_DESTROYED,
        },
    [COMM_FINALIZED] =
        {
            [COMM_ON_STOP] = COMM_STOPPED_FINALIZED,
            [COMM_ON_DESTROY] = COMM_DESTROYED,
        },
    [COMM_STOPPED] =
        {
            [COMM_ON_FINALIZE] = COMM_STOPPED_FINALIZED,
            [COMM_ON_REVOKE] = COMM_REVOKED,
            [COMM_ON_DESTROY] = COMM_DESTROYED,
        },
    [COMM_STOPPED_FINALIZED] = {[COMM_ON_DESTROY] = COMM_DESTROYED},
    [COMM_REVOKED] = {[COMM_ON_DESTROY] = COMM_DESTROYED},
    [COMM_INIT_FAILED] = {[COMM_ON_DESTROY] = COMM_DESTROYED},
};

bool comm_state_apply(_Atomic(enum comm_state) *state, enum comm_event event,
                      enum comm_state *before) {
    enum comm_state current = atomic_load(state);
    enum comm_state next;
    do {
        next = transitions[current][event];
    } while (next && !atomic_compare_exchange_weak(state, &current, next));
    if (before)
        *before = current;
    return next != 0;
}
