/* A config's netName and trafficClass. As in NCCL, the environment overrides them. Connections
 * belong to the process, so they become its settings until it has made one. */
#include "nccl/entry.h"

#include <strings.h>

enum { SERVICE_LEVEL_MAX = 15 };

static void warn_too_late(const char *field, const char *value, enum setting setting) {
    base_warn(
        "config->%s is %s, and this process has connections that were made otherwise; give it "
        "to the first communicator, or set %s",
        field, value, setting_name(setting));
}

static void take_net_name(const char *name, bool is_late) {
    bool is_socket = strcasecmp(name, "Socket") == 0;
    if (setting_is_given(SETTING_NET))
        return;
    /* RDMA is used wherever it works, so it is never too late to ask for it. */
    if (!is_late || (!is_socket && !setting_is(SETTING_NET, "Socket")))
        setting_adopt(SETTING_NET, name, "config->netName");
    else if (!setting_is(SETTING_NET, name))
        warn_too_late("netName", name, SETTING_NET);
}

/* NCCL takes it for RoCE's traffic class and for InfiniBand's service level. */
static void take_traffic_class(uint8_t traffic_class, bool is_late) {
    char text[sizeof "255"];
    base_format(text, sizeof text, "%u", traffic_class);
    if (!is_late) {
        setting_adopt(SETTING_IB_TC, text, "config->trafficClass");
        setting_adopt(SETTING_IB_SL, traffic_class <= SERVICE_LEVEL_MAX ? text : "0",
                      "config->trafficClass");
    } else if (!setting_is_given(SETTING_IB_TC) && setting_number(SETTING_IB_TC) != traffic_class) {
        warn_too_late("trafficClass", text, SETTING_IB_TC);
    }
}

void entry_take_network(const ncclConfig_t *config) {
    static atomic_bool has_connected;
    bool is_late = atomic_exchange(&has_connected, true);
    if (!config)
        return;
    if (config->version >= NCCL_VERSION(2, 17, 0) &&
        config->size >= offsetof(ncclConfig_t, splitShare) && config->netName && *config->netName)
        take_net_name(config->netName, is_late);
    if (config->version >= NCCL_VERSION(2, 26, 0) &&
        config->size >= offsetof(ncclConfig_t, commName) && config->trafficClass >= 0)
        take_traffic_class((uint8_t)config->trafficClass, is_late);
}
