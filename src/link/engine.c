/* Starting and stopping the links, and freeing the peers that have ended. */
#include "link/engine.h"

#include <unistd.h>

#include "link/connect/control.h"
#include "link/connect/tunnel.h"
#include "link/cuda_ipc.h"
#include "link/drain.h"
#include "link/peer.h"
#include "link/progress.h"
#include "link/relay_pool.h"
#include "link/state.h"
#include "telemetry/telemetry.h"

static pthread_t threads[LINK_THREADS];

static struct link_peer *unlink_departed_peer(void) {
    struct link_peer *departed = NULL;
    link_lock();
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        struct link_peer *peer = (struct link_peer *)contact;
        if (contact->session.lost[0] && !peer->users && !peer->in_control)
            departed = peer;
    }
    if (departed)
        link_mesh_forget(&departed->contact);
    link_unlock();
    return departed;
}

void link_collect(void) {
    for (struct link_peer *peer = unlink_departed_peer(); peer; peer = unlink_departed_peer()) {
        link_control_forget(peer);
        link_cuda_ipc_forget(peer);
        link_relay_pool_forget(peer);
        if (peer->arena)
            link_arena_close(peer->arena);
        free(peer);
    }
}

/* A signal handler has called exit() on a thread that holds something, for which the others may be
 * waiting. The peers will learn of the end from the closing of the sockets. */
static void stop_after_interruption(void) {
    int64_t deadline = base_now() + 100 * MILLISECOND;
    const struct timespec until = {deadline / SECOND, deadline % SECOND};
    link_abandon();
    link_request_stop();
    (void)pthread_clockjoin_np(threads[LINK_PROGRESS_THREAD], NULL, CLOCK_MONOTONIC, &until);
}

/* A rank may exit right after its last call, while what it sent is still in its rings. And the
 * threads must stop before the CUDA driver takes the rings away. */
static void stop_at_exit(void) {
    if (link_self()->pid != (uint32_t)getpid())
        return;
    if (link_is_interrupted()) {
        stop_after_interruption();
        return;
    }
    link_drain_for_exit();
    link_request_stop();
    pthread_join(threads[LINK_PROGRESS_THREAD], NULL);
    pthread_join(threads[LINK_CONTROL_THREAD], NULL);
    transport_stop();
}

static result prepare(void) {
    static const struct link_mesh_owner owner = {link_peer_make_contact, link_relay_pool_take,
                                                 link_relay_pool_give,   link_control_path_lost,
                                                 link_control_doubts,    link_control_message};
    struct link_peer_info self;
    TRY(base_log_start());
    TRY(link_peer_info_make(&self));
    TRY(link_control_listen(&self));
    TRY(link_state_open(&self, &owner));
    return telemetry_start(self.node);
}

static result start_threads(void) {
    transport_start(link_progress_try);
    TRY(base_thread_start("braid-progress", link_progress_run, NULL,
                          &threads[LINK_PROGRESS_THREAD]));
    result outcome =
        base_thread_start("braid-control", link_control_run, NULL, &threads[LINK_CONTROL_THREAD]);
    if (outcome != OK) {
        link_request_stop();
        pthread_join(threads[LINK_PROGRESS_THREAD], NULL);
    }
    return outcome;
}

static result start(void) {
    result outcome = prepare();
    if (outcome == OK)
        outcome = start_threads();
    if (outcome == OK) {
        bootstrap_use_tunnels(link_tunnel_open);
        (void)atexit(stop_at_exit);
        return OK;
    }
    link_control_close();
    link_state_close();
    return outcome;
}

result link_engine_start(void) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    static bool started;
    TRY(base_fork_claim());
    base_lock(&starting);
    result outcome = started ? OK : start();
    started = outcome == OK;
    base_unlock(&starting);
    return outcome;
}
