/* An offer of a path, with its spec, as far as the answering end goes before it opens anything. */
#include "link/connect/answer.c" /* NOLINT(bugprone-suspicious-include): for its static decoder */

#include "fuzz.h"

bool fuzz_offer(struct reader *input) {
    static struct offer offer;
    static struct link_peer_info self;
    const struct link_peer_info *infos[2] = {&offer.dialler, &self};
    fuzz_make_peer_info(2, &self);
    if (!read_offer(&self, input, &offer))
        return false;
    (void)link_conn_spec_traits(infos, &offer.spec, 1);
    (void)link_nic_pair_place(infos, offer.spec.setup, 1);
    if (offer.spec.tier == LINK_RDMA)
        FUZZ_CHECK(link_nic_pair_address(infos, offer.spec.nic_pair, 1)->prefix);
    return true;
}

void fuzz_offer_seed(uint32_t number, struct writer *seed) {
    static struct link_peer_info dialler, listener;
    const struct link_peer_info *infos[2] = {&dialler, &listener};
    struct link_nic_pairs nic_pairs;
    struct link_choice choice = {0};
    fuzz_make_peer_info(1, &dialler);
    fuzz_make_peer_info(2, &listener);
    link_nic_pairs_direct(infos, &nic_pairs);
    link_choose_conns(infos, &nic_pairs, &nic_pairs, true, &choice);
    if (number >= choice.count)
        return;
    link_peer_info_encode(&dialler, seed);
    put_u32(seed, 1);
    put_u8(seed, true);
    put_bytes(seed, (uint32_t[]){number, 1, 0}, 3 * sizeof(uint32_t));
    link_conn_spec_encode(&choice.specs[number], seed);
    put_blob(seed, "endpoint", 8);
    put_u8(seed, false);
}
