/* What communicators cost a process, on four ranks of this machine: memory, threads, and the time
 * of a split. With --idle, what idle ones cost two ranks: a small call's time, and CPU at rest.
 * It makes no CUDA call of its own, so it runs on a GPU and in host memory alike. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/base.h"
#include "braid.h"
#include "nccl_recent.h"

enum { RANKS = 4, MORE = 32, LARGE_SHARE = 16 << 20, SMALL_SHARE = 1 << 10, SPLITS = 100 };

enum { IDLE_RANKS = 2, IDLE = 512, IDLE_ROUNDS = 3, CALLS = 5000 };

struct idle_cost {
    double call; /* the median, in us */
    double cpu;  /* in per cent of a core */
};

struct cost {
    double rings, resident; /* MiB */
    long threads;
};

/* In memory that the ranks share. */
struct shared {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    int gpu;
    struct cost first[RANKS], more[RANKS];
    double splits[SPLITS][RANKS];                      /* ms */
    struct idle_cost idle[2][IDLE_ROUNDS][IDLE_RANKS]; /* with none, and with IDLE */
};

static struct shared *shared;
static int ranks = RANKS;

/* The library has said why. */
static void must(ncclResult_t outcome) {
    if (outcome != ncclSuccess)
        _exit(1);
}

static long status_of(const char *key) {
    char line[256];
    long value = 0;
    FILE *status = fopen("/proc/self/status", "re");
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, key, strlen(key)) == 0)
            value = strtol(line + strlen(key), NULL, 10);
    if (status)
        (void)fclose(status);
    return value;
}

static struct cost cost_now(void) {
    /* A rendezvous's thread ends a moment after its last rank has been answered. */
    pthread_barrier_wait(&shared->barrier);
    base_sleep(200 * MILLISECOND);
    return (struct cost){0, (double)status_of("VmRSS:") / 1024, status_of("Threads:")};
}

static struct cost cost_since(struct cost before, const ncclComm_t *comms, int count) {
    struct cost now = cost_now();
    struct cost added = {0, now.resident - before.resident, now.threads - before.threads};
    for (int i = 0; i < count; i++) {
        uint64_t bytes;
        must(ncclCommMemStats(comms[i], ncclStatGpuMemTotal, &bytes));
        added.rings += (double)bytes / (1 << 20);
    }
    return added;
}

static ncclComm_t init(int rank) {
    ncclComm_t comm;
    if (rank == 0)
        must(ncclGetUniqueId(&shared->id));
    pthread_barrier_wait(&shared->barrier);
    must(ncclCommInitRank(&comm, ranks, shared->id, rank));
    return comm;
}

/* The worst case: collectives and messages, each way with every peer. */
static void use(ncclComm_t comm, int rank, uint8_t *memory, size_t share) {
    uint8_t *out = memory + (size_t)RANKS * LARGE_SHARE;
    must(ncclAllReduce(memory, out, RANKS * share, ncclUint8, ncclSum, comm, NULL));
    must(ncclAlltoAll(memory, out, share, ncclUint8, comm, NULL));
    must(ncclGroupStart());
    for (int peer = 0; peer < RANKS; peer++) {
        if (peer == rank)
            continue;
        must(ncclSend(memory, share, ncclUint8, peer, comm, NULL));
        must(ncclRecv(out + (size_t)peer * share, share, ncclUint8, peer, comm, NULL));
    }
    must(ncclGroupEnd());
}

static void time_splits(ncclComm_t parent, int rank) {
    for (int i = 0; i < SPLITS; i++) {
        ncclComm_t child;
        pthread_barrier_wait(&shared->barrier);
        int64_t start = base_now();
        must(ncclCommSplit(parent, 0, -rank, &child, NULL));
        shared->splits[i][rank] = (double)(base_now() - start) / MILLISECOND;
        must(ncclCommDestroy(child));
    }
}

static void be_rank(int rank) {
    const size_t bytes = 2 * (size_t)RANKS * LARGE_SHARE;
    ncclComm_t comms[1 + MORE];
    void *memory;
    int gpu;
    must(braidUsesGpu(&gpu));
    must(ncclMemAlloc(&memory, bytes));
    if (!gpu)
        memset(memory, 1, bytes);
    if (rank == 0)
        shared->gpu = gpu;

    struct cost before = cost_now();
    comms[0] = init(rank);
    use(comms[0], rank, memory, SMALL_SHARE);
    use(comms[0], rank, memory, LARGE_SHARE);
    must(ncclCommFinalize(comms[0]));
    shared->first[rank] = cost_since(before, comms, 1);

    before = cost_now();
    for (int i = 1; i <= MORE; i++) {
        comms[i] = init(rank);
        use(comms[i], rank, memory, SMALL_SHARE);
        must(ncclCommFinalize(comms[i]));
    }
    shared->more[rank] = cost_since(before, comms + 1, MORE);

    time_splits(comms[0], rank);
    for (int i = 0; i <= MORE; i++)
        must(ncclCommDestroy(comms[i]));
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static double median_of(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

static double cpu_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / SECOND;
}

/* Both ranks add the same number, which changes with every call. */
static double time_call(ncclComm_t comm, int number) {
    int value = number;
    int64_t start = base_now();
    must(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    int64_t length = base_now() - start;
    if (value != IDLE_RANKS * number)
        _exit(1);
    return (double)length / MICROSECOND;
}

static struct idle_cost measure_at_rest(ncclComm_t comm) {
    static double calls[CALLS];
    pthread_barrier_wait(&shared->barrier);
    base_sleep(2 * SECOND);
    double before = cpu_seconds();
    base_sleep(2 * SECOND);
    double cpu = 100 * (cpu_seconds() - before) / 2;
    pthread_barrier_wait(&shared->barrier);
    for (int i = 0; i < CALLS; i++)
        calls[i] = time_call(comm, i);
    return (struct idle_cost){median_of(calls, CALLS), cpu};
}

/* In host memory, where a call has ended when it returns. The two cases take turns. */
static void be_idle_rank(int rank) {
    static ncclComm_t idle[IDLE];
    setenv("BRAID_DEVICE", "cpu", true);
    ncclComm_t comm = init(rank);
    for (int round = 0; round < IDLE_ROUNDS; round++) {
        shared->idle[false][round][rank] = measure_at_rest(comm);
        for (int i = 0; i < IDLE; i++) {
            must(ncclCommSplit(comm, 0, 0, &idle[i], NULL));
            (void)time_call(idle[i], i);
        }
        shared->idle[true][round][rank] = measure_at_rest(comm);
        for (int i = 0; i < IDLE; i++)
            must(ncclCommDestroy(idle[i]));
    }
    must(ncclCommDestroy(comm));
}

static bool run_ranks(bool one_host, void (*body)(int rank)) {
    for (int rank = 0; rank < ranks; rank++) {
        char host[16];
        pid_t pid = fork();
        if (pid < 0)
            return false;
        if (pid)
            continue;
        (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
        base_format(host, sizeof host, "host%d", one_host ? 0 : rank);
        setenv("NCCL_HOSTID", host, true);
        body(rank);
        exit(0);
    }
    int status = 0;
    for (int rank = 0; rank < ranks && status == 0; rank++)
        if (wait(&status) < 0)
            return false;
    return status == 0;
}

static struct cost worst_of(const struct cost *costs) {
    struct cost worst = costs[0];
    for (int rank = 1; rank < RANKS; rank++)
        worst = (struct cost){MAX(worst.rings, costs[rank].rings),
                              MAX(worst.resident, costs[rank].resident),
                              MAX(worst.threads, costs[rank].threads)};
    return worst;
}

static void report(bool json, const char *wire) {
    const char *device = shared->gpu ? "gpu" : "cpu";
    struct cost first = worst_of(shared->first);
    struct cost more = worst_of(shared->more);
    double splits[SPLITS] = {0};
    for (int i = 0; i < SPLITS; i++)
        for (int rank = 0; rank < RANKS; rank++)
            splits[i] = MAX(splits[i], shared->splits[i][rank]);
    double median = median_of(splits, SPLITS);
    (void)printf(
        json ? "{\"device\": \"%s\", \"wire\": \"%s\", "
               "\"first\": {\"rings_mib\": %.1f, \"resident_mib\": %.1f, \"threads\": %ld}, "
               "\"32_more\": {\"rings_mib\": %.1f, \"resident_mib\": %.1f, \"threads\": %ld}, "
               "\"split_ms\": {\"median\": %.2f, \"worst\": %.2f}}\n"
             : "4 ranks, device %s, over %s; each figure is the worst rank's\n"
               "                        rings MiB  resident MiB  threads\n"
               "the first, at full speed %8.1f %13.1f %8ld\n"
               "32 more, small messages  %8.1f %13.1f %8ld\n"
               "a split: median %.2f ms, worst %.2f ms\n",
        device, wire, first.rings, first.resident, first.threads, more.rings, more.resident,
        more.threads, median, splits[SPLITS - 1]);
}

static struct idle_cost sum_up_idle(bool many) {
    double calls[IDLE_ROUNDS];
    double cpus[IDLE_ROUNDS];
    for (int round = 0; round < IDLE_ROUNDS; round++) {
        const struct idle_cost *costs = shared->idle[many][round];
        calls[round] = MAX(costs[0].call, costs[1].call);
        cpus[round] = MAX(costs[0].cpu, costs[1].cpu);
    }
    return (struct idle_cost){median_of(calls, IDLE_ROUNDS), median_of(cpus, IDLE_ROUNDS)};
}

static void report_idle(bool json, const char *wire) {
    struct idle_cost none = sum_up_idle(false);
    struct idle_cost many = sum_up_idle(true);
    (void)printf(json ? "{\"device\": \"cpu\", \"wire\": \"%s\", "
                        "\"none_idle\": {\"call_us\": %.2f, \"cpu_percent\": %.2f}, "
                        "\"512_idle\": {\"call_us\": %.2f, \"cpu_percent\": %.2f}}\n"
                      : "2 ranks, device cpu, over %s; the worse rank's median of three rounds\n"
                        "idle communicators  a 4-byte all-reduce, us  CPU at rest, %%\n"
                        "none %38.2f %15.2f\n"
                        "512  %38.2f %15.2f\n",
                 wire, none.call, none.cpu, many.call, many.cpu);
}

int main(int argc, char **argv) {
    bool json = false;
    bool one_host = false;
    bool idle = false;
    for (int i = 1; i < argc; i++) {
        bool *flag = strcmp(argv[i], "--json") == 0       ? &json
                     : strcmp(argv[i], "--one-host") == 0 ? &one_host
                     : strcmp(argv[i], "--idle") == 0     ? &idle
                                                          : NULL;
        if (!flag) {
            (void)fprintf(stderr, "usage: %s [--idle] [--one-host] [--json]\n", argv[0]);
            return 2;
        }
        *flag = true;
    }
    ranks = idle ? IDLE_RANKS : RANKS;
    pthread_barrierattr_t across;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED || pthread_barrierattr_init(&across) ||
        pthread_barrierattr_setpshared(&across, PTHREAD_PROCESS_SHARED) ||
        pthread_barrier_init(&shared->barrier, &across, (unsigned)ranks) ||
        !run_ranks(one_host, idle ? be_idle_rank : be_rank)) {
        (void)fprintf(stderr, "%s: the ranks did not finish\n", argv[0]);
        return 1;
    }
    (idle ? report_idle : report)(json, one_host ? "shared memory" : "the network");
    return 0;
}
