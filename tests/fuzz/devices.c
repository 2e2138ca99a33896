/* A peer's news of its devices. Each piece is one, and none may take away what a conn may name. */
#include "link/connect/devices.h"
#include "fuzz.h"
#include "link/state.h"

bool fuzz_devices(struct reader *input) {
    static struct link_peer peer;
    static struct fabric before;
    bool good = true;
    peer = (struct link_peer){.introduced = true};
    fuzz_make_peer_info(2, &peer.info);
    link_lock();
    for (struct reader piece; fuzz_get_piece(input, &piece); good &= !piece.failed) {
        uint32_t version = peer.info.version;
        before = peer.info.fabric;
        link_devices_receive(&peer, &piece);
        link_devices_exchange(&peer);
        FUZZ_CHECK(fabric_extends(&peer.info.fabric, &before));
        FUZZ_CHECK(!piece.failed || peer.info.version == version);
    }
    link_unlock();
    return good && peer.info.version;
}

void fuzz_devices_seed(uint32_t number, struct writer *seed) {
    static struct link_peer_info info;
    fuzz_make_peer_info(2, &info);
    for (uint32_t version = 1; version <= number + 1 && number < 3; version++) {
        info.fabric.nics[info.fabric.count++] = info.fabric.nics[0];
        FUZZ_PIECE (seed) {
            put_u32(seed, version);
            fabric_encode(&info.fabric, seed);
        }
    }
}
