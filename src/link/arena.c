#include "link/arena.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "link/protocol/session.h"

enum { LARGEST_PAGE = 64 << 10 };

struct link_bay {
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
    struct link_bay **bays; /* the two ends' bays alternate */
    uint32_t count, capacity;
};

/* With LINK_CHANNELS, the size of a bay. */
static size_t ring_offset(uint32_t channel) {
    size_t offset = 0;
    for (uint32_t before = 0; before < channel; before++)
        offset += ROUND_UP((size_t)link_ring_bytes(before), LARGEST_PAGE);
    return offset;
}

static off_t bay_offset(uint32_t number) {
    return (off_t)(TRANSPORT_SHM_BYTES + number * ring_offset(LINK_CHANNELS));
}

struct link_arena *link_arena_open(int fd, enum transport_shm_side side) {
    struct link_arena *arena = NULL;
    if (fd >= 0 || ((fd = BASE_OWN(memfd_create("braid", MFD_CLOEXEC))) >= 0 &&
                    ftruncate(fd, bay_offset(2 * LINK_PAIRS_MAX)) == 0))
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
        struct link_bay *bay = arena->bays[number];
        if (!bay)
            continue;
        for (uint32_t channel = 0; channel < LINK_CHANNELS; channel++)
            if (bay->pinned_by[channel])
                bay->pinned_by[channel]->unpin(bay->pinned_by[channel],
                                               link_bay_ring(bay, channel));
        munmap(bay->base, ring_offset(LINK_CHANNELS));
        free(bay);
    }
    close(arena->fd);
    free(arena->bays);
    free(arena);
}

static result map_bay(struct link_arena *arena, uint32_t number) {
    if (!RESERVE(arena->bays, arena->capacity, number + 1))
        return FAIL_MEMORY();
    while (arena->count <= number)
        arena->bays[arena->count++] = NULL;
    if (arena->bays[number])
        return OK;
    struct link_bay *bay = calloc(1, sizeof *bay);
    if (!bay)
        return FAIL_MEMORY();
    bay->arena = arena;
    bay->base = mmap(NULL, ring_offset(LINK_CHANNELS), PROT_READ | PROT_WRITE, MAP_SHARED,
                     arena->fd, bay_offset(number));
    if (bay->base == MAP_FAILED) {
        result error =
            FAIL(ERR_SYSTEM, "cannot map shared memory: %m; see `ulimit -v` and vm.max_map_count");
        free(bay);
        return error;
    }
    (void)madvise(bay->base, ring_offset(LINK_CHANNELS), MADV_DONTFORK);
    arena->bays[number] = bay;
    return OK;
}

result link_arena_bay(struct link_arena *arena, bool own, uint32_t index, struct link_bay **bay) {
    uint32_t number =
        2 * index + (arena->side == (own ? TRANSPORT_SHM_SECOND : TRANSPORT_SHM_FIRST));
    pthread_mutex_lock(&arena->lock);
    result outcome = map_bay(arena, number);
    *bay = outcome == OK ? arena->bays[number] : NULL;
    pthread_mutex_unlock(&arena->lock);
    return outcome;
}

void link_bay_reset(struct link_bay *bay) {
    for (uint32_t channel = 0; bay->used && channel < LINK_CHANNELS; channel++)
        memset(link_bay_ring(bay, channel), 0, LINK_RING_HEAD);
    bay->used = true;
}

uint8_t *link_bay_ring(const struct link_bay *bay, uint32_t channel) {
    return bay->base + ring_offset(channel);
}

result link_bay_pin(struct link_bay *bay, uint32_t channel, struct link_memory *memory,
                    uint8_t **view) {
    *view = link_bay_ring(bay, channel);
    if (!memory->pin)
        return OK;
    result outcome = OK;
    pthread_mutex_lock(&bay->arena->lock);
    if (bay->pinned_by[channel] != memory)
        outcome = memory->pin(memory, *view, ring_offset(channel + 1) - ring_offset(channel),
                              &bay->views[channel]);
    if (outcome == OK)
        bay->pinned_by[channel] = memory;
    *view = bay->views[channel];
    pthread_mutex_unlock(&bay->arena->lock);
    return outcome;
}
