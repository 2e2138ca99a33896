// How fast the library's own routines pack and unpack Gaussian bf16, from device memory to device
// memory, with the blocks, threads and registers that a collective has. It prints a line of JSON
// for each number of blocks, and exits with 1 if a bit does not come back.
#include <cstring>

#include "exec/cuda/pack.cuh"
#include "gpu_common.cuh"

namespace {

// Several times the GPU's cache.
constexpr size_t SLOT = LINK_BULK_PAYLOAD, BYTES = size_t{256} << 20, SLOTS = BYTES / SLOT;
constexpr int ROUNDS = 3;

// The sync warp and the prefetch warp take their room, and have nothing to do here.
DEVICE bool is_helper() {
    return threadIdx.x < KERNEL_WARP || is_prefetch_warp();
}

} // namespace

KERNEL(96) pack_all(uint32_t type, const uint8_t *plain, uint8_t *packed, uint32_t *lengths) {
    __shared__ Packer packer;
    __shared__ uint8_t *to;
    if (is_helper())
        return;
    const uint32_t copy_thread = threadIdx.x - KERNEL_WARP;
    for (size_t slot = blockIdx.x; slot < SLOTS; slot += gridDim.x) {
        if (copy_thread == 0)
            to = packed + slot * SLOT;
        copy_sync_and(true);
        uint32_t length = pack_slots(type, packer, plain + slot * SLOT, SLOT, &to, 1, copy_thread);
        if (copy_thread == 0)
            lengths[slot] = length;
        copy_sync_and(true);
    }
}

KERNEL(96)
unpack_all(uint32_t type, const uint8_t *packed, uint8_t *plain, const uint32_t *lengths) {
    __shared__ Packer packer;
    if (is_helper())
        return;
    for (size_t slot = blockIdx.x; slot < SLOTS; slot += gridDim.x)
        if (!unpack_slot(type, packer,
                         {packed + slot * SLOT, lengths[slot], SLOT, plain + slot * SLOT, nullptr}))
            return;
}

template <class Enqueue> static double gigabytes_a_second(Enqueue enqueue) {
    std::vector<double> times;
    for (int round = 0; round < ROUNDS; round++)
        times.push_back(time_us(nullptr, enqueue));
    return BYTES / median(times) / 1e3;
}

static void measure(uint32_t blocks, const DeviceArray<__nv_bfloat16> &input,
                    const void *original) {
    DeviceArray<uint8_t> packed(BYTES), output(BYTES);
    DeviceArray<uint32_t> lengths(SLOTS);
    const auto *plain = reinterpret_cast<const uint8_t *>(input.at);
    double packing = gigabytes_a_second(
        [&] { pack_all<<<blocks, KERNEL_THREADS>>>(EXEC_BFLOAT16, plain, packed.at, lengths.at); });
    size_t total = 0;
    for (uint32_t length : lengths.read()) {
        if (!length)
            give_up("packing", "a slot of Gaussian data did not shrink");
        total += length;
    }
    double unpacking = gigabytes_a_second([&] {
        unpack_all<<<blocks, KERNEL_THREADS>>>(EXEC_BFLOAT16, packed.at, output.at, lengths.at);
    });
    if (memcmp(output.read().data(), original, BYTES) != 0)
        give_up("unpacking", "the bits that came out are not those that went in");
    printf("{\"blocks\":%u,\"threads\":%d,\"pack\":%.1f,\"unpack\":%.1f,\"ratio\":%.3f}\n", blocks,
           KERNEL_THREADS, packing, unpacking, double(BYTES) / double(total));
}

int main(int argc, char **) {
    if (argc != 1) {
        fprintf(stderr, "Usage: pack_speed\n");
        return 2;
    }
    setvbuf(stdout, nullptr, _IOLBF, 0);
    DeviceArray<__nv_bfloat16> input(BYTES / sizeof(__nv_bfloat16));
    fill_normal(input, 1);
    const std::vector<__nv_bfloat16> original = input.read();
    for (uint32_t blocks : {KERNEL_BLOCKS_MAX / 2, +KERNEL_BLOCKS_MAX})
        measure(blocks, input, original.data());
}
