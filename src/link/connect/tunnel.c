/* A command is a step, a u64 that the opening end has chosen for the tunnel, and then the name of
 * the local socket for an OPEN, or the bytes of a DATA. */
#include "link/connect/tunnel.h"

#include <errno.h>
#include <sodium.h>
#include <unistd.h>

#include "link/state.h"

#define POLL_EVERY (2 * MILLISECOND)

enum step { OPEN, DATA, CLOSE };
enum { PIECE_BYTES = 4096, TUNNELS_MAX = 4 * BOOTSTRAP_RANKS_MAX };

struct tunnel {
    struct tunnel *next;
    uint64_t node, id;
    uint32_t incarnation;
    uint64_t local; /* at the far end, where to connect; else 0 */
    int fd;         /* or -1, until the control thread has connected */
    struct queue inbox;
    bool closed; /* by the other end */
};

/* Under the lock. Only the control thread takes one out. */
static struct tunnel *tunnels;
static uint32_t tunnel_count;

static void say(struct link_contact *contact, enum step step, uint64_t id, const void *bytes,
                size_t size) {
    uint8_t storage[16 + PIECE_BYTES];
    struct writer message = writer_on(storage, sizeof storage);
    put_u8(&message, LINK_SAY_TUNNEL);
    put_u8(&message, (uint8_t)step);
    put_u64(&message, id);
    put_bytes(&message, bytes, size);
    link_session_say(&contact->session, &message);
    link_notify(LINK_PROGRESS_THREAD);
}

static bool add(const struct link_contact *contact, uint64_t id, uint64_t local, int fd) {
    struct tunnel *tunnel = tunnel_count < TUNNELS_MAX ? malloc(sizeof *tunnel) : NULL;
    if (!tunnel)
        return false;
    *tunnel = (struct tunnel){tunnels, contact->node, id, contact->incarnation, local, .fd = fd};
    tunnels = tunnel;
    tunnel_count++;
    link_notify(LINK_CONTROL_THREAD);
    return true;
}

static bool is_beside(const struct link_peer *peer, const struct bootstrap_maker *maker) {
    if (maker->namespace)
        return peer->info.namespace == maker->namespace;
    for (uint32_t i = 0; i < maker->address_count; i++)
        if (fabric_has_address(&peer->info.fabric, &maker->addresses[i]))
            return true;
    return false;
}

/* Any process in the maker's network namespace will do. One that is running is better. */
static struct link_contact *find_far_end(const struct bootstrap_maker *maker) {
    struct link_contact *best = NULL;
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        const struct link_peer *peer = (struct link_peer *)contact;
        if (peer->introduced && peer->info.namespace != link_self()->namespace &&
            contact->session.ever_heard && !contact->session.lost[0] && is_beside(peer, maker) &&
            (!best || !contact->liveness.in_doubt))
            best = contact;
    }
    return best;
}

int link_tunnel_open(const struct bootstrap_maker *maker) {
    int ends[2];
    uint64_t id;
    randombytes_buf(&id, sizeof id);
    base_fork_hold();
    bool made = BASE_MAY_OPEN(
                    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends)) == 0;
    for (int end = 0; end < 2 && made; end++)
        ends[end] = BASE_OWN(ends[end]);
    base_fork_allow();
    if (!made)
        return -1;
    link_lock();
    struct link_contact *contact = find_far_end(maker);
    bool opened = contact && ends[0] >= 0 && ends[1] >= 0 && add(contact, id, 0, ends[0]);
    if (opened)
        say(contact, OPEN, id, &maker->local, sizeof maker->local);
    link_unlock();
    if (opened)
        return ends[1];
    close(ends[0]);
    close(ends[1]);
    return -1;
}

void link_tunnel_receive(struct link_peer *peer, struct reader *message) {
    BASE_ASSERT(link_lock_is_held());
    enum step step = get_u8(message);
    uint64_t id = get_u64(message);
    uint64_t local = step == OPEN ? get_u64(message) : 0;
    struct tunnel *tunnel = tunnels;
    message->failed |= step > CLOSE || (step == OPEN && !local);
    while (tunnel && (tunnel->node != peer->contact.node || tunnel->id != id))
        tunnel = tunnel->next;
    if (message->failed)
        return;
    if (step == OPEN && !tunnel && !add(&peer->contact, id, local, -1))
        say(&peer->contact, CLOSE, id, "", 0);
    if (step == OPEN || !tunnel)
        return;
    bool has_room = queue_length(&tunnel->inbox) < 2 * BOOTSTRAP_MESSAGE_MAX;
    tunnel->closed |=
        step == CLOSE || !has_room || !queue_push(&tunnel->inbox, message->bytes, message->left);
    link_notify(LINK_CONTROL_THREAD);
}

/* With the lock. Returns whether the tunnel stays open. */
static bool carry(struct tunnel *tunnel, struct link_contact *contact) {
    uint8_t piece[PIECE_BYTES];
    struct queue *inbox = &tunnel->inbox;
    if (!tunnel->local)
        (void)link_liveness_await(contact);
    ssize_t count = queue_length(inbox) ? send(tunnel->fd, queue_front(inbox), queue_length(inbox),
                                               MSG_DONTWAIT | MSG_NOSIGNAL)
                                        : 0;
    if (count > 0)
        queue_drop(inbox, (size_t)count);
    if (tunnel->closed && !queue_length(inbox))
        return false;
    while ((count = recv(tunnel->fd, piece, sizeof piece, MSG_DONTWAIT)) > 0)
        say(contact, DATA, tunnel->id, piece, (size_t)count);
    return count < 0 && (errno == EAGAIN || errno == EINTR);
}

static void close_tunnel(struct tunnel *tunnel) {
    struct tunnel **at = &tunnels;
    while (*at != tunnel)
        at = &(*at)->next;
    *at = tunnel->next;
    tunnel_count--;
    if (tunnel->fd >= 0)
        close(tunnel->fd);
    queue_free(&tunnel->inbox);
    free(tunnel);
}

int64_t link_tunnels_tend(int64_t now) {
    link_lock();
    for (struct tunnel *tunnel = tunnels, *next; tunnel; tunnel = next) {
        if (tunnel->fd < 0) {
            link_unlock();
            int fd = bootstrap_connect_local(tunnel->local);
            link_lock();
            tunnel->fd = fd;
        }
        next = tunnel->next;
        struct link_contact *contact = link_mesh_find(link_locked_mesh(), tunnel->node);
        bool stands = contact && contact->incarnation == tunnel->incarnation;
        if (stands && tunnel->fd >= 0 && carry(tunnel, contact))
            continue;
        if (stands)
            say(contact, CLOSE, tunnel->id, "", 0);
        close_tunnel(tunnel);
    }
    bool any = tunnels;
    link_unlock();
    return any ? now + POLL_EVERY : INT64_MAX;
}
