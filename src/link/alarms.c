#include "link/alarms.h"

/* False if it can never ring. */
static bool add(struct link_alarms *alarms, int fd) {
    for (nfds_t i = 0; i < alarms->count; i++)
        if (alarms->fds[i].fd == fd)
            return true;
    if (fd < 0 || alarms->count == LINK_ALARMS_MAX)
        return false;
    alarms->fds[alarms->count++] = (struct pollfd){.fd = fd, .events = POLLIN};
    return true;
}

static bool set_for_path(struct link_alarms *alarms, const struct link_path *path) {
    struct transport_path *transport = path->transport;
    if (add(alarms, transport->fd))
        return !transport->ops->arm || transport->ops->arm(transport, alarms->have_rung);
    /* What is relayed arrives by a neighbour's paths. */
    alarms->miss_slots |= path->chosen && path->traits.tier != LINK_RELAY;
    return true;
}

bool link_alarms_set(struct link_alarms *alarms, int own, const struct link_mesh *mesh,
                     bool is_quiet) {
    bool are_set = true;
    alarms->fds[0] = (struct pollfd){.fd = own, .events = POLLIN};
    alarms->count = 1;
    alarms->miss_slots = false;
    LIST_EACH (contact, mesh->contacts) {
        LIST_EACH (path, contact->session.paths) {
            if (!is_quiet || path->traits.tier <= contact->session.tier)
                are_set &= set_for_path(alarms, path);
        }
    }
    alarms->have_rung = false;
    return are_set;
}

bool link_alarms_await(struct link_alarms *alarms, int64_t length) {
    return alarms->have_rung = base_poll(alarms->fds, alarms->count, length) != 0;
}
