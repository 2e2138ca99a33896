// The least that a small all-reduce can do over the lab's emulated NIC, as a yardstick for Braid:
//
//     braid lab pair --rdma --pcie-rate 40G -- build/bench/bare_exchange [--cpu] [--ring] BYTES...
//
// A kernel writes its input to pinned memory, and a thread posts an RDMA write to each peer. The
// peer's thread sees the completion and tells its kernel, which adds what came: a GPU may not poll
// what a NIC wrote. It runs on pair and switch:N.
//
//     --cpu    The thread writes and adds one word of each half, which leaves the NIC's time
//     --ring   For ring:4. The thread adds one neighbour's input, and sends that to the other
//
// Rank 0 prints a line of JSON for each size, with the better time of one half and of both. The
// exit status is 1 if a sum is wrong.
#include <infiniband/verbs.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include <getopt.h>
#include <sched.h>

#include "gpu_common.cuh"
extern "C" {
#include "verbs_end.h"
}

namespace {

constexpr uint32_t PEERS_MAX = 7, RANKS_MAX = PEERS_MAX + 1, HALVES = 2, PATIENCE_SECONDS = 10;
constexpr uint32_t BYTES_MAX = 128 << 10, WORDS_MAX = BYTES_MAX / sizeof(uint4);
constexpr uint32_t THREADS = 1024, BLOCKS_MAX = WORDS_MAX / THREADS;
constexpr uint32_t CALLS = 100, ROUNDS = 7, SIGNAL_EVERY = 16;

struct alignas(128) Flag {
    volatile uint32_t turn;
};

// Odd and even turns have boxes of their own. One is free again once every peer's next turn has
// come. There is an outgoing box for each hop, and an incoming one for each peer.
struct Boxes {
    uint4 outgoing[2][2][WORDS_MAX], incoming[PEERS_MAX][2][WORDS_MAX];
};

struct Pinned {
    Boxes boxes;
    Flag written[BLOCKS_MAX], arrived[BLOCKS_MAX]; // Reads of one line would wait for each other.
};

struct Board {
    std::atomic<uint32_t> arrivals;
    struct end_card cards[RANKS_MAX][PEERS_MAX][HALVES];
};

struct Call {
    Pinned *pinned;
    uint4 *sums;
    uint32_t *turns; // the last of each block
    uint32_t rank, ranks, peers, words;
};

struct Path {
    struct end end;
    uint32_t posted;
};

struct Rank {
    Call call;
    bool on_gpu, on_ring;
    uint32_t turn;
    cudaStream_t stream;
    Board *board;
    uint32_t barriers;
    Path paths[PEERS_MAX][HALVES];
};

// The data changes with the turn and the sums pile up, so one stale word spoils the final result.
__host__ __device__ uint4 input_of(uint32_t rank, uint32_t i, uint32_t turn) {
    uint32_t base = i * 2654435761U + rank * 40503U + turn;
    return make_uint4(base, base + i, base + rank, base + turn);
}

__host__ __device__ uint4 add(uint4 a, uint4 b) {
    return make_uint4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

__global__ void __launch_bounds__(THREADS) exchange(Call call) {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
    uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
    uint32_t turn = call.turns[blockIdx.x] + 1;
    uint4 own = input_of(call.rank, i, turn);
    call.pinned->boxes.outgoing[0][turn % 2][i] = own;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        call.pinned->written[blockIdx.x].turn = turn;
        call.turns[blockIdx.x] = turn;
        // Bounded, so that the kernel outlives no failed thread for long. The sums are then wrong.
        uint32_t seen = 0;
        for (uint32_t tries = 0; seen < turn && tries < 1 << 22; tries++)
            asm volatile("ld.acquire.sys.u32 %0, [%1];"
                         : "=r"(seen)
                         : "l"(&call.pinned->arrived[blockIdx.x].turn)
                         : "memory");
    }
    uint4 sum = add(call.sums[i], own);
    __syncthreads();
    uint4 got[PEERS_MAX] = {}; // all in flight at once
#pragma unroll
    for (uint32_t peer = 0; peer < PEERS_MAX; peer++)
        if (peer < call.peers)
            got[peer] = __ldcv(&call.pinned->boxes.incoming[peer][turn % 2][i]);
#pragma unroll
    for (uint32_t peer = 0; peer < PEERS_MAX; peer++)
        sum = add(sum, got[peer]);
    call.sums[i] = sum;
}

// Releases the kernels first: a process that ends while one runs can take down its MPS server.
[[noreturn]] void abandon(Rank &self, const char *what, const char *why) {
    for (Flag &flag : self.call.pinned->arrived)
        flag.turn = UINT32_MAX;
    if (self.on_gpu)
        cudaDeviceSynchronize();
    give_up(what, why);
}

void must(Rank &self, int error, const char *what) {
    if (error)
        abandon(self, what, strerror(error));
}

template <class Done> void await(Rank &self, const char *what, Done done) {
    double deadline = 0;
    for (uint32_t tries = 1; !done(); tries++) {
        if (tries % 4096)
            continue;
        if (deadline == 0)
            deadline = end_seconds() + PATIENCE_SECONDS;
        if (end_seconds() > deadline)
            abandon(self, what, "it did not come in time");
        sched_yield();
    }
}

void barrier(Rank &self) {
    uint32_t everyone = ++self.barriers * self.call.ranks;
    self.board->arrivals++;
    await(self, "a rank", [&] { return self.board->arrivals >= everyone; });
}

// On a switch, a rank's first peer is the next rank, so that no rank is everyone's first.
uint32_t rank_of(const Rank &self, uint32_t peer) {
    const Call &call = self.call;
    if (self.on_ring)
        return peer ? call.ranks - 1 - call.rank : call.rank ^ 1;
    return (call.rank + 1 + peer) % call.ranks;
}

// Which of that peer's peers this rank is.
uint32_t number_at(const Rank &self, uint32_t peer) {
    return self.on_ring ? peer : self.call.peers - 1 - peer;
}

uint32_t hop_to(const Rank &self, uint32_t peer) {
    return self.on_ring ? peer : 0;
}

struct Peers {
    uint32_t first, end;
};

template <class Visit> void each_path(Rank &self, Peers peers, uint32_t halves, Visit visit) {
    for (uint32_t peer = peers.first; peer < peers.end; peer++)
        for (uint32_t half = 0; half < halves; half++)
            visit(self.paths[peer][half], peer, half);
}

// On a ring, the second port leads to the rank before.
void connect_all(Rank &self) {
    const char *const devices[2][HALVES] = {{"rocep1s0f0", "roceP2p1s0f0"},
                                            {"rocep1s0f1", "roceP2p1s0f1"}};
    const Call &call = self.call;
    Boxes &boxes = call.pinned->boxes;
    each_path(self, {0, call.peers}, HALVES, [&](Path &path, uint32_t peer, uint32_t half) {
        bool is_before = self.on_ring && rank_of(self, peer) != (call.rank + 1) % call.ranks;
        end_open(&path.end, devices[is_before][half], &boxes, sizeof boxes);
        for (uint32_t i = 0; i < END_DEPTH / 2; i++)
            must(self, end_receive(&path.end, 0, 0), "ibv_post_recv");
        self.board->cards[call.rank][peer][half] = end_card(&path.end);
    });
    barrier(self);
    each_path(self, {0, call.peers}, HALVES, [&](Path &path, uint32_t peer, uint32_t half) {
        uint32_t there = number_at(self, peer);
        auto card = self.board->cards[rank_of(self, peer)][there][half];
        card.address +=
            (uint8_t *)boxes.incoming[there] - (uint8_t *)boxes.outgoing[hop_to(self, peer)];
        must(self, end_connect(&path.end, card), "cannot connect");
    });
    barrier(self);
}

bool has_received(Rank &self, const Path &path) {
    ibv_wc completion;
    if (ibv_poll_cq(path.end.cq, 1, &completion) != 1)
        return false;
    if (completion.status != IBV_WC_SUCCESS)
        abandon(self, "a write", ibv_wc_status_str(completion.status));
    return completion.opcode & IBV_WC_RECV;
}

uint32_t blocks_of(const Call &call) {
    return (call.words + THREADS - 1) / THREADS;
}

// From one word that is written and added to the next.
uint32_t stride_of(const Rank &self) {
    return self.on_gpu ? 1 : self.call.words / HALVES;
}

void swap_boxes(Rank &self, Peers peers, uint32_t halves) {
    Boxes &boxes = self.call.pinned->boxes;
    uint32_t piece = self.call.words * sizeof(uint4) / halves;
    each_path(self, peers, halves, [&](Path &path, uint32_t peer, uint32_t half) {
        const uint4 *box = boxes.outgoing[hop_to(self, peer)][self.turn % 2];
        uint32_t start = uint32_t((const uint8_t *)box - (uint8_t *)&boxes) + half * piece;
        unsigned flags = ++path.posted % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED;
        must(self, end_post(&path.end, IBV_WR_RDMA_WRITE_WITH_IMM, start, piece, flags),
             "ibv_post_send");
    });
    each_path(self, peers, halves, [&](Path &path, uint32_t, uint32_t) {
        await(self, "a peer's write", [&] { return has_received(self, path); });
    });
}

// `sums` may be `a`.
void add_boxes(const Rank &self, uint4 *sums, const uint4 *a, const uint4 *b) {
    for (uint32_t i = 0, end = self.call.words, stride = stride_of(self); i < end; i += stride)
        sums[i] = add(a[i], b[i]);
}

// The thread's part of one call.
void carry(Rank &self, uint32_t halves) {
    const Call call = self.call;
    Boxes &boxes = call.pinned->boxes;
    uint32_t turn = ++self.turn;
    uint4 *own = boxes.outgoing[0][turn % 2];
    for (uint32_t i = 0; !self.on_gpu && i < call.words; i += stride_of(self))
        own[i] = input_of(call.rank, i, turn);
    for (uint32_t block = 0; self.on_gpu && block < blocks_of(call); block++)
        await(self, "the kernel", [&] { return call.pinned->written[block].turn == turn; });
    std::atomic_thread_fence(std::memory_order_acquire);

    swap_boxes(self, {0, self.on_ring ? 1 : call.peers}, halves);
    if (self.on_ring) {
        add_boxes(self, boxes.outgoing[1][turn % 2], own, boxes.incoming[0][turn % 2]);
        swap_boxes(self, {1, call.peers}, halves);
    }
    std::atomic_thread_fence(std::memory_order_release);
    for (uint32_t block = 0; block < blocks_of(call); block++)
        call.pinned->arrived[block].turn = turn;

    if (!self.on_gpu)
        add_boxes(self, call.sums, call.sums, own);
    for (uint32_t peer = 0; !self.on_gpu && peer < call.peers; peer++)
        add_boxes(self, call.sums, call.sums, boxes.incoming[peer][turn % 2]);
    each_path(self, {0, call.peers}, halves, [&](Path &path, uint32_t, uint32_t) {
        must(self, end_receive(&path.end, 0, 0), "ibv_post_recv");
    });
}

// A kernel may start while the one before it ends, as Braid's may.
cudaGraphExec_t capture_calls(const Rank &self) {
    cudaFuncAttributes built;
    CUDA(cudaFuncGetAttributes(&built, exchange));
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(blocks_of(self.call));
    config.blockDim = dim3((self.call.words + config.gridDim.x - 1) / config.gridDim.x);
    config.stream = self.stream;
    config.attrs = &early;
    config.numAttrs = built.ptxVersion >= 90;

    cudaGraph_t graph;
    cudaGraphExec_t instance;
    CUDA(cudaStreamBeginCapture(self.stream, cudaStreamCaptureModeRelaxed));
    for (uint32_t call = 0; call < CALLS; call++)
        CUDA(cudaLaunchKernelEx(&config, exchange, self.call));
    CUDA(cudaStreamEndCapture(self.stream, &graph));
    CUDA(cudaGraphInstantiate(&instance, graph));
    CUDA(cudaGraphDestroy(graph));
    return instance;
}

// A round is timed from the end of its first call, so the graph's launch does not count.
double time_rounds(Rank &self, uint32_t halves) {
    cudaGraphExec_t graph = self.on_gpu ? capture_calls(self) : nullptr;
    std::vector<double> times;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        barrier(self);
        if (graph)
            CUDA(cudaGraphLaunch(graph, self.stream));
        carry(self, halves);
        double start = end_seconds();
        for (uint32_t call = 1; call < CALLS; call++)
            carry(self, halves);
        times.push_back((end_seconds() - start) * 1e6 / (CALLS - 1));
        if (graph)
            CUDA(cudaStreamSynchronize(self.stream));
    }
    if (graph)
        CUDA(cudaGraphExecDestroy(graph));
    return median(times);
}

void verify(const Rank &self, const std::vector<uint4> &sums) {
    constexpr uint32_t turns = CALLS * ROUNDS;
    uint32_t of_turns = turns * (self.turn - turns) + turns * (turns + 1) / 2;
    for (uint32_t i = 0; i < self.call.words; i += stride_of(self)) {
        uint4 expected = {};
        for (uint32_t rank = 0; rank < self.call.ranks; rank++) {
            uint4 base = input_of(rank, i, 0);
            expected =
                add(expected, {base.x * turns, base.y * turns, base.z * turns, base.w * turns});
            expected = add(expected, {of_turns, of_turns, of_turns, 2 * of_turns});
        }
        if (memcmp(&expected, &sums[i], sizeof expected) != 0)
            give_up("the exchange", "a sum is wrong");
    }
}

double time_checked(Rank &self, uint32_t halves) {
    std::vector<uint4> sums(WORDS_MAX);
    std::vector<uint32_t> turns(BLOCKS_MAX, self.turn);
    auto copy = [&](void *to, const void *from, size_t size) {
        CUDA(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, self.stream));
        CUDA(cudaStreamSynchronize(self.stream));
    };
    if (self.on_gpu) {
        copy(self.call.sums, sums.data(), BYTES_MAX);
        copy(self.call.turns, turns.data(), BLOCKS_MAX * sizeof(uint32_t));
    } else {
        self.call.sums = sums.data();
    }
    double time = time_rounds(self, halves);
    if (self.on_gpu)
        copy(sums.data(), self.call.sums, BYTES_MAX);
    verify(self, sums);
    return time;
}

void allocate(Rank &self) {
    Call &call = self.call;
    if (self.on_gpu) {
        CUDA(cudaHostAlloc(&call.pinned, sizeof(Pinned), cudaHostAllocMapped));
        CUDA(cudaMalloc(&call.sums, BYTES_MAX));
        CUDA(cudaMalloc(&call.turns, BLOCKS_MAX * sizeof(uint32_t)));
        CUDA(cudaStreamCreateWithFlags(&self.stream, cudaStreamNonBlocking));
        memset((void *)call.pinned, 0, sizeof(Pinned));
    } else {
        call.pinned = new Pinned{};
    }
}

uint32_t setting(const char *name) {
    const char *text = getenv(name);
    return text ? uint32_t(strtoul(text, nullptr, 10)) : 0;
}

// False on wrong usage.
bool parse(int argc, char **argv, Rank &self, std::vector<uint32_t> &sizes) {
    int on_cpu = 0, on_ring = 0;
    const option options[] = {{"cpu", 0, &on_cpu, 1}, {"ring", 0, &on_ring, 1}, {}};
    for (int found; (found = getopt_long(argc, argv, "", options, nullptr)) != -1;)
        if (found)
            return false;
    for (char *end; optind < argc; optind++) {
        unsigned long bytes = strtoul(argv[optind], &end, 10);
        if (*end || bytes % sizeof(uint4) || bytes < HALVES * sizeof(uint4) || bytes > BYTES_MAX)
            return false;
        sizes.push_back(uint32_t(bytes));
    }
    Call &call = self.call;
    self.on_gpu = !on_cpu;
    self.on_ring = on_ring;
    call.rank = setting("RANK");
    call.ranks = setting("WORLD_SIZE");
    call.peers = on_ring ? 2 : call.ranks - 1;
    return !sizes.empty() && call.ranks >= 2 && call.ranks <= RANKS_MAX && call.rank < call.ranks &&
           (!on_ring || call.ranks == 4);
}

} // namespace

int main(int argc, char **argv) {
    static Rank self;
    std::vector<uint32_t> sizes;
    if (!parse(argc, argv, self, sizes)) {
        fprintf(stderr,
                "Usage: bare_exchange [--cpu] [--ring] BYTES...\n"
                "Sizes are multiples of 16, from 32 to %u. It runs on 2 to %u ranks of "
                "`braid lab --rdma`, and with --ring on 4.\n",
                BYTES_MAX, RANKS_MAX);
        return 2;
    }
    setvbuf(stdout, nullptr, _IOLBF, 0);
    self.board = (Board *)end_share("bare_exchange", sizeof(Board));
    allocate(self);
    connect_all(self);
    for (uint32_t bytes : sizes) {
        self.call.words = bytes / sizeof(uint4);
        double on_one = time_checked(self, 1);
        double on_both = time_checked(self, HALVES);
        barrier(self); // which only ranks with right sums reach
        if (self.call.rank == 0)
            printf("{\"size\":%u,\"time_us\":%.2f,\"halves\":%u}\n", bytes,
                   std::min(on_one, on_both), on_one <= on_both ? 1 : HALVES);
    }
    barrier(self);
}
