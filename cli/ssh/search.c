/* Finds a way to each remembered node, for all of them at once.
 *
 * A node's ways are tried in order, and the next starts when those before it have failed or had
 * their head start, so that a dead address costs no timeout. Each attempt is a login that asks no
 * question. The first to meet the right host key wins, even if it then needs a password. A node
 * that has been reached gives its neighbours more ways, and nodes that the command has no other use
 * for are logged in to for that. */
#include "ssh/private.h"

#include <string.h>
#include <unistd.h>

#define FIRST_HEAD_START SECOND
#define HEAD_START (SECOND / 2)
#define PATIENT_HEAD_START (3 * SECOND) /* a job keeps its way for days */
#define ATTEMPT_PATIENCE (45 * SECOND)
enum { NEIGHBOURS_MAX = 2 }; /* through which one node is sought */

struct attempt {
    struct remote_process process;
    struct remote_search *search;
    uint32_t way;
    int64_t deadline;
};

struct race {
    struct remote *remote;
    const struct cluster_node *self;
    struct ARRAY_OF(struct remote_search) searches;
    struct attempt attempts[REMOTE_NODES_MAX];
};

static const struct cluster_node *find_self(const struct cluster *cluster) {
    struct identity own = identity_of_this_machine();
    const struct cluster_node *self = cluster_find(cluster, &own);
    ARRAY_EACH (entry, cluster->nodes)
        if (!self && identity_shares_hardware(&entry->identity, &own))
            self = entry; /* with new host keys */
    return self;
}

static void activate(struct race *race, struct remote_search *search) {
    search->active = true;
    remote_ways_list(race->remote, search, race->self);
}

static bool is_sought(const struct remote_node *node) {
    return node->known && !node->local && !node->logged_in && !node->fault && !node->way.alias;
}

static void list_searches(struct race *race) {
    struct remote *remote = race->remote;
    ARRAY_EACH (entry, remote->cluster.nodes) {
        struct remote_search bystander = {.entry = entry, .host = entry->host};
        bool is_listed = false;
        REMOTE_EACH (node, remote) {
            if (node->known != entry)
                continue;
            if (is_sought(node))
                *ARRAY_ADD(race->searches) =
                    (struct remote_search){.entry = entry, .node = node, .host = node->host};
            else if (node->logged_in && !node->fault)
                bystander.socket = node->way.socket;
            is_listed |= is_sought(node) || node->fault;
        }
        bystander.found = bystander.socket;
        if (!is_listed)
            *ARRAY_ADD(race->searches) = bystander;
    }
    ARRAY_EACH (search, race->searches)
        if (search->node)
            activate(race, search);
}

static bool is_open(const struct remote_search *search) {
    return search->active && !search->found;
}

static struct remote_way *next_way(const struct remote_search *search) {
    ARRAY_EACH (way, search->ways)
        if (!way->tried)
            return way;
    return NULL;
}

/* Returns whether that gave it a way, or started another search. */
static bool ask_neighbours(struct race *race, struct remote_search *search) {
    uint32_t before = search->ways.count;
    uint32_t count = 0;
    bool started = false;
    ARRAY_EACH (other, race->searches)
        if (other->socket && remote_ways_lead(other->entry, search->entry, race->self) &&
            count++ < NEIGHBOURS_MAX)
            remote_ways_through(search, other, race->self);
    ARRAY_EACH (other, race->searches) {
        if (other->found || !remote_ways_lead(other->entry, search->entry, race->self) ||
            count++ >= NEIGHBOURS_MAX || other->active)
            continue;
        activate(race, other);
        started = true;
    }
    return started || search->ways.count > before;
}

/* sshd may have a key that is not in /etc/ssh, or the user may have confirmed a new one. This comes
 * last, since the name may just as well mean another of the user's machines. */
static void fall_back_on_recorded_key(struct remote_search *search) {
    bool is_due = false;
    ARRAY_EACH (way, search->ways)
        if (!way->address)
            is_due = way->trust == REMOTE_TRUST_PINNED && way->wrong_key;
    if (is_due && search->node && !search->running)
        *ARRAY_ADD(search->ways) = (struct remote_way){.trust = REMOTE_TRUST_RECORDED};
}

static void start(struct race *race, struct remote_search *search, struct remote_way *way,
                  struct attempt *attempt) {
    uint16_t port = search->node ? search->node->port : (uint16_t)search->entry->port;
    bool is_first = way == search->ways.items;
    way->tried = true;
    way->complaint = "it did not answer in time";
    *attempt = (struct attempt){.search = search,
                                .way = (uint32_t)(way - search->ways.items),
                                .deadline = base_now() + ATTEMPT_PATIENCE};
    if (!remote_attempt(race->remote, search->host, port, way, &attempt->process)) {
        way->complaint = cli_format("cannot start a process: %m; see `ulimit -n` and `ulimit -u`");
        return;
    }
    search->running++;
    search->next_at = base_now() + (is_first ? FIRST_HEAD_START : HEAD_START);
    if (is_first && race->remote->patient)
        search->next_at = base_now() + PATIENT_HEAD_START;
}

/* Returns whether anything was done. */
static bool start_due(struct race *race) {
    struct attempt *attempt = race->attempts;
    bool any = false;
    ARRAY_EACH (search, race->searches) {
        if (!is_open(search) || (search->running && base_now() < search->next_at))
            continue;
        while (attempt < race->attempts + COUNT_OF(race->attempts) && attempt->process.pid)
            attempt++;
        if (!next_way(search) && ask_neighbours(race, search))
            any = true;
        else if (!next_way(search))
            fall_back_on_recorded_key(search);
        struct remote_way *way = next_way(search);
        if (way && attempt < race->attempts + COUNT_OF(race->attempts)) {
            start(race, search, way, attempt);
            any = true;
        }
    }
    return any;
}

/* No login follows to tell apart machines with one host key, so only the fabric's addresses, which
 * are not leased, can stand in for the way that won. */
static void keep_spares(struct race *race, struct remote_search *search) {
    struct remote_node *node = search->node;
    node->spares = (struct remote_ways){0};
    ARRAY_EACH (way, search->ways) {
        if (!way->on_fabric || way->socket == node->way.socket || strchr(way->address, '%'))
            continue;
        remote_give_socket(race->remote, way);
        *ARRAY_ADD(node->spares) = *way;
    }
}

void remote_change_way(struct remote_node *node) {
    struct remote_way *spares = node->spares.items;
    struct remote_way failed = node->way;
    if (!node->spares.count)
        return;
    node->way = spares[0];
    memmove(spares, spares + 1, (node->spares.count - 1) * sizeof *spares);
    spares[node->spares.count - 1] = failed;
}

static void win(struct race *race, struct remote_search *search, const struct remote_way *way) {
    const struct remote_way *first = search->ways.items;
    struct remote_node *node = search->node;
    search->found = true;
    search->socket = access(way->socket, F_OK) == 0 ? way->socket : NULL;
    if (!node)
        return;
    node->way = *way;
    node->detour = NULL;
    keep_spares(race, search);
    if (way != first && way->on_fabric)
        node->detour = cli_format("over the fabric, at %s", remote_way_text(way, node->host));
    else if (first->wrong_key && way->address)
        node->detour = cli_format("at %s, since its name leads to another machine", way->address);
}

static void judge(struct race *race, struct attempt *attempt) {
    struct remote_search *search = attempt->search;
    struct remote_way *way = &search->ways.items[attempt->way];
    enum remote_refusal refusal = remote_refusal_in(remote_errors_of(&attempt->process));
    bool may_confirm = refusal == REMOTE_UNKNOWN_KEY && way->trust == REMOTE_TRUST_USUAL;
    if (attempt->process.status == 0 ||
        (search->node && (refusal == REMOTE_DENIED || may_confirm))) {
        win(race, search, way);
        return;
    }
    way->complaint = remote_complaint(&attempt->process);
    way->wrong_key = refusal == REMOTE_UNKNOWN_KEY || refusal == REMOTE_CHANGED_KEY;
}

static void end(struct attempt *attempt) {
    attempt->search->running--;
    (void)remote_reap(&attempt->process, 0);
}

/* Returns whether any attempt was running. */
static bool await_attempts(struct race *race) {
    struct remote_process *processes[COUNT_OF(race->attempts)];
    uint32_t count = 0;
    for (struct attempt *attempt = race->attempts;
         attempt < race->attempts + COUNT_OF(race->attempts); attempt++)
        if (attempt->process.pid)
            processes[count++] = &attempt->process;
    if (count)
        remote_poll(processes, count, -1, 20);
    for (struct attempt *attempt = race->attempts;
         attempt < race->attempts + COUNT_OF(race->attempts); attempt++) {
        if (!attempt->process.pid)
            continue;
        if (!attempt->search->found && attempt->process.status >= 0)
            judge(race, attempt);
        if (attempt->search->found || attempt->process.status >= 0 ||
            base_now() > attempt->deadline)
            end(attempt);
    }
    return count;
}

/* Returns how many of the command's nodes are left. */
static uint32_t show_progress(const struct race *race, uint32_t shown) {
    char names[40] = "";
    uint32_t count = 0;
    ARRAY_EACH (search, race->searches)
        if (search->node && !search->found)
            base_append(names, sizeof names, "%s%s", count++ ? ", " : "", search->node->name);
    if (count != shown)
        remote_show_progress("Logging in", names, count);
    return count;
}

/* Only `up` asks, since only it can tell the other nodes of the new key. */
static bool offer_new_key(struct remote *remote, const struct remote_search *search) {
    struct remote_node *node = search->node;
    if (!remote->enrolling || remote->prompts < 0)
        return false;
    ARRAY_EACH (way, search->ways) {
        if (!way->wrong_key || way->trust != REMOTE_TRUST_PINNED ||
            ARRAY_FIND(node->strangers, remote_way_text(way, node->host)))
            continue;
        cli_say("the machine at %s lacks the host key that %s had. Answer yes only if %s was "
                "reinstalled or given new keys; `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` "
                "there shows the fingerprint",
                remote_way_text(way, node->host), node->name, node->name);
        node->way = *way;
        node->way.trust = REMOTE_TRUST_ASK;
        node->way.keys = cli_format("%s/%u.keys", remote->folder, remote->files_made++);
        node->way.alias = node->name;
        return true;
    }
    return false;
}

void remote_search_ways(struct remote *remote) {
    bool any = false;
    REMOTE_EACH (node, remote)
        any |= is_sought(node);
    if (!any || remote->rsh)
        return;
    struct race *race = cli_new(1, sizeof *race);
    race->remote = remote;
    race->self = find_self(&remote->cluster);
    list_searches(race);
    for (uint32_t left = show_progress(race, 0); left && !remote->interruption;) {
        bool started = start_due(race);
        if (!await_attempts(race) && !started)
            break;
        left = show_progress(race, left);
    }
    remote_show_progress("Logging in", "", 0);
    for (struct attempt *attempt = race->attempts;
         attempt < race->attempts + COUNT_OF(race->attempts); attempt++)
        if (attempt->process.pid)
            end(attempt);
    ARRAY_EACH (search, race->searches)
        if (search->node && !search->found && !remote->interruption &&
            !offer_new_key(remote, search))
            remote_fail_ways(remote, search->node, search->ways);
}
