/* The settings that choose devices and addresses. NCCL's only mark what they leave out. A list of
 * what to use is often copied from a guide for another cabling, so the links override one that does
 * harm. A list of what not to use always holds. */
#include "fabric/fabric.h"

#include <arpa/inet.h>
#include <stdlib.h>

static bool excludes_family(enum setting setting, const struct fabric_address *address) {
    return setting_is(setting, fabric_address_is_v4(address) ? "AF_INET6" : "AF_INET");
}

static bool parse_range(const char *text, struct fabric_address *range) {
    char host[FABRIC_ADDRESS_TEXT_MAX];
    char *end;
    size_t length = strcspn(text, "/");
    base_format(host, sizeof host, "%.*s", (int)MIN(length, sizeof host), text);
    *range = fabric_loopback;
    bool v4 = inet_pton(AF_INET, host, range->bytes + 12) == 1;
    if ((!v4 && inet_pton(AF_INET6, host, range->bytes) != 1) || !text[length])
        return false;
    unsigned long bits = strtoul(text + length + 1, &end, 10);
    range->prefix = (uint8_t)(bits + (v4 ? 96 : 0));
    return !*end && end > text + length + 1 && bits <= (v4 ? 32 : 128);
}

static bool is_outside_range(const struct fabric_address *address) {
    static atomic_bool warned;
    const char *text = setting_text(SETTING_IB_ADDR_RANGE);
    struct fabric_address range;
    if (!text)
        return false;
    if (parse_range(text, &range))
        return !fabric_address_on_link(&range, address);
    if (!atomic_exchange(&warned, true))
        base_warn("NCCL_IB_ADDR_RANGE=%s is not a subnet such as 10.0.0.0/24; ignoring it", text);
    return false;
}

static void mark(struct fabric_nic *nic) {
    int64_t pinned = setting_number(SETTING_IB_GID_INDEX);
    nic->excluded_tcp = !fabric_list_allows(setting_text(SETTING_SOCKET_IFNAME), nic->name, 0);
    nic->excluded_rdma =
        !fabric_list_allows(setting_text(SETTING_IB_HCA), nic->rdma_name, nic->rdma_port);
    for (uint32_t a = 0; a < nic->address_count && !nic->infiniband; a++) {
        struct fabric_address *address = &nic->addresses[a];
        address->excluded_tcp = excludes_family(SETTING_SOCKET_FAMILY, address);
        address->excluded_rdma = pinned >= 0 ? address->gid_index != pinned
                                             : excludes_family(SETTING_IB_ADDR_FAMILY, address) ||
                                                   is_outside_range(address);
    }
}

result fabric_apply_settings(struct fabric *fabric) {
    TRY(setting_check(SETTING_MANAGEMENT));
    bool off = setting_is(SETTING_MANAGEMENT, "off");
    uint32_t kept = 0;
    fabric->bans_tcp = fabric_list_bans(setting_text(SETTING_SOCKET_IFNAME));
    fabric->bans_rdma = fabric_list_bans(setting_text(SETTING_IB_HCA));
    for (uint32_t i = 0; i < fabric->count; i++) {
        mark(&fabric->nics[i]);
        if (!off || fabric->nics[i].role == FABRIC_DATA)
            fabric->nics[kept++] = fabric->nics[i];
    }
    fabric->count = kept;
    return OK;
}
