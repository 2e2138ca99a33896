// What this GPU allows with no library at all, as yardsticks for Braid. Two ranks are two streams
// of one process. It prints a line of JSON for each figure, and exits with 1 if a result is wrong.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#include <unistd.h>

#include "exec/cuda/small_kernel.h"

namespace {

constexpr int RANKS = 2;

[[noreturn]] void fail(const char *what, const char *why) {
    fprintf(stderr, "floors: %s: %s\n", what, why);
    fflush(stdout);
    _exit(1);
}

void check(const char *call, cudaError_t error) {
    if (error != cudaSuccess)
        fail(call, cudaGetErrorString(error));
}

void check(const char *call, CUresult error) {
    char number[32];
    snprintf(number, sizeof number, "CUDA driver error %d", int(error));
    if (error != CUDA_SUCCESS)
        fail(call, number);
}

#define CUDA(call) check(#call, call)

void *driver_function(const char *name) {
    void *function = nullptr;
    CUDA(cudaGetDriverEntryPointByVersion(name, &function, 12040, cudaEnableDefault));
    if (!function)
        fail(name, "the driver lacks it");
    return function;
}

#define DRIVER(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

double now_us() {
    using namespace std::chrono;
    return duration<double, std::micro>(steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

// A rank's memory. The boxes are pinned host memory.
struct Rank {
    uint4 *input, *output, *outbox, *inbox;
    uint32_t *turns; // one for each block, and then one that says that a wait was given up
    cudaStream_t stream;
};

constexpr size_t TURNS = 64, GAVE_UP = TURNS - 1;

__host__ __device__ uint4 input_of(uint32_t rank, uint32_t i) {
    return make_uint4(i * 2654435761u + rank, i ^ (rank + 1) * 40503u, i + rank * 7, ~i - rank);
}

__global__ void write_input(uint4 *input, uint32_t rank, size_t words) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
        input[i] = input_of(rank, uint32_t(i));
}

Rank rank_open(uint32_t rank, size_t words, size_t outbox_words, size_t inbox_words) {
    Rank made;
    CUDA(cudaMalloc(&made.input, words * sizeof(uint4)));
    CUDA(cudaMalloc(&made.output, words * sizeof(uint4)));
    CUDA(cudaMalloc(&made.turns, TURNS * sizeof(uint32_t)));
    CUDA(cudaHostAlloc(&made.outbox, outbox_words * sizeof(uint4), cudaHostAllocMapped));
    CUDA(cudaHostAlloc(&made.inbox, inbox_words * sizeof(uint4), cudaHostAllocMapped));
    memset(made.outbox, 0, outbox_words * sizeof(uint4));
    memset(made.inbox, 0, inbox_words * sizeof(uint4));
    CUDA(cudaMemset(made.output, 0, words * sizeof(uint4)));
    CUDA(cudaMemset(made.turns, 0, TURNS * sizeof(uint32_t)));
    CUDA(cudaStreamCreateWithFlags(&made.stream, cudaStreamNonBlocking));
    write_input<<<128, 256>>>(made.input, rank, words);
    CUDA(cudaDeviceSynchronize());
    return made;
}

std::vector<uint4> rank_close(const Rank &rank, size_t words) {
    std::vector<uint4> output(words);
    CUDA(cudaMemcpy(output.data(), rank.output, words * sizeof(uint4), cudaMemcpyDeviceToHost));
    CUDA(cudaFree(rank.input));
    CUDA(cudaFree(rank.output));
    CUDA(cudaFree(rank.turns));
    CUDA(cudaFreeHost(rank.outbox));
    CUDA(cudaFreeHost(rank.inbox));
    CUDA(cudaStreamDestroy(rank.stream));
    return output;
}

// The exchange. A word is 12 bytes of data and its turn, so there is no flag and no fence. Odd and
// even turns use different halves of a box. A half is free again once the peer's next turn has
// come.

constexpr uint32_t WORD_DATA = 12, HALF = 8192, CALLS = 100, ROUNDS = 9;

__device__ void store_word(uint4 *to, uint4 word) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word.x),
                 "r"(word.y), "r"(word.z), "r"(word.w)
                 : "memory");
}

__device__ uint4 load_word(const uint4 *from) {
    uint4 word;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(from)
                 : "memory");
    return word;
}

__device__ uint4 await_word(const uint4 *from, uint32_t turn, volatile uint32_t *gave_up) {
    for (uint32_t tries = 1;; tries++) {
        uint4 word = load_word(from);
        if (word.w == turn)
            return word;
        if (tries % 1024 == 0 && (*gave_up || tries == 1 << 21)) {
            *gave_up = 1;
            return word;
        }
    }
}

// The data changes with the turn and the sums pile up, so one stale word spoils the final result.
__global__ void exchange(Rank rank) {
    uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
    uint32_t turn = rank.turns[blockIdx.x] + 1;
    uint32_t at = turn % 2 * HALF + i;
    uint4 own = rank.input[i];
    uint4 sum = rank.output[i];
    store_word(rank.outbox + at, make_uint4(own.x + turn, own.y + turn, own.z + turn, turn));
    uint4 got = await_word(rank.inbox + at, turn, rank.turns + GAVE_UP);
    rank.output[i] =
        make_uint4(sum.x + own.x + got.x, sum.y + own.y + got.y, sum.z + own.z + got.z, turn);
    __syncthreads();
    if (threadIdx.x == 0)
        rank.turns[blockIdx.x] = turn;
}

void carry(const Rank &from, const Rank &to, uint32_t words, const std::atomic<bool> &stop) {
    for (uint32_t turn = 1; turn <= CALLS * ROUNDS; turn++) {
        const uint4 *half = from.outbox + turn % 2 * HALF;
        for (uint32_t i = 0; i < words; i++)
            while (__atomic_load_n(&half[i].w, __ATOMIC_ACQUIRE) != turn)
                if (stop.load(std::memory_order_relaxed))
                    return;
        memcpy(to.inbox + turn % 2 * HALF, half, words * sizeof(uint4));
    }
}

void verify_exchange(const std::vector<uint4> &output) {
    constexpr uint32_t turns = CALLS * ROUNDS, of_turns = turns * (turns + 1) / 2;
    for (uint32_t i = 0; i < output.size(); i++) {
        uint4 a = input_of(0, i), b = input_of(1, i);
        uint4 expected = make_uint4((a.x + b.x) * turns + of_turns, (a.y + b.y) * turns + of_turns,
                                    (a.z + b.z) * turns + of_turns, turns);
        if (memcmp(&expected, &output[i], sizeof expected) != 0)
            fail("the exchange", "a sum is wrong");
    }
}

cudaGraphExec_t capture_exchanges(const Rank &rank, uint32_t blocks, uint32_t threads) {
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    CUDA(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeRelaxed));
    for (uint32_t call = 0; call < CALLS; call++)
        exchange<<<blocks, threads, 0, rank.stream>>>(rank);
    CUDA(cudaStreamEndCapture(rank.stream, &graph));
    CUDA(cudaGraphInstantiate(&instance, graph));
    CUDA(cudaGraphUpload(instance, rank.stream));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaDeviceSynchronize());
    return instance;
}

void time_exchange(uint32_t bytes) {
    uint32_t needed = (bytes + WORD_DATA - 1) / WORD_DATA;
    uint32_t blocks = (needed + 255) / 256, threads = (needed + blocks - 1) / blocks;
    uint32_t words = blocks * threads;
    Rank ranks[RANKS];
    cudaGraphExec_t graphs[RANKS];
    for (uint32_t r = 0; r < RANKS; r++) {
        ranks[r] = rank_open(r, words, 2 * HALF, 2 * HALF);
        graphs[r] = capture_exchanges(ranks[r], blocks, threads);
    }
    std::atomic<bool> stop{false};
    std::thread carriers[RANKS];
    for (int r = 0; r < RANKS; r++)
        carriers[r] = std::thread([&, r] { carry(ranks[r], ranks[1 - r], words, stop); });

    std::vector<double> times;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        double start = now_us();
        for (int r = 0; r < RANKS; r++)
            CUDA(cudaGraphLaunch(graphs[r], ranks[r].stream));
        CUDA(cudaDeviceSynchronize());
        times.push_back((now_us() - start) / CALLS);
    }
    stop = true;
    for (std::thread &carrier : carriers)
        carrier.join();
    for (int r = 0; r < RANKS; r++) {
        CUDA(cudaGraphExecDestroy(graphs[r]));
        verify_exchange(rank_close(ranks[r], words));
    }
    printf("{\"floor\":\"exchange\",\"size\":%u,\"time_us\":%.2f}\n", bytes, median(times));
}

// The copy: all of the input out to host memory, and as much in from the peer's, with no waiting.

constexpr size_t COPY_WORDS = (size_t{256} << 20) / sizeof(uint4), IN_FLIGHT = 4;

__global__ void __launch_bounds__(KERNEL_COPY_THREADS)
    copy_both_ways(Rank rank, const uint4 *peers) {
    size_t stride = size_t{gridDim.x} * blockDim.x * IN_FLIGHT;
    size_t first = size_t{blockIdx.x} * blockDim.x * IN_FLIGHT + threadIdx.x;
    for (size_t at = first; at < COPY_WORDS; at += stride) {
        uint4 in[IN_FLIGHT], out[IN_FLIGHT];
        for (size_t i = 0; i < IN_FLIGHT; i++) {
            in[i] = __ldcv(peers + at + i * blockDim.x);
            out[i] = rank.input[at + i * blockDim.x];
        }
        for (size_t i = 0; i < IN_FLIGHT; i++)
            rank.outbox[at + i * blockDim.x] = out[i];
        for (size_t i = 0; i < IN_FLIGHT; i++)
            rank.output[at + i * blockDim.x] = in[i];
    }
}
static_assert(COPY_WORDS % (KERNEL_COPY_THREADS * IN_FLIGHT) == 0,
              "every block's last step is whole");

void time_copy() {
    Rank ranks[RANKS] = {rank_open(0, COPY_WORDS, COPY_WORDS, 1),
                         rank_open(1, COPY_WORDS, COPY_WORDS, 1)};
    std::vector<double> times;
    // The first round fills the boxes, so that the later ones read the peer's data.
    for (int round = 0; round <= 5; round++) {
        double start = now_us();
        for (int r = 0; r < RANKS; r++)
            copy_both_ways<<<KERNEL_BLOCKS_MAX, KERNEL_COPY_THREADS, 0, ranks[r].stream>>>(
                ranks[r], ranks[1 - r].outbox);
        CUDA(cudaGetLastError());
        CUDA(cudaDeviceSynchronize());
        if (round)
            times.push_back(now_us() - start);
    }
    for (uint32_t r = 0; r < RANKS; r++) {
        std::vector<uint4> output = rank_close(ranks[r], COPY_WORDS);
        for (uint32_t i = 0; i < COPY_WORDS; i++) {
            uint4 expected = input_of(1 - r, i);
            if (memcmp(&expected, &output[i], sizeof expected) != 0)
                fail("the copy", "a word is wrong");
        }
    }
    printf("{\"floor\":\"copy\",\"size\":%zu,\"time_us\":%.1f,\"blocks\":%d,\"threads\":%d}\n",
           COPY_WORDS * sizeof(uint4), median(times), KERNEL_BLOCKS_MAX, KERNEL_COPY_THREADS);
}

// The launch, through the driver as Braid's is.

struct Argument {
    uint32_t words[(sizeof(kernel_launch) + sizeof(small_program)) / sizeof(uint32_t)];
};
__device__ uint32_t launch_total;

__global__ void count_launch(const __grid_constant__ Argument argument) {
    if (threadIdx.x == 0)
        launch_total += argument.words[sizeof argument / sizeof(uint32_t) - 1];
}

void time_launch() {
    constexpr uint32_t calls = 40, rounds = 51;
    auto launch = DRIVER(cuLaunchKernel);
    cudaFunction_t function;
    cudaStream_t stream;
    Argument argument;
    void *arguments[] = {&argument};
    std::fill(std::begin(argument.words), std::end(argument.words), 1);
    CUDA(cudaGetFuncBySymbol(&function, reinterpret_cast<const void *>(count_launch)));
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    std::vector<double> times;
    for (uint32_t round = 0; round < rounds; round++) {
        double start = now_us();
        for (uint32_t call = 0; call < calls; call++)
            CUDA(launch(function, 1, 1, 1, KERNEL_THREADS, 1, 1, 0, stream, arguments, nullptr));
        times.push_back((now_us() - start) / calls);
        CUDA(cudaStreamSynchronize(stream));
    }
    uint32_t total;
    CUDA(cudaMemcpyFromSymbol(&total, launch_total, sizeof total));
    if (total != calls * rounds)
        fail("the launches", "not all of them ran");
    printf("{\"floor\":\"launch\",\"size\":%zu,\"time_us\":%.2f}\n", sizeof argument,
           median(times));
}

} // namespace

int main(int argc, char **) {
    if (argc > 1) {
        fprintf(stderr, "Usage: floors\n");
        return 2;
    }
    setvbuf(stdout, nullptr, _IOLBF, 0);
    CUDA(cudaSetDevice(0));
    time_launch();
    time_copy();
    for (uint32_t bytes = 1 << 10; bytes <= 64 << 10; bytes *= 2)
        time_exchange(bytes);
}
