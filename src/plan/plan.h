/* From a call and a topology to a schedule. Pure: every rank works out its own part alone, and the
 * parts fit because they depend on nothing but what all ranks agree on. */
#pragma once

#include "base/base.h"
#include "plan/schedule.h"

enum plan_operation {
    PLAN_ALL_REDUCE,
    PLAN_ALL_GATHER,
    PLAN_REDUCE_SCATTER,
    PLAN_BROADCAST,
    PLAN_REDUCE,
    PLAN_ALL_TO_ALL,
    PLAN_GATHER,
    PLAN_SCATTER,
    PLAN_SEND,
    PLAN_RECEIVE,
    PLAN_OPERATIONS
};

struct plan_call {
    enum plan_operation operation;
    uint32_t root;  /* or the peer of a send or receive; a send to oneself is a copy */
    uint64_t bytes; /* NCCL's count times the element size: where there are shares, of one share */
    /* The one thing that may differ between ranks. It only spares copying data onto itself. */
    bool in_place;
};

enum { PLAN_RANKS_MAX = 1024, PLAN_HOPS_MAX = 1024 };

/* Over fast TCP, several threads send and receive at once. */
enum plan_wire { PLAN_OVER_RDMA, PLAN_IN_MEMORY, PLAN_OVER_TCP, PLAN_OVER_FAST_TCP, PLAN_WIRES };

/* In microseconds. */
struct plan_wire_costs {
    float latency; /* a hop, from executor to executor */
    float message; /* of that, what each end's thread spends */
    /* A call pays the rest once, whatever its algorithm. Its first `staged_bytes` are written to
     * pinned memory, sent and read back in series, and only the later ones overlap. */
    float launch;
    float staging; /* for each of those bytes */
    float staged_bytes;
};
extern const struct plan_wire_costs plan_wires[PLAN_WIRES];

/* The route between two ranks, at nominal speeds. */
struct plan_pair {
    float latency;   /* from executor to executor over the whole route, in microseconds */
    float bandwidth; /* each way with nothing else on the route, in bytes a microsecond */
    uint16_t hops;   /* 1 on one host, cable or switch; more where the links relay */
    uint8_t wire;    /* PLAN_IN_MEMORY where the two share a host */
};

/* What a Spark moves each way however it is cabled. */
#define PLAN_SPARK_BANDWIDTH 24000.0F
/* Between two ranks on one host. */
#define PLAN_MEMORY_BANDWIDTH 50000.0F

/* What the planner keeps of the graph agreed when a communicator was made. It never changes, and
 * any thread may plan with it. */
struct plan_topology;

struct plan_cluster {
    uint32_t size;
    /* `pairs[a * size + b]` is the route between a and b. Only a < b is read. */
    const struct plan_pair *pairs;
    /* What each rank's host moves each way over all its cables, for its ranks and as a relay. */
    const float *bandwidths;
    /* Each rank's leaf switch, as any number that tells it from the others; or NULL. */
    const uint64_t *leaves;
    /* The order of a reduction depends on the number of ranks alone. See blocks.c. */
    bool deterministic;
};

/* Keeps nothing of `cluster`. Every rank must pass the very same figures. */
result plan_topology_create(const struct plan_cluster *cluster, struct plan_topology **topology);
void plan_topology_free(struct plan_topology *topology);
uint32_t plan_topology_size(const struct plan_topology *topology);
bool plan_topology_is_deterministic(const struct plan_topology *topology);
/* "a ring: 0 2 1 3" and the like, cut short where it does not fit. */
void plan_topology_describe(const struct plan_topology *topology, char *text, size_t size);

/* The lanes of one or more calls. Zero it once; it keeps its memory when cleared. */
struct plan_schedule {
    struct plan_lane *lanes;
    struct plan_step *steps;
    struct plan_operand *operands;
    struct plan_port *ports;
    uint32_t lane_count, step_count, operand_count, port_count;
    uint32_t lane_capacity, step_capacity, operand_capacity, port_capacity;
};

struct plan_builder;
struct plan_cost;

struct plan_algorithm {
    const char *name;
    enum plan_operation operation;
    /* Walks the longest chain of hops, or returns false where the algorithm does not apply. */
    bool (*path)(struct plan_cost *cost);
    void (*emit)(struct plan_builder *builder);
    uint32_t variant; /* for those two to tell their rows apart */
    /* On more ranks it would stream to too many peers, and keeps to small rings. */
    uint32_t bulk_ranks_max;
};

extern const struct plan_algorithm plan_algorithms[];
extern const uint32_t plan_algorithm_count;

/* As NCCL names it, without the prefix: "AllReduce". */
const char *plan_operation_name(enum plan_operation operation);
bool plan_operation_reduces(enum plan_operation operation);
bool plan_operation_has_root(enum plan_operation operation); /* or a peer */
/* The sizes of a rank's two buffers, and how far the smaller lies into the larger when in place. */
struct plan_buffers {
    uint64_t input, output;
    uint64_t input_at, output_at;
};
struct plan_buffers plan_call_buffers(const struct plan_call *call, uint32_t size, uint32_t rank);

/* In microseconds, or INFINITY where the algorithm does not apply and must not be emitted. */
double plan_predict(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                    const struct plan_call *call);
/* The algorithm with the least predicted time. There always is one. */
const struct plan_algorithm *plan_choose(const struct plan_topology *topology,
                                         const struct plan_call *call);
/* Appends one rank's lanes for the call. */
result plan_emit(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                 const struct plan_call *call, uint32_t rank, struct plan_schedule *schedule);
/* The same for an all-reduce of whole rows, which no chunk cuts. It also sets `last_touch`, after
 * which the executor may rewrite those rows. A row is a multiple of 16 bytes. */
enum { PLAN_ROW_MAX = LINK_BULK_PAYLOAD };
result plan_emit_rows(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                      const struct plan_call *call, uint32_t row_bytes, uint32_t rank,
                      struct plan_schedule *schedule);
/* Turns the sum that was just emitted, from `first_lane` on, into one whose slots all hold 8-bit
 * values. Returns false, on every rank, and changes nothing, if it is not on bulk rings. */
bool plan_quantise(const struct plan_algorithm *algorithm, struct plan_schedule *schedule,
                   uint32_t first_lane);
void plan_schedule_clear(struct plan_schedule *schedule);
void plan_schedule_free(struct plan_schedule *schedule);

enum { PLAN_CHECK_TASKS_MAX = 1 << 23 };

/* Runs every rank's schedule for its call on symbols, at the real number of slots. It proves that
 * each output gets each input exactly once, in the same order on every rank, that no two workers
 * race, and that nothing deadlocks, for any team; with `deterministic`, also that each reduction
 * reduces and rounds as that mode defines. Otherwise it returns false and says what is
 * wrong. It is in braid_check, which libnccl.so.2 does not link. */
bool plan_check(const struct plan_schedule *schedules, const struct plan_call *calls, uint32_t size,
                bool deterministic, char why[BASE_TEXT_MAX]);
