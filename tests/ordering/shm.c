/* The shared-memory transport, with both its mappings in the model's memory. */
#include <sys/mman.h>

#include "model.h"

static void *shared;

#define mmap(address, size, protection, flags, fd, offset) ((void)(fd), shared)
#define munmap(...) (void)0
#define madvise(...) 0
#include "transport/shm/shm.c" /* NOLINT(bugprone-suspicious-include): the code under test */

enum { CTRL_MSGS = QUEUE_DEPTH + 4 };

void shm_open_both(struct transport_path *ends[2]) {
    struct direction *both = shared = model_allocate(2 * sizeof *both, 2 * sizeof *both);
    for (int side = 0; side < 2; side++) {
        model_name(&both[side].taken, sizeof both->taken, "taken");
        model_name(&both[side].closed, sizeof both->closed, "closed");
        model_name(both[side].entries, sizeof both->entries, "number");
        ends[side] = transport_shm_open(-1, side ? TRANSPORT_SHM_SECOND : TRANSPORT_SHM_FIRST, -1);
    }
}

static struct transport_path *paths[2];
static uint8_t heard;

static void open_paths(void) {
    heard = 0;
    shm_open_both(paths);
}

static void send_and_close(void) {
    for (uint8_t number = 0; number < (uint8_t)CTRL_MSGS; number++)
        while (!shm_ctrl_msg(paths[0], &number, 1))
            model_yield();
    shm_close(paths[0]);
}

static void hear(void *owner, const uint8_t *ctrl_msg, uint32_t length) {
    model_assert(!owner && length == 1 && *ctrl_msg == heard++);
}

static void receive_until_closed(void) {
    for (; !transport_is_broken(paths[1]); model_yield())
        paths[1]->ops->poll(paths[1], &(struct transport_sink){.on_ctrl_msg = hear}, false);
    model_assert(heard == CTRL_MSGS);
    shm_close(paths[1]);
}

const struct model_scenario ctrl_msgs_fill_the_shared_queue = {
    open_paths, NULL, {send_and_close, receive_until_closed}};
