/* What planning costs one rank as the cluster grows, on a switch and on a chain. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "plan/plan.h"

enum { CALLS = 100000 };

static double cpu_microseconds(void) {
    return (double)base_thread_cpu_time() / MICROSECOND;
}

static double heap_kilobytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd) / 1e3;
}

static result time_calls(const struct plan_topology *topology) {
    struct plan_call call = {.operation = PLAN_ALL_REDUCE, .bytes = 16 << 10};
    struct plan_schedule schedule = {0};
    const struct plan_algorithm *algorithm = NULL;
    result outcome = OK;
    double start = cpu_microseconds();
    for (int i = 0; i < CALLS; i++)
        algorithm = plan_choose(topology, &call);
    double chosen = cpu_microseconds();
    for (int i = 0; i < CALLS && outcome == OK; i++) {
        plan_schedule_clear(&schedule);
        outcome = plan_emit(algorithm, topology, &call, 0, &schedule);
    }
    printf(" %12.2f %12.2f\n", (chosen - start) / CALLS, (cpu_microseconds() - chosen) / CALLS);
    plan_schedule_free(&schedule);
    return outcome;
}

static result measure(uint32_t size, bool is_chain) {
    static struct plan_pair pairs[PLAN_RANKS_MAX * PLAN_RANKS_MAX];
    static float bandwidths[PLAN_RANKS_MAX];
    for (uint32_t a = 0; a < size; a++) {
        bandwidths[a] = PLAN_SPARK_BANDWIDTH;
        for (uint32_t b = a + 1; b < size; b++) {
            uint16_t hops = (uint16_t)(is_chain ? b - a : 1);
            pairs[a * size + b] =
                (struct plan_pair){(float)hops * plan_wires[PLAN_OVER_RDMA].latency,
                                   PLAN_SPARK_BANDWIDTH, hops, PLAN_OVER_RDMA};
        }
    }
    struct plan_cluster cluster = {.size = size, .pairs = pairs, .bandwidths = bandwidths};
    struct plan_topology *topology;
    double heap = heap_kilobytes();
    double start = cpu_microseconds();
    TRY(plan_topology_create(&cluster, &topology));
    double spent = cpu_microseconds() - start;
    printf("%5u %-6s %12.1f %9.0f", size, is_chain ? "chain" : "switch", spent / 1e3,
           heap_kilobytes() - heap);
    result outcome = time_calls(topology);
    plan_topology_free(topology);
    return outcome;
}

int main(void) {
    printf("ranks cables topology, ms  kept, KB choosing, us emitting, us\n");
    for (uint32_t size = 4; size <= PLAN_RANKS_MAX; size *= 4)
        if (measure(size, false) != OK || measure(size, true) != OK)
            return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
