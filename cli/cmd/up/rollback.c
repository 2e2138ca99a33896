/* Going back by the journals: for `braid down`, and for an `up` that was cut short. */
#include "cmd/up/up.h"

json_t *up_rollback_request(const struct up *up, const char *what, bool user, bool dry) {
    struct rollback_request request = {.user = user, .dry = dry, .force = up->force};
    return up_request(what, &rollback_request_schema, &request);
}

bool up_roll_back(struct up *up, const char *what, bool user, const char *doing) {
    return up_ask_all(up, doing, !user, up_rollback_request(up, what, user, false), NULL, NULL);
}

/* `cut_short` marks the nodes that have been named for it. */
static bool review(struct up *up, const char *what, bool user, bool *cut_short, bool *any) {
    struct rollback_reply replies[REMOTE_NODES_MAX];
    bool clear =
        up_ask_all(up, "Reading the journals", !user, up_rollback_request(up, what, user, true),
                   &rollback_reply_schema, replies);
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
        ARRAY_EACH (file, reply->files)
            *ARRAY_PUT(change->files, file->name) = *file;
        ARRAY_EACH (path, reply->edited)
            if (!up->force)
                clear = CLI_FAIL(
                    false, "%s: %s was edited after `braid up`; keep a copy, and give --force",
                    node->name, cli_printable(*path));
    }
    return clear;
}

bool up_review(struct up *up, const char *what, bool *any) {
    bool cut_short[REMOTE_NODES_MAX] = {0};
    *any = false;
    return review(up, what, false, cut_short, any) && review(up, what, true, cut_short, any);
}

int up_recover(struct up *up, FILE *out, bool *any) {
    if (!up_review(up, "recover", any))
        return CLI_FAIL(CLI_FAULT, "nothing was changed");
    if (!*any)
        return CLI_OK;
    (void)up_show(up, out);
    if (up->dry) {
        fputs("That would be undone first, and the plan made afterwards.\n", out);
        return CLI_OK;
    }
    fputs("That must be undone before a plan can be made.\n", out);
    int status = up_confirm(up);
    if (status != CLI_OK)
        return status;
    up->recovered = up_roll_back(up, "recover", false, "Undoing it") &&
                    up_roll_back(up, "recover", true, "Undoing it");
    return up->recovered ? CLI_OK
                         : CLI_FAIL(CLI_FAULT, "not all of it is undone; run `braid down`");
}
