/* Starting and stopping the links, and the table of peers. */
#include "link/engine.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "telemetry/telemetry.h"

#define EXIT_PATIENCE (5 * SECOND)
#define RELAY_LINGER (2 * SECOND)

struct link_engine link_engine = {.lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

void link_lock(void) {
    base_nonblocking_begin();
    if (pthread_mutex_trylock(&link_engine.lock) == 0)
        return;
    link_engine.waiting++;
    pthread_mutex_lock(&link_engine.lock);
    link_engine.waiting--;
}

void link_unlock(void) {
    pthread_mutex_unlock(&link_engine.lock);
    base_nonblocking_end();
}

void link_ring_bell(int bell) {
    (void)eventfd_write(bell, 1);
}

void link_silence_bell(int bell) {
    eventfd_t rings;
    (void)eventfd_read(bell, &rings);
}

static struct link_contact *make_contact(struct link_mesh *mesh) {
    (void)mesh;
    struct link_peer *peer = calloc(1, sizeof *peer);
    return peer ? &peer->contact : NULL;
}

void link_peer_introduce(struct link_peer *peer, const struct link_peer_info *info) {
    if (!peer->introduced)
        peer->info = *info;
    peer->introduced = true;
}

struct link_peer *link_peer_find(const struct link_peer_info *info) {
    struct link_peer *peer = (struct link_peer *)link_mesh_meet(&link_engine.mesh, info->node);
    if (peer)
        link_peer_introduce(peer, info);
    return peer;
}

void link_peer_describe_paths(const struct link_peer *peer, char *text, size_t size) {
    const char *joint = "";
    uint32_t streams = 0;
    LIST_EACH (path, peer->contact.session.paths) {
        streams += path->chosen && path->traits.for_bulk;
        if (path->chosen && !path->traits.for_bulk) {
            base_append(text, size, "%s%s", joint, path->traits.name);
            joint = " and ";
        }
    }
    if (streams)
        base_append(text, size, "%s%u streams for bulk", joint, streams);
    if (peer->contact.session.tier == LINK_MANAGEMENT)
        base_append(text, size, " (the management network)");
}

static struct link_peer *unlink_departed_peer(void) {
    struct link_peer *departed = NULL;
    link_lock();
    LIST_EACH (contact, link_engine.mesh.contacts) {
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
    for (struct link_peer *peer; (peer = unlink_departed_peer());) {
        link_control_forget(peer);
        link_cuda_ipc_forget(peer);
        link_relay_pool_forget(peer);
        if (peer->arena)
            link_arena_close(peer->arena);
        free(peer);
    }
}

static bool all_delivered(void *unused) {
    (void)unused;
    LIST_EACH (group, link_engine.groups) {
        if (!link_group_is_delivered(group))
            return false;
    }
    return true;
}

static bool all_control_sent(void *unused) {
    (void)unused;
    LIST_EACH (contact, link_engine.mesh.contacts) {
        if (contact->session.paths && queue_length(&contact->session.commands_out))
            return false;
    }
    return true;
}

/* Ranks finish a moment apart, and the last may still be talking through this one. */
static bool has_done_relaying(void *leaving_since) {
    const struct link_mesh *mesh = &link_engine.mesh;
    return mesh->now - mesh->relied_on_at > 3 * LINK_HEARTBEAT ||
           mesh->now - MAX(mesh->relayed_slot_at, *(int64_t *)leaving_since) > RELAY_LINGER;
}

/* A rank may exit right after its last call, while what it sent is still in its rings. And the
 * threads must stop before the CUDA driver takes the rings away. */
static void stop_at_exit(void) {
    if (link_engine.info.pid != (uint32_t)getpid())
        return;
    link_await(all_delivered, NULL, base_now() + EXIT_PATIENCE);
    link_lock();
    LIST_EACH (group, link_engine.groups)
        link_group_leave_locked(group, "its process exited");
    link_unlock();
    link_await(all_control_sent, NULL, base_now() + 100 * MILLISECOND);
    int64_t now = base_now();
    link_await(has_done_relaying, &now, now + link_engine.mesh.timeout);
    link_engine.stopping = true;
    link_ring_bell(link_engine.progress_bell);
    link_ring_bell(link_engine.control_bell);
    pthread_join(link_engine.progress, NULL);
    pthread_join(link_engine.control, NULL);
    transport_stop();
}

static result prepare(struct link_engine *engine) {
    static const struct link_mesh_owner owner = {make_contact, link_relay_pool_take,
                                                 link_relay_pool_give, link_control_path_lost};
    TRY(base_log_start());
    TRY(link_peer_info_make(&engine->info));
    engine->verbs = transport_verbs_options_from_settings();
    engine->mesh = (struct link_mesh){.owner = &owner,
                                      .timeout = setting_number(SETTING_TIMEOUT) * SECOND,
                                      .now = base_now(),
                                      .map.own = engine->info.node};
    memcpy(engine->mesh.host, engine->info.host, sizeof engine->mesh.host);
    engine->loop.handler = &link_answer_handler;
    memcpy(engine->loop.key, engine->info.key, sizeof engine->loop.key);
    TRY(bootstrap_loop_listen(&engine->loop, &engine->info.fabric, &engine->info.port));
    TRY(bootstrap_loop_listen_local(&engine->loop, engine->info.node));
    if ((engine->progress_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        (engine->control_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return FAIL(ERR_SYSTEM, "cannot make an eventfd: %m");
    return telemetry_start(engine->info.node);
}

static result start_threads(struct link_engine *engine) {
    transport_start(link_stand_in);
    TRY(base_thread_start("braid-progress", link_progress_run, NULL, &engine->progress));
    result outcome = base_thread_start("braid-control", link_control_run, NULL, &engine->control);
    if (outcome != OK) {
        engine->stopping = true;
        pthread_join(engine->progress, NULL);
        engine->stopping = false;
    }
    return outcome;
}

static result start(struct link_engine *engine) {
    engine->progress_bell = engine->control_bell = -1;
    result outcome = prepare(engine);
    if (outcome == OK)
        outcome = start_threads(engine);
    if (outcome == OK) {
        (void)atexit(stop_at_exit);
        return OK;
    }
    bootstrap_loop_close(&engine->loop);
    if (engine->progress_bell >= 0)
        close(engine->progress_bell);
    if (engine->control_bell >= 0)
        close(engine->control_bell);
    return outcome;
}

result link_engine_start(void) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    static bool started;
    TRY(base_fork_claim());
    pthread_mutex_lock(&starting);
    result outcome = started ? OK : start(&link_engine);
    started = outcome == OK;
    pthread_mutex_unlock(&starting);
    return outcome;
}
