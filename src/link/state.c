#include "link/state.h"

#include <sys/eventfd.h>
#include <unistd.h>

static struct {
    struct link_peer_info self;
    struct transport_verbs_options verbs;

    pthread_mutex_t lock;
    atomic_uint waiting; /* threads that want the lock, which those that spin let in first */
    struct link_mesh mesh;

    int eventfds[LINK_THREADS];
    atomic_bool stopping, abandoned;
} state = {.lock = PTHREAD_MUTEX_INITIALIZER, .eventfds = {-1, -1}};

/* Set before the mutex is taken, and cleared after it is released. A signal handler that calls
 * exit() then never waits for a mutex that its own thread has. */
static _Thread_local bool holds_lock;

result link_state_open(const struct link_peer_info *self, const struct link_mesh_owner *owner) {
    state.self = *self;
    state.verbs = transport_verbs_options_from_settings();
    state.mesh = (struct link_mesh){.owner = owner,
                                    .timeout = setting_number(SETTING_TIMEOUT) * SECOND,
                                    .waits_for_the_late = !setting_text(SETTING_TIMEOUT),
                                    .now = base_now(),
                                    .map.own = self->node};
    memcpy(state.mesh.host, self->host, sizeof state.mesh.host);
    state.stopping = false;
    for (int thread = 0; thread < LINK_THREADS; thread++) {
        state.eventfds[thread] = BASE_OPEN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
        if (state.eventfds[thread] < 0)
            return FAIL(ERR_SYSTEM, "cannot make an eventfd: %m");
    }
    return OK;
}

void link_state_close(void) {
    for (int thread = 0; thread < LINK_THREADS; thread++) {
        if (state.eventfds[thread] >= 0)
            close(state.eventfds[thread]);
        state.eventfds[thread] = -1;
    }
}

void link_lock(void) {
    BASE_ASSERT(!holds_lock);
    holds_lock = true;
    if (pthread_mutex_trylock(&state.lock) != 0) {
        state.waiting++;
        pthread_mutex_lock(&state.lock);
        state.waiting--;
    }
    base_nonblocking_begin();
}

bool link_try_lock(void) {
    BASE_ASSERT(!holds_lock);
    if (state.waiting)
        return false;
    holds_lock = true;
    if (pthread_mutex_trylock(&state.lock) != 0) {
        holds_lock = false;
        return false;
    }
    base_nonblocking_begin();
    return true;
}

void link_unlock(void) {
    BASE_ASSERT(holds_lock);
    pthread_mutex_unlock(&state.lock);
    holds_lock = false;
    base_nonblocking_end();
}

bool link_lock_is_wanted(void) {
    return state.waiting > 0;
}

bool link_lock_is_held(void) {
    return holds_lock;
}

void link_abandon(void) {
    state.abandoned = true;
}

bool link_is_interrupted(void) {
    return holds_lock || base_is_in_critical_section() ||
           atomic_load_explicit(&state.abandoned, memory_order_relaxed);
}

const struct link_peer_info *link_self(void) {
    return &state.self;
}

const struct transport_verbs_options *link_verbs_options(void) {
    return &state.verbs;
}

int64_t link_timeout(void) {
    return state.mesh.timeout;
}

struct link_mesh *link_locked_mesh(void) {
    BASE_ASSERT(holds_lock);
    return &state.mesh;
}

struct link_peer_info *link_locked_self(void) {
    BASE_ASSERT(holds_lock);
    return &state.self;
}

void link_notify(enum link_thread thread) {
    (void)eventfd_write(state.eventfds[thread], 1);
}

int link_eventfd(enum link_thread thread) {
    return state.eventfds[thread];
}

void link_eventfd_clear(enum link_thread thread) {
    eventfd_t count;
    (void)eventfd_read(state.eventfds[thread], &count);
}

void link_request_stop(void) {
    state.stopping = true;
    link_notify(LINK_PROGRESS_THREAD);
    link_notify(LINK_CONTROL_THREAD);
}

bool link_is_stopping(void) {
    return state.stopping;
}
