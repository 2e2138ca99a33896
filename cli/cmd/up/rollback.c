/* Going back by the journals: for `braid down`, and for an `up` that was cut short. */
#include "cmd/up/up.h"

bool up_roll_back(struct up *up, bool wholly, bool user, const char *doing) {
    return up_tell(
        up, doing, !user,
        REQUEST("roll-back", rollback_request, .wholly = wholly, .user = user, .force = up->force));
}

/* `cut_short` marks the nodes that have been named for it. */
static bool review(struct up *up, bool wholly, bool user, bool *cut_short, bool *any) {
    struct rollback_reply replies[REMOTE_NODES_MAX];
    json_t *request =
        REQUEST("roll-back", rollback_request, .wholly = wholly, .user = user, .dry = true);
    bool clear =
        up_ask(up, "Reading the journals", !user, request, &rollback_reply_schema, replies);
    EACH_NODE (node, &up->map) {
        const struct rollback_reply *reply = &replies[node->index];
        struct up_change *change = &up->changes[node->index];
        *any |= reply->needed;
        if (!user)
            *change =
                (struct up_change){.plan.devices = reply->devices,
                                   .device_schema = reply->needed ? &saved_device_schema : NULL,
                                   .network = reply->devices.count};
        if (reply->pending && !cut_short[node->index])
            cli_say("%s: an earlier `braid up` was cut short there, or is still at work",
                    node->name);
        cut_short[node->index] = reply->pending;
        up_list(change, reply->files, reply->actions);
        ARRAY_EACH (path, reply->edited)
            if (!up->force)
                clear = CLI_FAIL(
                    false, "%s: %s was edited after `braid up`; keep a copy, and give --force",
                    node->name, cli_printable(*path));
    }
    return clear;
}

bool up_review(struct up *up, bool wholly, bool *any) {
    bool cut_short[REMOTE_NODES_MAX] = {0};
    *any = false;
    return review(up, wholly, false, cut_short, any) && review(up, wholly, true, cut_short, any);
}

int up_recover(struct up *up, bool *any) {
    if (!up_review(up, false, any))
        return CLI_FAIL(CLI_FAULT, "nothing was changed");
    if (!*any)
        return CLI_OK;
    (void)up_show(up);
    if (up->dry) {
        fputs("That would be undone first, and the plan made afterwards.\n", up->out);
        return CLI_OK;
    }
    fputs("That must be undone before a plan can be made.\n", up->out);
    int status = up_confirm(up);
    if (status != CLI_OK)
        return status;
    up->recovered =
        up_roll_back(up, false, false, "Undoing it") && up_roll_back(up, false, true, "Undoing it");
    return up->recovered ? CLI_OK
                         : CLI_FAIL(CLI_FAULT, "not all of it is undone; run `braid down`");
}
