#include "link/connect/peer_info.h"

#include <pwd.h>
#include <sodium.h>
#include <unistd.h>

#include "transport/transport.h"

/* A recipe for one of NCCL's network plugins turns off NCCL's own RDMA to make way for the
 * plugin's. Images set NCCL_NET_PLUGIN by themselves, so that alone counts only if it names the
 * mesh. */
static bool asks_for_a_plugin(void) {
    const char *plugin = setting_text(SETTING_NET_PLUGIN);
    if (setting_text(SETTING_NET))
        return !setting_is(SETTING_NET, "IB") && !setting_is(SETTING_NET, "Socket");
    return plugin && strcasestr(plugin, "mesh");
}

static bool open_rdma_device(const char *device, char why[BASE_TEXT_MAX]) {
    bool is_disabled = setting_number(SETTING_IB_DISABLE) && !asks_for_a_plugin();
    enum setting setting = is_disabled ? SETTING_IB_DISABLE : SETTING_NET;
    if (setting == SETTING_NET && !setting_is(SETTING_NET, "Socket"))
        return transport_verbs_prepare(device, why);
    setting_describe(setting, why, BASE_TEXT_MAX);
    base_append(why, BASE_TEXT_MAX, " is set; unset it");
    return false;
}

/* Those that `known` does not have open already. */
static void open_rdma_devices(struct fabric *fabric, const struct fabric *known,
                              char trouble[BASE_TEXT_MAX]) {
    for (struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++) {
        const struct fabric_nic *earlier = known ? fabric_find_nic(known, nic) : NULL;
        bool is_open = earlier && earlier->rdma_name[0];
        if (nic->rdma_name[0] && !is_open && !open_rdma_device(nic->rdma_name, trouble))
            nic->rdma_name[0] = '\0';
    }
}

result link_peer_info_rescan(const struct fabric *known, struct fabric *updated) {
    struct fabric fresh;
    char trouble[BASE_TEXT_MAX];
    TRY(fabric_scan(&fresh));
    open_rdma_devices(&fresh, known, trouble);
    *updated = *known;
    fabric_update(updated, &fresh);
    return OK;
}

/* By the user's name, since the number may differ from node to node. */
static uint64_t hash_job(void) {
    struct passwd entry;
    struct passwd *user = NULL;
    char storage[4096];
    char text[BASE_MESSAGE_MAX];
    const char *job = setting_text(SETTING_JOB);
    (void)BASE_MAY_OPEN(getpwuid_r(geteuid(), &entry, storage, sizeof storage, &user));
    base_format(text, sizeof text, "%u:%s:%s", user ? 0 : geteuid(), user ? user->pw_name : "",
                job ? job : "");
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)text, strlen(text), NULL,
                       0);
    return digest[0];
}

result link_peer_info_make(struct link_peer_info *info) {
    TRY(bootstrap_cipher_init());
    *info =
        (struct link_peer_info){.namespace = fabric_namespace(),
                                .pid = (uint32_t)getpid(),
                                .job = hash_job(),
                                .shares_memory = !setting_number(SETTING_SHM_DISABLE),
                                .writes_directly = setting_number(SETTING_SHM_DIRECT),
                                .rdma_only = setting_is(SETTING_NET, "IB"),
                                .spares_management = setting_is(SETTING_MANAGEMENT, "control") ||
                                                     setting_is(SETTING_MANAGEMENT, "off"),
                                .trusts_lan = !setting_number(SETTING_SEAL),
                                .tcp_threads = (int8_t)setting_number(SETTING_TCP_THREADS),
                                .cores = (uint16_t)base_core_count()};
    while (!info->node)
        randombytes_buf(&info->node, sizeof info->node);
    randombytes_buf(info->key, sizeof info->key);
    const char *host = setting_text(SETTING_HOSTID);
    if (host && strlen(host) >= sizeof info->host) {
        /* Values that differ only at the far end must still differ. */
        uint32_t digest[crypto_generichash_BYTES_MIN / 4];
        crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)host, strlen(host),
                           NULL, 0);
        base_format(info->host, sizeof info->host, "%.40s~%08x", host, digest[0]);
    } else if (host) {
        base_format(info->host, sizeof info->host, "%s", host);
    } else {
        (void)gethostname(info->host, sizeof info->host - 1);
    }
    TRY(fabric_scan(&info->fabric));
    open_rdma_devices(&info->fabric, NULL, info->rdma_trouble);
    /* The lower node dials. Behind NAT a process can call, and cannot be called. */
    info->node = info->fabric.is_isolated ? info->node >> 1 | 1 : info->node | UINT64_C(1) << 63;
    return OK;
}

void link_peer_info_encode(const struct link_peer_info *info, struct writer *writer) {
    put_u64(writer, info->node);
    put_bytes(writer, info->key, sizeof info->key);
    put_u16(writer, info->port);
    put_u64(writer, info->namespace);
    put_text(writer, info->host);
    put_u32(writer, info->pid);
    put_u64(writer, info->job);
    put_u8(writer, info->shares_memory);
    put_u8(writer, info->writes_directly);
    put_u8(writer, info->rdma_only);
    put_u8(writer, info->spares_management);
    put_u8(writer, info->trusts_lan);
    put_u8(writer, (uint8_t)info->tcp_threads);
    put_u16(writer, info->cores);
    put_text(writer, info->rdma_trouble);
    put_u32(writer, info->version);
    fabric_encode(&info->fabric, writer);
}

void link_peer_info_decode(struct reader *reader, struct link_peer_info *info) {
    info->node = get_u64(reader);
    get_bytes(reader, info->key, sizeof info->key);
    info->port = get_u16(reader);
    info->namespace = get_u64(reader);
    get_text(reader, info->host, sizeof info->host);
    info->pid = get_u32(reader);
    info->job = get_u64(reader);
    info->shares_memory = get_u8(reader);
    info->writes_directly = get_u8(reader);
    info->rdma_only = get_u8(reader);
    info->spares_management = get_u8(reader);
    info->trusts_lan = get_u8(reader);
    info->tcp_threads = (int8_t)get_u8(reader);
    info->cores = get_u16(reader);
    get_text(reader, info->rdma_trouble, sizeof info->rdma_trouble);
    info->version = get_u32(reader);
    fabric_decode(reader, &info->fabric);
}

bool link_peers_share_memory(const struct link_peer_info *a, const struct link_peer_info *b) {
    return a->shares_memory && b->shares_memory && a->namespace == b->namespace &&
           strcmp(a->host, b->host) == 0;
}

bool link_peer_info_has_rdma(const struct link_peer_info *info) {
    for (uint32_t i = 0; i < info->fabric.count; i++)
        if (info->fabric.nics[i].rdma_name[0])
            return true;
    return false;
}
