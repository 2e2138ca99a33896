/* A peer's info, with its fabric, and all that the dialling end works out from it. */
#include "fuzz.h"
#include "link/connect/conn_spec.h"

void fuzz_make_peer_info(uint8_t node, struct link_peer_info *info) {
    *info = (struct link_peer_info){.node = node,
                                    .port = 1,
                                    .namespace = node,
                                    .host = "spark",
                                    .shares_memory = true,
                                    .tcp_threads = -1,
                                    .cores = 20,
                                    .fabric.count = 3};
    for (uint8_t i = 0; i < 3; i++) {
        struct fabric_nic *nic = &info->fabric.nics[i];
        *nic = (struct fabric_nic){.name = "net", .index = i, .speed = 100000, .address_count = 2};
        nic->role = i < 2 ? FABRIC_DATA : FABRIC_MANAGEMENT;
        nic->addresses[0] = (struct fabric_address){
            .bytes = {[10] = 0xff, 0xff, 192, 0, 2, (uint8_t)(16 * i + node)}, .prefix = 124};
        nic->addresses[1] =
            (struct fabric_address){.bytes = {0xfe, 0x80, [14] = i, node}, .prefix = 64};
        base_format(nic->rdma_name, sizeof nic->rdma_name, "%s", i < 2 ? "roce" : "");
    }
}

static void use_spec(const struct link_peer_info *const infos[2],
                     const struct link_conn_spec *spec) {
    for (int own = 0; own < 2; own++) {
        (void)link_conn_spec_traits(infos, spec, own);
        (void)link_nic_pair_place(infos, spec->setup, own);
    }
}

bool fuzz_peer_info(struct reader *input) {
    static struct link_peer_info own, peer;
    const struct link_peer_info *infos[2] = {&own, &peer};
    fuzz_make_peer_info(1, &own);
    link_peer_info_decode(input, &peer);
    if (input->failed)
        return false;
    bool chose = false;
    for (int direct = 0; direct < 2; direct++) {
        struct link_nic_pairs nic_pairs;
        struct link_choice choice = {0};
        (direct ? link_nic_pairs_direct : link_nic_pairs_indirect)(infos, &nic_pairs);
        link_choose_conns(infos, &nic_pairs, &nic_pairs, 1, &choice);
        FUZZ_CHECK(choice.count <= LINK_CONNS_MAX);
        for (uint32_t i = 0; i < choice.count; i++)
            use_spec(infos, &choice.specs[i]);
        chose |= choice.count > 0;
    }
    return chose;
}

void fuzz_peer_info_seed(uint32_t number, struct writer *seed) {
    struct link_peer_info info;
    fuzz_make_peer_info(2, &info);
    info.namespace = number == 1 || number == 2 ? 1 : 2;
    info.shares_memory = number == 1;
    for (; number == 3 && info.fabric.count < FABRIC_NICS_MAX; info.fabric.count++)
        info.fabric.nics[info.fabric.count] = info.fabric.nics[info.fabric.count % 3];
    if (number < 4)
        link_peer_info_encode(&info, seed);
}
