/* Requests to the nodes' agents. One that fails does not fault its node, which must still undo. */
#include "cmd/up/up.h"

bool up_ask(struct up *up, const char *doing, bool as_root, json_t **requests,
            const struct schema *schema, void *replies) {
    struct remote *remote = &up->map.remote;
    json_t *answers[REMOTE_NODES_MAX];
    bool well = remote_ask(remote, doing, as_root, requests, answers, UP_TIMEOUT);
    for (uint32_t i = 0; i < remote->count; i++) {
        void *reply = (char *)replies + i * schema->size;
        const char *why = answers[i] ? remote_unpack_reply(schema, answers[i], reply) : NULL;
        if (why || !answers[i])
            memset(reply, 0, schema->size);
        if (why)
            well = CLI_FAIL(false, "%s: %s", remote->nodes[i].name, why);
    }
    return well && !remote->interruption;
}

bool up_tell(struct up *up, const char *doing, bool as_root, json_t *request) {
    struct nothing replies[REMOTE_NODES_MAX];
    return up_ask(up, doing, as_root, remote_to_all(&up->map.remote, request), &nothing_schema,
                  replies);
}
