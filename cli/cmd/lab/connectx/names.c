/* The texts for codes. They are libibverbs's own, since users search for them. */
#include "nic.h"

#define NAME_OF(names, code)                                                                       \
    ((size_t)(code) < sizeof(names) / sizeof((names)[0]) && (names)[code] ? (names)[code]          \
                                                                          : "unknown")

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    static const char *const names[] = {
        [IBV_WC_SUCCESS] = "success",
        [IBV_WC_LOC_LEN_ERR] = "local length error",
        [IBV_WC_LOC_PROT_ERR] = "local protection error",
        [IBV_WC_WR_FLUSH_ERR] = "Work Request Flushed Error",
        [IBV_WC_REM_INV_REQ_ERR] = "remote invalid request error",
        [IBV_WC_REM_ACCESS_ERR] = "remote access error",
        [IBV_WC_REM_OP_ERR] = "remote operation error",
        [IBV_WC_RETRY_EXC_ERR] = "transport retry counter exceeded",
        [IBV_WC_RNR_RETRY_EXC_ERR] = "RNR retry counter exceeded",
        [IBV_WC_GENERAL_ERR] = "general error",
    };
    return NAME_OF(names, status);
}

const char *ibv_event_type_str(enum ibv_event_type event) {
    static const char *const names[] = {
        [IBV_EVENT_CQ_ERR] = "CQ error",
        [IBV_EVENT_QP_FATAL] = "local work queue catastrophic error",
        [IBV_EVENT_QP_REQ_ERR] = "invalid request local work queue error",
        [IBV_EVENT_QP_ACCESS_ERR] = "local access violation work queue error",
        [IBV_EVENT_PORT_ACTIVE] = "port active",
        [IBV_EVENT_PORT_ERR] = "port error",
        [IBV_EVENT_GID_CHANGE] = "GID table change",
    };
    return NAME_OF(names, event);
}

const char *ibv_port_state_str(enum ibv_port_state port_state) {
    static const char *const names[] = {[IBV_PORT_DOWN] = "down", [IBV_PORT_ACTIVE] = "active"};
    return NAME_OF(names, port_state);
}

const char *ibv_node_type_str(enum ibv_node_type node_type) {
    return node_type == IBV_NODE_CA ? "InfiniBand channel adapter" : "unknown";
}
