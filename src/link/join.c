/* Making a group. Its ranks go through three stages together:
 *
 *   PROBED    every direct path between two of them is in use
 *   OPENED    each has opened its pairs, having first told the others what it adds to the map
 *   VIEWED    each, now with the whole map, has said how it reaches the others */
#include <fcntl.h>
#include <sodium.h>
#include <unistd.h>

#include "base/cause.h"
#include "link/connect/diagnose.h"
#include "link/connect/introduce.h"
#include "link/connect/network.h"
#include "link/cuda_ipc.h"
#include "link/engine.h"
#include "link/forward.h"
#include "link/group.h"
#include "link/peer.h"
#include "link/progress.h"
#include "link/state.h"
#include "link/view.h"

/* Up to this many ranks, small rings are granted at init, so that a small send never waits for its
 * receive. Beyond it they would be mostly wasted. */
enum { EAGER_RANKS_MAX = 16 };
/* For a process of this host whose socket has failed. No cable can come back and mend that. */
#define LOCAL_PATIENCE (8 * SECOND)
/* The dialling end knows more about what went wrong, so it gets this long to say so first. */
#define DIALLER_FIRST (2 * SECOND)
/* A peer that has no path by now may have dialled, and found no descriptor free here. */
#define DIAL_DUE (250 * MILLISECOND)
/* How many times BRAID_TIMEOUT a rank has, from the rendezvous, to open its side. */
enum { OPENING_TIMEOUTS = 10 };

enum stage { PROBED, OPENED, VIEWED };

static const char *const lacking[] = {[PROBED] = "the paths to it have not all been tried",
                                      [OPENED] = "it has not opened its side",
                                      [VIEWED] = "it has not said how it reaches the others"};

/* With the lock held. */
static void add_member(struct link_group *group, uint32_t rank, struct link_peer *peer,
                       struct link_network network) {
    const struct link_peer_info *own = link_self();
    const struct link_peer_info *info = &peer->info;
    struct link_member *member = &group->members[rank];
    member->peer = peer;
    peer->users++;
    peer->in_control = true;
    if (!peer->wanted_at)
        peer->wanted_at = base_now();
    member->direct = (link_peers_share_memory(own, info) || info->node == own->node) &&
                     own->writes_directly && info->writes_directly;
    group->needs_driving |= !member->direct;
    group->writes_to_peers |= member->direct;
    member->network = network;
    link_network_decide(member);
}

static bool is_cancelled(const struct link_group *group) {
    return group->request.cancel && *group->request.cancel;
}

/* A peer is dialled once in a session. If that failed, for an init that has since ended, the
 * session ends too, so that the next init dials again. */
static void give_up_if_dial_failed(uint64_t node) {
    struct link_peer *peer = (struct link_peer *)link_mesh_find(link_locked_mesh(), node);
    if (!peer || !peer->probed_at || peer->contact.session.ever_heard ||
        peer->contact.session.paths)
        return;
    LIST_EACH (group, link_groups()) {
        EACH_MEMBER (member, group) {
            if (member->peer == peer && !group->freed && !is_cancelled(group))
                return;
        }
    }
    link_session_lose(&peer->contact.session, peer->trouble);
}

static result add_roster(struct link_group *group, struct reader *infos) {
    struct link_peer_info info;
    for (uint32_t rank = 0; rank < group->request.size; rank++) {
        struct reader encoded = get_blob(infos);
        link_peer_info_decode(&encoded, &info);
        struct link_network network = link_network_merge(group->request.network, &encoded);
        if (encoded.failed)
            return FAIL(ERR_REMOTE, "rank %u described itself in a way that cannot be read", rank);
        if (rank == group->request.rank)
            continue;
        give_up_if_dial_failed(info.node);
        struct link_peer *peer = link_peer_find(&info);
        if (!peer)
            return FAIL_MEMORY();
        add_member(group, rank, peer, network);
    }
    return OK;
}

static bool has_reached(const struct link_group *group, const struct link_member *member,
                        enum stage stage) {
    if (!link_network_is_settled(member->peer))
        return false;
    if (stage == PROBED)
        return member->peer->contact.probed;
    return queue_length(&member->pair->hello) >=
           (stage == VIEWED ? LINK_VIEW_AT + link_view_bytes(group->request.size)
                            : LINK_OPENING_BYTES);
}

/* A path to a process of this host takes two descriptors. The answering end cannot otherwise learn
 * that it has none. */
static bool lacks_descriptors(char why[BASE_TEXT_MAX]) {
    int ends[2];
    if (BASE_MAY_OPEN(pipe2(ends, O_CLOEXEC)) != 0) {
        base_format(why, BASE_TEXT_MAX, "this process cannot take its call: %m");
        return true;
    }
    close(ends[0]);
    close(ends[1]);
    return false;
}

static void give_up_if_unheard(struct link_peer *peer, int64_t since, int64_t waited) {
    struct link_session *session = &peer->contact.session;
    int64_t timeout = link_timeout();
    char why[BASE_TEXT_MAX];
    if (session->ever_heard || session->lost[0])
        return;
    /* Unauthenticated connections can take the last descriptors for a moment. */
    bool starved = !session->paths && base_now() - since > DIAL_DUE && lacks_descriptors(why);
    bool is_local = link_peers_share_memory(link_self(), &peer->info);
    if (!starved)
        peer->starved_at = 0;
    else if (!peer->starved_at)
        peer->starved_at = base_now();
    if (starved && base_now() - peer->starved_at > DIAL_DUE) {
        link_session_lose(session, why);
    } else if (peer->probed_at && !session->paths &&
               waited > (is_local ? MIN(LOCAL_PATIENCE, timeout) : timeout)) {
        link_session_lose(session, peer->trouble);
    } else if (waited > timeout + DIALLER_FIRST) {
        link_diagnose_no_call(peer, why);
        link_session_lose(session, why);
    }
}

struct waiting {
    struct link_group *group;
    enum stage stage;
    int64_t since;
    int64_t late_at;                   /* when a rank was last found not to be running */
    const struct link_member *unready; /* the first; and before it, any that never will be */
    bool hopeless;
};

/* A rank that has given up is often not the cause, so one that is lost is named before it. */
static bool is_decided(void *context) {
    struct waiting *waiting = context;
    const struct link_member *late = NULL;
    const struct link_member *failed = NULL;
    EACH_MEMBER (member, waiting->group) {
        if (has_reached(waiting->group, member, VIEWED))
            continue;
        give_up_if_unheard(member->peer, waiting->since, link_member_await(waiting->group, member));
        if (member->peer->contact.liveness.is_late)
            waiting->late_at = base_now();
        if (link_session_of(member)->lost[0] || (!failed && member->pair->peer_stage > LINK_OPEN))
            failed = member;
        if (!late && !has_reached(waiting->group, member, waiting->stage))
            late = member;
    }
    waiting->hopeless = failed;
    waiting->unready = failed ? failed : late;
    return !waiting->unready || waiting->hopeless || is_cancelled(waiting->group);
}

/* A rank that is heard from is waited for, however late it is; its session fails if that stops. */
static result await_members(struct link_group *group, enum stage stage) {
    struct waiting waiting = {.group = group, .stage = stage, .since = base_now()};
    uint32_t rank = group->request.rank;
    char peer[BASE_MESSAGE_MAX / 2];
    for (;;) {
        link_await(is_decided, &waiting, base_now() + setting_number(SETTING_PATIENCE) * SECOND);
        if (!waiting.unready)
            return OK;
        if (is_cancelled(group))
            return FAIL(ERR_USAGE, "rank %u: the communicator was aborted during its init", rank);
        link_group_explain(group, link_rank_of(group, waiting.unready), peer, sizeof peer);
        if (waiting.hopeless)
            return FAIL(ERR_REMOTE, "rank %u cannot connect to %s", rank, peer);
        /* An init that is aborted just as the rendezvous ends has nobody to tell. */
        if (!group->derived && stage != VIEWED &&
            base_now() - MAX(waiting.since, waiting.late_at) >
                OPENING_TIMEOUTS * setting_number(SETTING_TIMEOUT) * SECOND)
            return FAIL(ERR_REMOTE,
                        "rank %u cannot connect to %s; it met the others and went no "
                        "further, so see its log",
                        rank, peer);
        base_warn("rank %u is still waiting, to make a communicator, for %s; %s", rank, peer,
                  lacking[stage]);
    }
}

static bool is_member(const struct link_peer *peer, const void *context) {
    const struct link_group *group = context;
    EACH_MEMBER (member, group) {
        if (member->peer == peer)
            return true;
    }
    return false;
}

static bool has_all_cables(void *context) {
    struct link_group *group = context;
    EACH_MEMBER (member, group) {
        if (!is_cancelled(group) && link_introductions_may_help(member->peer, is_member, group))
            return false;
    }
    return true;
}

/* From the start, so that a rank which fails at any stage can tell the others. */
static result name_pair(struct link_group *group, struct link_member *member) {
    struct link_name name = {group->id, group->request.rank, link_rank_of(group, member)};
    link_lock();
    member->pair = link_pair_find(link_session_of(member), name);
    link_unlock();
    return member->pair ? OK
                        : FAIL(ERR_SYSTEM, "out of memory, or more than %d communicators with %s",
                               LINK_PAIRS_MAX, member->peer->info.host);
}

static result open_pair(struct link_group *group, struct link_member *member) {
    struct link_peer *peer = member->peer;
    uint32_t rank = link_rank_of(group, member);
    if (peer->arena) {
        TRY(link_arena_ring_set(peer->arena, true, member->pair->index, &member->ring_sets[false]));
        link_ring_set_reset(member->ring_sets[false]);
    }

    uint8_t bytes[LINK_OPENING_BYTES];
    struct writer hello = writer_on(bytes, sizeof bytes);
    link_lock();
    member->untried = !peer->trusted && peer->info.node != link_self()->node;
    link_unlock();
    put_u8(&hello, member->untried);
    link_cuda_ipc_offer(group, member, &hello);
    link_lock();
    member->pair->gone = &group->request.gone[rank];
    member->pair->on_oob_msg = group->request.on_oob_msg;
    member->pair->listener = group->request.owner;
    member->pair->forward = link_forward;
    member->pair->group = group;
    link_pair_open(link_session_of(member), member->pair, &hello);
    link_unlock();

    uint8_t *ring;
    if (member->direct || group->request.size > EAGER_RANKS_MAX)
        return OK;
    TRY(link_group_ring(group, rank, LINK_COLLECTIVE_SMALL, false, &ring));
    return link_group_ring(group, rank, LINK_MESSAGE_SMALL, false, &ring);
}

static result take_opening(struct link_group *group, struct link_member *member) {
    uint8_t bytes[LINK_OPENING_BYTES];
    link_lock();
    memcpy(bytes, queue_front(&member->pair->hello), sizeof bytes);
    struct reader opening = reader_on(bytes, sizeof bytes);
    member->untried |= get_u8(&opening);
    member->pair->spread = member->untried;
    link_unlock();
    link_cuda_ipc_take(group, member, &opening);
    if (!member->peer->arena)
        return OK;
    return link_arena_ring_set(member->peer->arena, false, member->pair->peer_index,
                               &member->ring_sets[true]);
}

static result share_view(struct link_group *group) {
    link_lock();
    link_mesh_refresh(link_locked_mesh());
    bool made = link_view_make(group);
    struct writer view = {.bytes = queue_front(&group->view), .used = queue_length(&group->view)};
    EACH_MEMBER (member, group) {
        uint8_t opened = member->ipc_rings[true] != NULL;
        link_pair_add_hello(link_session_of(member), member->pair,
                            &(struct writer){.bytes = &opened, .used = 1});
        if (made)
            link_pair_add_hello(link_session_of(member), member->pair, &view);
    }
    link_unlock();
    return made ? OK : FAIL_MEMORY();
}

static result connect_group(struct link_group *group) {
    link_notify(LINK_CONTROL_THREAD);
    link_notify(LINK_PROGRESS_THREAD);
    EACH_MEMBER (member, group)
        TRY(name_pair(group, member));
    TRY(await_members(group, PROBED));
    /* Processes outside the group may join two of its ranks by cable. */
    link_notify(LINK_CONTROL_THREAD);
    link_await(has_all_cables, group, INT64_MAX);
    link_lock();
    link_mesh_refresh(link_locked_mesh());
    link_unlock();
    EACH_MEMBER (member, group)
        TRY(open_pair(group, member));
    TRY(await_members(group, OPENED));
    EACH_MEMBER (member, group)
        TRY(take_opening(group, member));
    TRY(share_view(group));
    TRY(await_members(group, VIEWED));
    EACH_MEMBER (member, group)
        link_cuda_ipc_settle(member, queue_front(&member->pair->hello)[LINK_OPENING_BYTES]);
    TRY(link_group_check_paths(group));
    link_lock();
    group->joined = true;
    link_unlock();
    link_notify(LINK_PROGRESS_THREAD);
    return OK;
}

static result finish(result outcome, struct link_group **group) {
    if (outcome == OK)
        outcome = connect_group(*group);
    if (outcome != OK && *group) {
        struct base_cause cause;
        (void)base_catch(outcome, &cause);
        link_group_leave(*group, cause.text);
        link_group_free(*group);
        *group = NULL;
    }
    return outcome;
}

result link_group_join(const struct link_request *request, struct link_group **group) {
    uint8_t bytes[BOOTSTRAP_PEER_INFO_MAX];
    struct writer info = writer_on(bytes, sizeof bytes);
    struct bootstrap_roster roster;
    TRY(bootstrap_tell_refusal(request->id, (int)request->rank, link_engine_start()));
    link_lock();
    link_peer_info_encode(link_self(), &info);
    link_unlock();
    link_network_encode(request->network, &info);
    TRY(bootstrap_join(request->id, request->size, request->rank, &info, request->cancel, &roster));

    link_lock();
    *group = link_group_make(request, roster.group);
    result outcome = *group ? add_roster(*group, &roster.peer_infos) : FAIL_MEMORY();
    link_unlock();
    free(roster.storage);
    return finish(outcome, group);
}

result link_group_derive(struct link_group *parent, uint64_t name, const uint32_t *parent_ranks,
                         const struct link_request *request, struct link_group **group) {
    uint64_t lineage[2] = {parent->id, name};
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)lineage, sizeof lineage,
                       NULL, 0);
    link_lock();
    *group = link_group_make(request, digest[0]);
    result outcome = *group ? OK : FAIL_MEMORY();
    for (uint32_t rank = 0; rank < request->size && outcome == OK; rank++) {
        const struct link_member *in_parent = &parent->members[parent_ranks[rank]];
        if (rank != request->rank)
            add_member(*group, rank, in_parent->peer, request->network);
    }
    if (outcome == OK)
        (*group)->derived = true;
    link_unlock();
    return finish(outcome, group);
}
