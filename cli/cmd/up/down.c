/* `braid down`: every node's journals are read, and found clear, before any is acted on. */
#include "cmd/up/up.h"

#include <string.h>

/* Only root can read the network's journal, but anyone can see that there is none. */
static bool gain_root_if_needed(struct up *up) {
    struct remote *remote = &up->map.remote;
    json_t *request = REQUEST("roll-back", rollback_request, .wholly = true, .dry = true);
    return remote_ask(remote, "Reading the journals", false, request, UP_TIMEOUT) ||
           remote_gain_root(remote, true) || up->skip_missing;
}

/* The device by which the node is reached, if it is to lose that address; or NULL. */
static const char *device_to_be_cut(struct up *up, struct map_node *node) {
    const char *session = up->surveys[node->index].session;
    const struct control_plan *control = up_last_extras(node)->control;
    if (control && strcmp(session, control->address) == 0)
        return CONTROL_DEVICE;
    HALVES_OF (half, node) {
        const struct device_state *state = up_state_of(up, half);
        if (!state || !inventory_has_address(half->device, session))
            continue;
        /* NetworkManager takes even the link-local address from a port that loses its profile. */
        bool kept = strchr(session, ':') ? strcmp(node->setup.manager, "NetworkManager") != 0
                                         : up_keeps_address(state, session);
        if (!kept || !state->up)
            return half->name;
    }
    return NULL;
}

static bool check_sessions(struct up *up) {
    const char *hosts = "";
    bool clear = true;
    EACH_NODE (node, &up->map) {
        const char *device = device_to_be_cut(up, node);
        const char *management = node->inventory.management;
        hosts = cli_join(hosts, ",", device && *management ? management : node->remote->host);
        if (device)
            clear = CLI_FAIL(false, "%s is reached at %s, on %s, which would lose that address",
                             node->name, cli_printable(up->surveys[node->index].session), device);
    }
    return clear ||
           CLI_FAIL(false, "name the nodes by their management addresses: braid down --hosts %s",
                    hosts);
}

/* As when the owner has renamed Braid's file, or copied from it. */
static void name_strays(struct up *up) {
    EACH_HALF (half, &up->map) {
        const struct device_state *planned = map_planned(half);
        const struct device_state *found = up_state_of(up, half);
        if (!planned || !found || !planned->addresses.count ||
            ARRAY_FIND(found->addresses, planned->addresses.items[0]))
            continue;
        ARRAY_EACH (profile, half->node->setup.profiles)
            if (ARRAY_FIND(profile->addresses, planned->addresses.items[0]) &&
                !ARRAY_FIND(up->changes[half->node->index].files, profile->file))
                cli_say("%s: %s, which `braid up` did not write, gives %s the address %s again at "
                        "boot; take it out there",
                        half->node->name, cli_printable(profile->file), half->name,
                        planned->addresses.items[0]);
    }
}

/* The keys go last, since a second try may need them. */
static bool restore(struct up *up) {
    return (up_roll_back(up, true, false, "Restoring the network") &&
            up_roll_back(up, true, true, "Removing the keys")) ||
           CLI_FAIL(false, "not every node is restored; run `braid down` again");
}

static void conclude(struct up *up, uint32_t missing) {
    if (missing < up->map.remote.count)
        fputs(missing ? "The nodes that answered are as `braid up` found them. Run this again for "
                        "the rest.\n"
              : up->rest ? "The nodes that were named are as `braid up` found them.\n"
                         : "Every node is as `braid up` found it.\n",
              up->out);
    if (!up->rest)
        return;
    const char *names = "";
    REMOTE_EACH (node, &up->rest->map.remote)
        names = cli_join(names, ", ", node->name);
    fprintf(up->out, "The cluster is now %s, with a new cluster key.\n", names);
    REMOTE_EACH (node, &up->rest->map.remote)
        if (node->fault)
            cli_say("%s still takes the old keys; run `braid up` when it is back", node->name);
}

/* The rest come after, so that their keys are written last where the nodes share a home folder. */
static int carry_out(struct up *up) {
    uint32_t missing = remote_count_faults(&up->map.remote);
    bool restored = restore(up);
    if (up->rest && up_carry_out(up->rest) != CLI_OK)
        return CLI_FAIL(CLI_FAULT, "the nodes that stay still take the old keys; run `braid up "
                                   "--hosts` with their names");
    if (!restored || !up_forget(up, missing))
        return CLI_FAULT;
    conclude(up, missing);
    return CLI_OK;
}

static int review(struct up *up, struct up *rest) {
    struct remote *remote = &up->map.remote;
    bool any = false;
    if (!gain_root_if_needed(up))
        return CLI_FAULT;
    map_read_nodes(&up->map);
    if (!up_check_idle(up) || !up_review(up, true, &any) || !up_survey(up) || !check_sessions(up) ||
        !up_find_rest(up, rest) || (rest->retiring && !up_plan_rest(up, rest)))
        return CLI_FAIL(CLI_FAULT, "nothing was changed");
    up->rest = rest->retiring ? rest : NULL;
    if (remote_count_faults(remote) == remote->count && !up->rest)
        return CLI_FAIL(CLI_FAULT, "no node answers, so nothing was changed");
    if (!any && !up->rest) {
        fputs("`braid up` has changed nothing here, so there is nothing to restore.\n", up->out);
        if (up->dry || !remote->remembered)
            return CLI_OK;
        return up_forget(up, remote_count_faults(remote)) ? CLI_OK : CLI_FAULT;
    }
    up_list_forgetting(up);
    bool shown = up_show(up);
    if (up->rest) {
        fputs("These nodes stay a cluster, and stop taking the keys of the others:\n", up->out);
        shown |= up_show(rest);
    }
    (void)fflush(up->out);
    name_strays(up);
    if (up->dry) {
        fputs("That is what would change.\n", up->out);
        return CLI_OK;
    }
    int status = shown ? up_confirm(up) : CLI_OK;
    return status == CLI_OK ? carry_out(up) : status;
}

static int run(struct up *up) {
    static struct up rest;
    struct remote *remote = &up->map.remote;
    if (remote_gather(remote, false) != CLI_OK)
        return CLI_FAULT;
    if (remote_count_faults(remote) && !up->skip_missing)
        return CLI_FAIL(CLI_FAULT, "nothing was changed; --skip-missing restores the nodes that "
                                   "answer, and retires the others");
    rest.out = up->out;
    rest.force = up->force;
    rest.dry = up->dry;
    int status = review(up, &rest);
    remote_close(&rest.map.remote);
    if (rest.map.remote.interruption)
        remote->interruption = rest.map.remote.interruption;
    return status;
}

int cli_down(int argc, char **argv) {
    return up_main(true, argc, argv, run);
}
