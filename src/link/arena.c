#include "link/arena.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "link/protocol/session.h"

enum { LARGEST_PAGE = 64 << 10 };

struct link_ring_set {
    struct link_arena *arena;
    uint8_t *base;
    bool used;
    struct link_memory *pinned_by[LINK_CHANNELS];
    uint8_t *views[LINK_CHANNELS];
};

struct link_arena {
    pthread_mutex_t lock;
    int fd;
    enum transport_shm_side side;
    struct link_ring_set **ring_sets; /* the two ends' ring sets alternate */
    uint32_t count, capacity;
};

/* With LINK_CHANNELS, the size of a ring set. */
static size_t ring_offset(uint32_t channel) {
    size_t offset = 0;
    for (uint32_t before = 0; before < channel; before++)
        offset += ROUND_UP((size_t)link_ring_bytes(before), LARGEST_PAGE);
    return offset;
}

static off_t ring_set_offset(uint32_t number) {
    return (off_t)(TRANSPORT_SHM_BYTES + number * ring_offset(LINK_CHANNELS));
}

/* The file is sparse, but `ulimit -f` counts its length. So it holds the ring sets that fit. */
static bool set_size(int fd) {
    uint64_t size = MIN((uint64_t)ring_set_offset(2 * LINK_PAIRS_MAX), base_file_size_limit());
    errno = EFBIG;
    return size >= TRANSPORT_SHM_BYTES && ftruncate(fd, (off_t)size) == 0;
}

struct link_arena *link_arena_open(int fd, enum transport_shm_side side) {
    struct link_arena *arena = NULL;
    bool ready = fd >= 0;
    if (!ready) {
        fd = BASE_OWN(memfd_create("braid", MFD_CLOEXEC));
        ready = fd >= 0 && set_size(fd);
    }
    if (ready)
        arena = malloc(sizeof *arena);
    if (!arena) {
        int error = errno;
        if (fd >= 0)
            close(fd);
        errno = error;
        return NULL;
    }
    *arena = (struct link_arena){.fd = fd, .side = side};
    pthread_mutex_init(&arena->lock, NULL);
    return arena;
}

int link_arena_fd(const struct link_arena *arena) {
    return arena->fd;
}

void link_arena_close(struct link_arena *arena) {
    for (uint32_t number = 0; number < arena->count; number++) {
        struct link_ring_set *ring_set = arena->ring_sets[number];
        if (!ring_set)
            continue;
        for (uint32_t channel = 0; channel < LINK_CHANNELS; channel++)
            if (ring_set->pinned_by[channel])
                ring_set->pinned_by[channel]->unpin(ring_set->pinned_by[channel],
                                                    link_ring_set_ring(ring_set, channel));
        munmap(ring_set->base, ring_offset(LINK_CHANNELS));
        free(ring_set);
    }
    close(arena->fd);
    free(arena->ring_sets);
    free(arena);
}

static result map_ring_set(struct link_arena *arena, uint32_t number) {
    if (!RESERVE(arena->ring_sets, arena->capacity, number + 1))
        return FAIL_MEMORY();
    while (arena->count <= number)
        arena->ring_sets[arena->count++] = NULL;
    if (arena->ring_sets[number])
        return OK;
    struct stat file;
    if (fstat(arena->fd, &file) == 0 && file.st_size < ring_set_offset(number + 1))
        return FAIL(ERR_SYSTEM,
                    "shared memory needs a file of %jd MiB, and `ulimit -f` allowed %jd; raise "
                    "that, or set NCCL_SHM_DISABLE=1",
                    (intmax_t)ring_set_offset(number + 1) >> 20, (intmax_t)file.st_size >> 20);
    struct link_ring_set *ring_set = calloc(1, sizeof *ring_set);
    if (!ring_set)
        return FAIL_MEMORY();
    ring_set->arena = arena;
    ring_set->base = mmap(NULL, ring_offset(LINK_CHANNELS), PROT_READ | PROT_WRITE, MAP_SHARED,
                          arena->fd, ring_set_offset(number));
    if (ring_set->base == MAP_FAILED) {
        result error =
            FAIL(ERR_SYSTEM, "cannot map shared memory: %m; see `ulimit -v` and vm.max_map_count");
        free(ring_set);
        return error;
    }
    (void)madvise(ring_set->base, ring_offset(LINK_CHANNELS), MADV_DONTFORK);
    arena->ring_sets[number] = ring_set;
    return OK;
}

result link_arena_ring_set(struct link_arena *arena, bool own, uint32_t index,
                           struct link_ring_set **ring_set) {
    uint32_t number =
        2 * index + (arena->side == (own ? TRANSPORT_SHM_SECOND : TRANSPORT_SHM_FIRST));
    base_lock(&arena->lock);
    result outcome = map_ring_set(arena, number);
    *ring_set = outcome == OK ? arena->ring_sets[number] : NULL;
    base_unlock(&arena->lock);
    return outcome;
}

void link_ring_set_reset(struct link_ring_set *ring_set) {
    for (uint32_t channel = 0; ring_set->used && channel < LINK_CHANNELS; channel++)
        memset(link_ring_set_ring(ring_set, channel), 0, LINK_RING_HEAD);
    ring_set->used = true;
}

uint8_t *link_ring_set_ring(const struct link_ring_set *ring_set, uint32_t channel) {
    return ring_set->base + ring_offset(channel);
}

result link_ring_set_pin(struct link_ring_set *ring_set, uint32_t channel,
                         struct link_memory *memory, uint8_t **view) {
    *view = link_ring_set_ring(ring_set, channel);
    if (!memory->pin)
        return OK;
    result outcome = OK;
    base_lock(&ring_set->arena->lock);
    if (ring_set->pinned_by[channel] != memory)
        outcome = memory->pin(memory, *view, ring_offset(channel + 1) - ring_offset(channel),
                              &ring_set->views[channel]);
    if (outcome == OK)
        ring_set->pinned_by[channel] = memory;
    *view = ring_set->views[channel];
    base_unlock(&ring_set->arena->lock);
    return outcome;
}
