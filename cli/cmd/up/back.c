/* Going back by the journals: for `braid down`, and for an `up` that was cut short. */
#include "cmd/up/up.h"

json_t *up_going_back(const struct up *up, const char *what, bool user, bool dry) {
    return json_pack("{ss sb sb sb}", "do", what, "user", user, "dry", dry, "force", up->force);
}

static bool review(struct up *up, const char *what, bool user, bool *any) {
    json_t *replies[REMOTE_NODES_MAX];
    bool clear =
        up_ask_all(up, "Reading the journals", !user, up_going_back(up, what, user, true), replies);
    EACH_NODE (node, &up->map) {
        json_t *reply = replies[node->index];
        const char *path;
        json_t *existed;
        *any |= json_object_get(reply, "files") != NULL;
        if (!user) {
            up->files[node->index] = cli_json_keep(json_object());
            up->plans[node->index] = reply;
            up->changes[node->index] = json_object_size(json_object_get(reply, "devices"));
        }
        if (cli_flag_at(reply, "pending") &&
            (!user || !cli_flag_at(up->plans[node->index], "pending")))
            cli_say("%s: an earlier `braid up` was cut short there, or is still at work",
                    node->name);
        json_object_foreach (json_object_get(reply, "files"), path, existed)
            cli_set_text(up->files[node->index], path,
                         json_is_true(existed) ? "restore" : "remove");
        JSON_EACH (edited, up->force ? NULL : json_object_get(reply, "edited"))
            clear =
                CLI_FAIL(false, "%s: %s was edited after `braid up`; keep a copy, and give --force",
                         node->name, cli_printable(json_string_value(edited)));
    }
    return clear;
}

bool up_review(struct up *up, const char *what, bool *any) {
    *any = false;
    return review(up, what, false, any) && review(up, what, true, any);
}

int up_recover(struct up *up, FILE *out, bool *any) {
    json_t *replies[REMOTE_NODES_MAX];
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
    for (int user = 0; user < 2 && status == CLI_OK; user++)
        if (!up_ask_all(up, "Undoing it", !user, up_going_back(up, "recover", user, false),
                        replies))
            status = CLI_FAIL(CLI_FAULT, "not all of it is undone; run `braid down`");
    up->recovered = status == CLI_OK;
    return status;
}
