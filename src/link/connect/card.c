#include "link/connect/card.h"

#include <sodium.h>
#include <unistd.h>

#include "transport/transport.h"

static bool open_rdma_device(const char *device, char why[BASE_TEXT_MAX]) {
    enum setting setting = setting_number(SETTING_IB_DISABLE) ? SETTING_IB_DISABLE : SETTING_NET;
    if (setting == SETTING_NET && !setting_is(SETTING_NET, "Socket"))
        return transport_verbs_prepare(device, why);
    base_format(why, BASE_TEXT_MAX, "%s=%s is set; unset it", setting_name(setting),
                setting_text(setting));
    return false;
}

static void open_rdma_devices(struct link_card *card) {
    for (uint32_t i = 0; i < card->fabric.count; i++) {
        struct fabric_nic *nic = &card->fabric.nics[i];
        if (nic->rdma_name[0] && !open_rdma_device(nic->rdma_name, card->rdma_trouble))
            nic->rdma_name[0] = '\0';
    }
}

result link_card_make(struct link_card *card) {
    TRY(bootstrap_cipher_init());
    *card = (struct link_card){.namespace = fabric_namespace(),
                               .pid = (uint32_t)getpid(),
                               .shares_memory = !setting_number(SETTING_SHM_DISABLE),
                               .writes_directly = setting_number(SETTING_SHM_DIRECT),
                               .rdma_only = setting_is(SETTING_NET, "IB"),
                               .spares_management = setting_is(SETTING_MANAGEMENT, "control") ||
                                                    setting_is(SETTING_MANAGEMENT, "off"),
                               .tcp_threads = (int8_t)setting_number(SETTING_TCP_THREADS),
                               .cores = (uint16_t)base_core_count()};
    while (!card->node)
        randombytes_buf(&card->node, sizeof card->node);
    randombytes_buf(card->key, sizeof card->key);
    const char *host = setting_text(SETTING_HOSTID);
    if (host && strlen(host) >= sizeof card->host) {
        /* Values that differ only at the far end must still differ. */
        uint32_t digest[crypto_generichash_BYTES_MIN / 4];
        crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)host, strlen(host),
                           NULL, 0);
        base_format(card->host, sizeof card->host, "%.40s~%08x", host, digest[0]);
    } else if (host) {
        base_format(card->host, sizeof card->host, "%s", host);
    } else {
        (void)gethostname(card->host, sizeof card->host - 1);
    }
    TRY(fabric_scan(&card->fabric));
    open_rdma_devices(card);
    return OK;
}

void link_card_encode(const struct link_card *card, struct writer *writer) {
    put_u64(writer, card->node);
    put_bytes(writer, card->key, sizeof card->key);
    put_u16(writer, card->port);
    put_u64(writer, card->namespace);
    put_text(writer, card->host);
    put_u32(writer, card->pid);
    put_u8(writer, card->shares_memory);
    put_u8(writer, card->writes_directly);
    put_u8(writer, card->rdma_only);
    put_u8(writer, card->spares_management);
    put_u8(writer, (uint8_t)card->tcp_threads);
    put_u16(writer, card->cores);
    put_text(writer, card->rdma_trouble);
    fabric_encode(&card->fabric, writer);
}

void link_card_decode(struct reader *reader, struct link_card *card) {
    card->node = get_u64(reader);
    get_bytes(reader, card->key, sizeof card->key);
    card->port = get_u16(reader);
    card->namespace = get_u64(reader);
    get_text(reader, card->host, sizeof card->host);
    card->pid = get_u32(reader);
    card->shares_memory = get_u8(reader);
    card->writes_directly = get_u8(reader);
    card->rdma_only = get_u8(reader);
    card->spares_management = get_u8(reader);
    card->tcp_threads = (int8_t)get_u8(reader);
    card->cores = get_u16(reader);
    get_text(reader, card->rdma_trouble, sizeof card->rdma_trouble);
    fabric_decode(reader, &card->fabric);
}

bool link_cards_share_memory(const struct link_card *a, const struct link_card *b) {
    return a->shares_memory && b->shares_memory && a->namespace == b->namespace &&
           strcmp(a->host, b->host) == 0;
}
