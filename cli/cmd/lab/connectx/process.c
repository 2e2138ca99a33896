/* This process's place in the lab, and what it has pinned. */
#include "nic.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>

struct self {
    uint32_t number;
    struct cx_node *node;
    _Atomic int64_t pinned;
    struct cx_engine engines[CX_LINKS];
    struct cx_device devices[CX_HALVES];
};

struct cx_lab *cx_lab;
static int state_file = -1; /* never closed, since that would drop the record lock */
static struct self *self;
static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;

/* A child has none of the threads, and nothing that it inherits is of use to it. */
static void forget(void) {
    self = NULL;
    pthread_mutex_init(&joining, NULL);
}

static bool map_lab(void) {
    if (state_file < 0)
        state_file = open(CX_STATE_FILE, O_RDWR | O_CLOEXEC);
    void *lab = mmap(NULL, sizeof *cx_lab, PROT_READ | PROT_WRITE, MAP_SHARED, state_file, 0);
    if (lab == MAP_FAILED)
        return false;
    (void)madvise(lab, sizeof *cx_lab, MADV_DONTDUMP);
    cx_lab = lab;
    pthread_atfork(NULL, NULL, forget);
    return true;
}

static struct cx_node *find_node(void) {
    struct stat network;
    if (stat("/proc/thread-self/ns/net", &network) != 0)
        return NULL;
    for (uint32_t node = 0; node < cx_lab->node_count; node++)
        if (cx_lab->nodes[node].network == network.st_ino)
            return &cx_lab->nodes[node];
    return NULL;
}

/* The lock comes first, or the supervisor would take the entry for a dead process's. */
static bool take_entry(uint32_t number) {
    struct flock byte = {.l_type = F_WRLCK, .l_start = number, .l_len = 1};
    pid_t nobody = 0;
    if (cx_lab->processes[number].pid || fcntl(state_file, F_SETLK, &byte) != 0)
        return false;
    if (atomic_compare_exchange_strong(&cx_lab->processes[number].pid, &nobody, getpid()))
        return true;
    byte.l_type = F_UNLCK;
    (void)fcntl(state_file, F_SETLK, &byte);
    return false;
}

static void describe_device(struct self *made, uint32_t number) {
    struct cx_device *device = &made->devices[number];
    struct ibv_device *verbs = &device->verbs;
    device->half = &made->node->halves[number];
    device->engine = &made->engines[number % CX_LINKS];
    device->node = (uint32_t)(made->node - cx_lab->nodes);
    device->number = number;
    verbs->node_type = IBV_NODE_CA;
    verbs->transport_type = IBV_TRANSPORT_IB;
    snprintf(verbs->name, sizeof verbs->name, "%s", device->half->name);
    snprintf(verbs->dev_name, sizeof verbs->dev_name, "uverbs%u", number);
    snprintf(verbs->dev_path, sizeof verbs->dev_path, "/sys/class/infiniband_verbs/uverbs%u",
             number);
    snprintf(verbs->ibdev_path, sizeof verbs->ibdev_path, "/sys/class/infiniband/%s",
             device->half->name);
}

static struct self *join(void) {
    struct cx_node *node = cx_lab || map_lab() ? find_node() : NULL;
    if (!node)
        return CX_REFUSE(ENOSYS); /* as on a machine with no RDMA */
    uint32_t number = 0;
    while (number < CX_PROCESSES && !take_entry(number))
        number++;
    struct self *made = number < CX_PROCESSES ? cx_allocate(sizeof *made) : NULL;
    if (!made)
        return CX_REFUSE(ENOMEM);
    made->number = number;
    made->node = node;
    for (uint32_t link = 0; link < CX_LINKS; link++) {
        pthread_mutex_init(&made->engines[link].lock, NULL);
        made->engines[link].wakeup = &cx_lab->processes[number].wakeups[link];
    }
    for (uint32_t half = 0; half < CX_HALVES; half++)
        describe_device(made, half);
    /* Under Yama, lets the lab's first process and its descendants read this one's memory. */
    (void)prctl(PR_SET_PTRACER, 1UL, 0UL, 0UL, 0UL);
    return made;
}

struct cx_device *cx_devices(void) {
    pthread_mutex_lock(&joining);
    if (!self)
        self = join();
    pthread_mutex_unlock(&joining);
    return self ? self->devices : NULL;
}

uint32_t cx_owner(void) {
    return self->number + 1;
}

static uint64_t memlock_limit(void) {
    struct rlimit real;
    uint64_t limit = self->node->memlock ? self->node->memlock : UINT64_MAX;
    if (getrlimit(RLIMIT_MEMLOCK, &real) == 0 && real.rlim_cur < cx_lab->boundless_memlock)
        limit = MIN(limit, real.rlim_cur);
    return limit;
}

bool cx_pin(size_t bytes) {
    int64_t pinned = atomic_fetch_add(&self->pinned, (int64_t)bytes) + (int64_t)bytes;
    if ((uint64_t)pinned > memlock_limit()) {
        cx_unpin(bytes);
        return false;
    }
    cx_raise_peak(&self->node->pinned_peak, pinned);
    return true;
}

void cx_unpin(size_t bytes) {
    self->pinned -= (int64_t)bytes;
}

size_t cx_pages(uint64_t address, size_t length) {
    size_t page = (size_t)getpagesize();
    return howmany(address % page + length, page) * page;
}

void *cx_allocate(size_t size) {
    void *memory = aligned_alloc(CX_LINE, howmany(size, CX_LINE) * CX_LINE);
    return memory ? memset(memory, 0, size) : NULL;
}

int64_t cx_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * CX_SECOND + now.tv_nsec;
}

bool cx_happens(uint64_t chance) {
    static _Thread_local unsigned short seed[3];
    static _Thread_local bool seeded;
    if (!chance)
        return false;
    if (!seeded) {
        int64_t now = cx_now();
        memcpy(seed, &now, sizeof seed);
        seeded = true;
    }
    return (uint32_t)jrand48(seed) < chance;
}

void cx_raise_peak(_Atomic int64_t *peak, int64_t value) {
    int64_t seen = *peak;
    while (seen < value && !atomic_compare_exchange_weak(peak, &seen, value)) {
    }
}

uint32_t cx_power_of_two(uint32_t least) {
    uint32_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}
