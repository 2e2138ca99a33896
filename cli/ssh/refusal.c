/* Why a login failed, and what to do about it. ssh's messages are not translated. */
#include "ssh/private.h"

#include <string.h>

enum remote_refusal remote_refusal_in(const char *errors) {
    if (strstr(errors, "Host key verification failed"))
        return strstr(errors, "IDENTIFICATION HAS CHANGED") ? REMOTE_CHANGED_KEY
                                                            : REMOTE_UNKNOWN_KEY;
    if (strstr(errors, "Permission denied (") || strstr(errors, "Too many authentication failures"))
        return REMOTE_DENIED;
    return strstr(errors, "Connection refused") ? REMOTE_NO_SSHD : REMOTE_NO_ANSWER;
}

/* The name as known_hosts has it, which may be another than the host's. */
static const char *name_of_changed_key(const struct remote_node *node) {
    static const char mark[] = "ost key for ";
    const char *at = strstr(node->task.err, mark);
    at = at ? at + strlen(mark) : node->name;
    return cli_quote(cli_printable(cli_format("%.*s", (int)strcspn(at, " "), at)));
}

static const char *cure_for(const struct remote_node *node, enum remote_refusal refusal) {
    const char *host = cli_quote(node->host);
    switch (refusal) {
    case REMOTE_NO_SSHD:
        return "it is on, but sshd does not listen: `sudo systemctl enable --now ssh` there";
    case REMOTE_UNKNOWN_KEY:
        return cli_format("confirm its host key at a terminal, with `ssh %s true`", host);
    case REMOTE_CHANGED_KEY:
        return cli_format("if it was reinstalled, forget its old key with `ssh-keygen -R %s`",
                          name_of_changed_key(node));
    case REMOTE_DENIED:
        return node->known
                   ? "run `braid up` at a terminal, which shares the ssh keys again"
                   : cli_format("check the user and the password, or `ssh-copy-id %s`", host);
    default:
        return NULL;
    }
}

void remote_fail_login(struct remote *remote, struct remote_node *node) {
    const char *complaint = remote_task_complaint(&node->task);
    enum remote_refusal refusal = remote_refusal_in(node->task.err);
    bool needs_answer = refusal == REMOTE_DENIED || refusal == REMOTE_UNKNOWN_KEY;
    if (node->fault)
        return;
    node->refused = needs_answer || refusal == REMOTE_CHANGED_KEY;
    if (!remote->rsh)
        node->cure = cure_for(node, refusal);
    if (refusal == REMOTE_CHANGED_KEY)
        complaint = "it answers with another host key than ssh knows";
    remote_fail(remote, node, "unreachable: %s%s", complaint,
                needs_answer && !remote->rsh && remote->prompts < 0
                    ? " (passwords and new host keys need a terminal)"
                    : "");
}

void remote_fail_ways(struct remote *remote, struct remote_node *node, struct remote_ways ways) {
    enum { SHOWN_MAX = 4 };
    const struct remote_way *main_way = ways.items;
    const struct remote_way *wrong = NULL;
    struct texts others = {0};
    ARRAY_EACH (way, ways) {
        const char *text = remote_way_text(way, node->host);
        if (!way->address && main_way->address)
            main_way = way;
        if (way->wrong_key && !wrong)
            wrong = way;
        if (way->address && !cli_starts_with(text, "fe80:") && others.count < SHOWN_MAX)
            *ARRAY_ADD(others) = text;
    }
    const char *rest =
        others.count ? cli_format(" (also tried: %s)", texts_join(others, ", ")) : "";
    if (node->strangers.count) {
        node->cure = "see that it is on; if that machine replaces it, name the nodes in `braid up "
                     "--hosts`";
        remote_fail(remote, node, "unreachable: %s%s", node->strangers.items->value, rest);
    } else if (wrong) {
        node->cure = "if it was reinstalled, run `braid up` at a terminal to confirm its new key; "
                     "if not, another machine has taken its address";
        remote_fail(remote, node, "unreachable: the machine at %s lacks the host key that %s had",
                    remote_way_text(wrong, node->host), node->name);
    } else {
        node->cure = cure_for(node, remote_refusal_in(main_way->complaint));
        remote_fail(remote, node, "unreachable: %s%s", main_way->complaint, rest);
    }
}
