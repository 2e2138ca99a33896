/* The variables by which frameworks find the library and the network. docs/run.md lists them. */
#include "launch/private.h"

#include <fnmatch.h>
#include <unistd.h>

void launch_settings_for_library(struct texts *settings, const char *library) {
    /* Ray copies vLLM's variable from the head to nodes that may have the library elsewhere. The
     * preloaded library answers to its soname on any of them. */
    TEXTS_ADD(settings, "VLLM_NCCL_SO_PATH=libnccl.so.2", cli_format("TF_NCCL_LIB=%s", library),
              cli_format("SGLANG_NCCL_SO_PATH=%s", library), "EP_SUPPRESS_NCCL_CHECK=1");
}

void launch_settings_for_network(struct texts *settings, const char *device, const char *address) {
    static const char *const for_address[] = {"BRAID_NODE_ADDR", "VLLM_HOST_IP", "SGLANG_HOST_IP"};
    static const char *const for_device[] = {"GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME",
                                             "UCX_NET_DEVICES", "OMPI_MCA_btl_tcp_if_include",
                                             "OMPI_MCA_oob_tcp_if_include"};
    for (size_t i = 0; i < COUNT_OF(for_address); i++)
        TEXTS_ADD(settings, cli_format("%s=%s", for_address[i], address));
    for (size_t i = 0; i < COUNT_OF(for_device); i++)
        TEXTS_ADD(settings, cli_format("%s=%s", for_device[i], device));
}

void launch_settings_for_nccl(struct texts *settings, struct launch_shape shape) {
    if (shape.switchless)
        TEXTS_ADD(settings, "NCCL_IB_SUBNET_AWARE_ROUTING=1", "NCCL_NET_PLUGIN=none");
    if (shape.ring)
        TEXTS_ADD(settings, "NCCL_ALGO=Ring", "NCCL_IB_MERGE_NICS=0", "NCCL_RUNTIME_CONNECT=1");
    if (!shape.ring && !shape.complete)
        TEXTS_ADD(settings, "NCCL_IB_DISABLE=1");
}

static bool is_for_one_node(const char *setting) {
    static const char *const starts[] = {
        "BRAID_ROOT=",     "BRAID_STATE_DIR=",    "BRAID_KEY_FILE=", "BRAID_LAB_",
        "BRAID_RUN_",      "BRAID_NODE_ADDR=",    "BRAID_JOB=",      "BRAID_PULSE_DIR=",
        "NCCL_HOSTID=",    "NCCL_SOCKET_IFNAME=", "NCCL_IB_HCA=",    "NCCL_IB_GID_INDEX=",
        "NCCL_CONF_FILE=", "BRAID_LEAF="};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (cli_starts_with(setting, starts[i]))
            return true;
    return false;
}

void launch_settings_inherit(struct texts *settings) {
    for (char **at = environ; *at; at++)
        if ((cli_starts_with(*at, "BRAID_") || cli_starts_with(*at, "NCCL_")) && strchr(*at, '=') &&
            !is_for_one_node(*at))
            TEXTS_ADD(settings, *at);
}

void launch_settings_inherit_places(struct texts *settings) {
    static const char *const names[] = {"PYTHONPATH",   "VIRTUAL_ENV",    "HF_HOME",
                                        "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (getenv(names[i]))
            TEXTS_ADD(settings, cli_format("%s=%s", names[i], getenv(names[i])));
}

const char *launch_setting_name(const char *setting) {
    return cli_format("%.*s", (int)strcspn(setting, "="), setting);
}

bool launch_setting_is_secret(const char *setting) {
    static const char *const ends[] = {"*TOKEN", "*KEY", "*SECRET", "*PASSWORD"};
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (fnmatch(ends[i], launch_setting_name(setting), FNM_CASEFOLD) == 0)
            return true;
    return false;
}
