/* `braid up`: look, plan, show, ask, apply, prove, and only then commit. */
#include "cmd/up/up.h"

#include <string.h>

static void compare(const struct map_node *first, const struct map_node *node, const char *what,
                    const char *usual, const char *own) {
    if (strcmp(usual, own) != 0)
        cli_say("the %s differs: %s has %s, and %s has %s; update both alike", what, first->name,
                *usual ? usual : "none", node->name, *own ? own : "none");
}

static bool is_ready(struct up *up, struct map_node *node) {
    const struct map_node *first = up->map.nodes;
    const struct map_node *twice = map_find_double(&up->map, node);
    const char *trouble = node->setup.journal_trouble;
    if (!trouble && !up->no_persist)
        trouble = node->setup.profile_trouble;
    if (twice)
        return CLI_FAIL(false, "%s and %s are the same machine", twice->name, node->name);
    if (trouble)
        return CLI_FAIL(false, "%s: %s", node->name, trouble);
    if (strcmp(first->remote->user, node->remote->user) != 0 && !up->force)
        return CLI_FAIL(
            false,
            "the user is %s on %s, and %s on %s. Launchers expect one name: add it with "
            "`sudo adduser %s`, or give --force",
            first->remote->user, first->name, node->remote->user, node->name, first->remote->user);
    compare(first, node, "system", first->inventory.os, node->inventory.os);
    compare(first, node, "kernel", first->inventory.kernel, node->inventory.kernel);
    compare(first, node, "GPU driver", first->inventory.gpu_driver, node->inventory.gpu_driver);
    if (first->half_count && node->half_count)
        compare(first, node, "NIC's firmware", first->halves->device->firmware,
                node->halves->device->firmware);
    return true;
}

static bool is_cabled(struct map *map) {
    struct map_way ways[REMOTE_NODES_MAX];
    if (map->remote.count < 2)
        return CLI_FAIL(false, "a cluster needs at least two nodes");
    map_find_ways(map, map->nodes, ways);
    EACH_NODE (node, map)
        if (ways[node->index].distance < 0)
            return CLI_FAIL(
                false,
                "no cable leads from %s to %s, even through other nodes. Plug one in, and "
                "reboot a node that shows no fabric port",
                map->nodes[0].name, node->name);
    EACH_HALF (half, map)
        if (half->carrier && !half->segment)
            cli_say("%s: %s has a link but hears none of these nodes, so it stays as it is",
                    half->node->name, half->name);
    return true;
}

static bool read_nodes(struct up *up) {
    map_read_nodes(&up->map);
    return !remote_count_faults(&up->map.remote) && up_check_idle(up) && up_survey(up);
}

static bool look(struct up *up) {
    struct map *map = &up->map;
    bool ready = true;
    EACH_NODE (node, map)
        ready &= is_ready(up, node);
    if (!ready)
        return false;
    map_find_cables(map, true, up->listen_seconds);
    map_draw(map, up->out);
    (void)fflush(up->out);
    map_give_hints(map);
    return !remote_count_faults(&map->remote) && is_cabled(map);
}

static bool apply(struct up *up, bool dry) {
    struct apply_reply replies[REMOTE_NODES_MAX];
    EACH_NODE (node, &up->map) {
        const struct up_change *change = &up->changes[node->index];
        struct apply_request request = {
            .plan = change->plan, .persist = !up->no_persist, .dry = dry};
        if (change->network)
            node->remote->request = remote_request("apply", &apply_request_schema, &request);
    }
    bool well =
        up_ask(up, dry ? "Planning" : "Applying", true, EACH_ITS_OWN, &apply_reply_schema, replies);
    for (uint32_t i = 0; dry && i < up->map.remote.count; i++) {
        up_list(&up->changes[i], replies[i].files, replies[i].actions);
        if (replies[i].stopped)
            cli_say("%s: systemd-networkd is not running, and to start it might disturb the other "
                    "devices. So the addresses are set directly, and netplan's file serves from "
                    "the next boot",
                    up->map.nodes[i].name);
    }
    return well;
}

/* `committed` once the nodes have been told to commit the change, which they can still undo. */
static int undo(struct up *up, bool committed) {
    struct remote *remote = &up->map.remote;
    int signal_number = remote->interruption;
    remote->interruption = 0;
    bool undone = up_tell(up, "Putting everything back", true, BARE_REQUEST("undo"));
    undone &= up_tell(up, "Putting everything back", false, BARE_REQUEST("undo"));
    undone &= up_remember_as_before(up);
    if (!undone)
        cli_say("not every node could be put back; run `braid down`");
    else if (remote_count_faults(remote) && committed)
        cli_say("the other nodes are as they were, but one that was lost this late may have kept "
                "the change; when it is back, run `braid up` again, or `braid down`");
    else if (remote_count_faults(remote))
        cli_say("the other nodes are as they were, and a lost node puts itself back");
    else
        cli_say("%severy node %sis as it was", signal_number ? "interrupted; " : "",
                up->retiring ? "that stays " : "");
    remote->interruption = signal_number;
    return CLI_FAULT;
}

/* A signal would end the agents, and with them the means to undo what some had committed. The
 * network goes last, so that a node which is lost before then puts it back by itself. */
static int commit(struct up *up) {
    sigset_t all;
    sigset_t usual;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &usual);
    int status = CLI_OK;
    if (up->map.remote.interruption || !up_remember(up))
        status = undo(up, false);
    else if (!up_tell(up, "Keeping it", false, BARE_REQUEST("commit")) ||
             !up_tell(up, "Keeping it", true, BARE_REQUEST("commit")))
        status = undo(up, true);
    sigprocmask(SIG_SETMASK, &usual, NULL);
    if (status == CLI_OK)
        up->map.remote.interruption = 0; /* too late */
    return status;
}

static void conclude(struct up *up, bool changed) {
    bool network = false;
    bool lasting = true;
    bool small = false;
    bool new_rights = false;
    EACH_NODE (node, &up->map) {
        bool changes = up->changes[node->index].network;
        network |= changes;
        lasting &= !changes || (!up->no_persist && *node->setup.manager);
        HALVES_OF (half, node)
            small |= half->segment && half->mtu < 9000 && !up->mtu && !map_planned(half);
    }
    fprintf(up->out, "%s Every half carries full-size packets.\n",
            network ? "The fabric is up." : "The network fits the cabling, and is kept as it is.");
    if (!changed && !up->recovered)
        fputs("Nothing was changed.\n", up->out);
    if (!lasting)
        fprintf(up->out, "It lasts until a reboot, since %s.\n",
                up->no_persist ? "--no-persist was given"
                               : "neither netplan nor NetworkManager is there to keep it");
    if (small)
        fputs("Its MTU is small; `braid up --mtu 9000` would raise it.\n", up->out);
    EACH_NODE (node, &up->map) {
        const struct up_change *change = &up->changes[node->index];
        if (change->plan.address)
            fprintf(up->out, "  %s is %s to all nodes\n", node->name, change->plan.address);
        if (change->extras.control)
            fprintf(up->out, "  %s has the control address %s\n", node->name,
                    change->extras.control->address);
        ARRAY_EACH (action, change->actions)
            new_rights |= strstr(action->name, "group docker") != NULL;
        ARRAY_EACH (file, change->files)
            new_rights |= strstr(file->name, "/limits.d/") != NULL;
    }
    if (new_rights)
        fputs("Log in again, to have the new group or limit.\n", up->out);
    up_mention_docker_group(up);
}

bool up_prepare(struct up *up) {
    const char *why = up_plan(up);
    if (why)
        return CLI_FAIL(false, "%s", why);
    return apply(up, true) && up_apply_extras(up, true) && up_share_keys(up, true) &&
           up_list_remembering(up);
}

/* A fault of the fabric does not keep a retired node's keys alive. */
static bool needs_proof(struct up *up) {
    bool network = false;
    EACH_NODE (node, &up->map)
        network |= up->changes[node->index].network;
    return network || !up->retiring;
}

int up_carry_out(struct up *up) {
    (void)fflush(up->out);
    remote_defer_signals(&up->map.remote, SA_RESTART);
    if (!up_share_keys(up, false) || !apply(up, false) || !up_apply_extras(up, false) ||
        !up_settle(up) || (needs_proof(up) && !up_prove(up)))
        return undo(up, false);
    return commit(up);
}

static int run(struct up *up) {
    struct remote *remote = &up->map.remote;
    bool cut_short;
    if (remote_gather(remote, true) != CLI_OK || remote_count_faults(remote) ||
        !remote_gain_root(remote, true) || !read_nodes(up))
        return CLI_FAULT;
    int status = up_recover(up, &cut_short);
    if (status != CLI_OK || (cut_short && up->dry))
        return status;
    if ((cut_short && !read_nodes(up)) || !look(up) || !up_prepare(up))
        return CLI_FAULT;
    bool changes = up_show(up);
    if (up->dry) {
        fputs(changes ? "That is what would change.\n" : "Nothing would change.\n", up->out);
        return CLI_OK;
    }
    status = changes && !up->only_remembers ? up_confirm(up) : CLI_OK;
    if (status != CLI_OK)
        return status;
    if (up_carry_out(up) != CLI_OK)
        return CLI_FAULT;
    up_try_control(up);
    if (changes)
        up_try_logins(up);
    conclude(up, changes);
    return CLI_OK;
}

int cli_up(int argc, char **argv) {
    return up_main(false, argc, argv, run);
}
