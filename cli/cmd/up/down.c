/* `braid down`: every node's journals are read, and found clear, before any is acted on. */
#include "cmd/up/up.h"

/* Only root can read the network's journal, but anyone can see that there is none. */
static bool gain_root_if_needed(struct up *up) {
    struct remote *remote = &up->map.remote;
    json_t *request = REQUEST("roll-back", rollback_request, .wholly = true, .dry = true);
    return remote_ask(remote, "Reading the journals", false, request, UP_TIMEOUT) ||
           remote_gain_root(remote, true) || up->skip_missing;
}

static int restore(struct up *up) {
    uint32_t missing = remote_count_faults(&up->map.remote);
    /* The keys go last, since a second try may need them. */
    if (!up_roll_back(up, true, false, "Restoring the network") ||
        !up_roll_back(up, true, true, "Removing the keys"))
        return CLI_FAIL(CLI_FAULT, "not every node is restored; run `braid down` again");
    if (missing)
        fputs(
            "The nodes that answered are as `braid up` found them. Run this again for the rest.\n",
            up->out);
    else
        fputs("Every node is as `braid up` found it.\n", up->out);
    return missing || up_forget(up) ? CLI_OK : CLI_FAULT;
}

static int run(struct up *up) {
    struct remote *remote = &up->map.remote;
    bool any = false;
    if (remote_gather(remote, false) != CLI_OK)
        return CLI_FAULT;
    if (remote_count_faults(remote) == remote->count ||
        (remote_count_faults(remote) && !up->skip_missing))
        return CLI_FAIL(CLI_FAULT,
                        "nothing was changed; --skip-missing restores the nodes that answer");
    if (!gain_root_if_needed(up))
        return CLI_FAULT;
    map_read_nodes(&up->map);
    if (!up_check_idle(up) || !up_review(up, true, &any))
        return CLI_FAIL(CLI_FAULT, "nothing was changed");
    if (!any) {
        fputs("`braid up` has changed nothing here, so there is nothing to restore.\n", up->out);
        if (up->dry || !remote->remembered || remote_count_faults(remote))
            return CLI_OK;
        return up_forget(up) ? CLI_OK : CLI_FAULT;
    }
    bool shown = up_show(up);
    if (up->dry) {
        fputs("That is what would change.\n", up->out);
        return CLI_OK;
    }
    int status = shown ? up_confirm(up) : CLI_OK;
    return status == CLI_OK ? restore(up) : status;
}

int cli_down(int argc, char **argv) {
    return up_main(true, argc, argv, run);
}
