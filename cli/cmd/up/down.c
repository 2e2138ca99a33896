/* `braid down`: every node's journals are read, and found clear, before any is acted on. */
#include "cmd/up/up.h"

static json_t *restoring(const struct up *up, bool user, bool dry) {
    return up_going_back(up, "restore", user, dry);
}

/* Only root can read the network's journal, but anyone can see that there is none. */
static bool gain_root_if_needed(struct up *up) {
    json_t *replies[REMOTE_NODES_MAX];
    struct remote *remote = &up->map.remote;
    return remote_ask_all(remote, "Reading the journals", false, restoring(up, false, true),
                          replies, UP_PATIENCE) ||
           remote_gain_root(remote, true) || up->skip_missing;
}

static bool forget(struct up *up) {
    json_t *replies[REMOTE_NODES_MAX];
    const char *why = remote_cluster_store(NULL);
    return up_ask_all(up, "Forgetting the cluster", false, json_pack("{ss}", "do", "remember"),
                      replies) &&
           (!why || CLI_FAIL(false, "%s", why));
}

static int restore(struct up *up, FILE *out) {
    json_t *replies[REMOTE_NODES_MAX];
    uint32_t missing = remote_count_faults(&up->map.remote);
    /* The keys go last, since a second try may need them. */
    if (!up_ask_all(up, "Restoring the network", true, restoring(up, false, false), replies) ||
        !up_ask_all(up, "Removing the keys", false, restoring(up, true, false), replies))
        return CLI_FAIL(CLI_FAULT, "not every node is restored; run `braid down` again");
    if (missing)
        fputs(
            "The nodes that answered are as `braid up` found them. Run this again for the rest.\n",
            out);
    else
        fputs("Every node is as `braid up` found it.\n", out);
    return missing || forget(up) ? CLI_OK : CLI_FAULT;
}

static int run(struct up *up) {
    struct remote *remote = &up->map.remote;
    FILE *out = up->json ? stderr : stdout;
    bool any = false;
    if (remote_gather(remote, false) != CLI_OK)
        return CLI_FAULT;
    if (remote_count_faults(remote) == remote->count ||
        (remote_count_faults(remote) && !up->skip_missing))
        return CLI_FAIL(CLI_FAULT,
                        "nothing was changed; --skip-missing restores the nodes that answer");
    if (!gain_root_if_needed(up))
        return CLI_FAULT;
    map_survey(&up->map);
    if (!up_check_idle(up) || !up_review(up, "restore", &any))
        return CLI_FAIL(CLI_FAULT, "nothing was changed");
    if (!any) {
        fputs("`braid up` has changed nothing here, so there is nothing to restore.\n", out);
        return up->dry || !remote->remembered || remote_count_faults(remote) || forget(up)
                   ? CLI_OK
                   : CLI_FAULT;
    }
    bool shown = up_show(up, out);
    if (up->dry) {
        fputs("That is what would change.\n", out);
        return CLI_OK;
    }
    int status = shown ? up_confirm(up) : CLI_OK;
    return status == CLI_OK ? restore(up, out) : status;
}

int cli_down(int argc, char **argv) {
    static struct up up;
    if (!up_parse(&up, true, argc, argv))
        return CLI_USAGE;
    int status = run(&up);
    remote_close(&up.map.remote);
    return status == CLI_OK && up.json ? cli_json_print(stdout, up_describe(&up, !up.dry)) : status;
}
