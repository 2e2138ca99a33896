/* What follows a failed attempt. For the control thread, and without the lock unless it says so. */
#pragma once

#include "link/connect/conn.h"

enum link_failure {
    LINK_DIAL_FAILED,
    LINK_SETUP_FAILED, /* one end could not make its queue pair or shared memory */
    LINK_PATH_UNHEARD,
};

/* Sets the time of the next attempt, or gives the conn up. The second is for a lock's holder. */
void link_conn_fail(struct link_conn *conn, enum link_failure failure, const char *why);
void link_conn_fail_locked(struct link_conn *conn, enum link_failure failure, const char *why);
/* Whether the dialling end has another address for the conn's two devices. The second takes it. */
bool link_conn_has_alternative(const struct link_conn *conn);
bool link_conn_try_alternative(struct link_conn *conn);
/* With the lock. Whether a conn that has been given up is still tried now and then. */
bool link_conn_is_retried(const struct link_conn *conn);
