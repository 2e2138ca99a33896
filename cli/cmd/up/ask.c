/* Requests to the nodes' agents. One that fails does not fault its node, which must still undo. */
#include "cmd/up/up.h"

bool up_ask(struct up *up, const char *doing, bool as_root, json_t *request,
            const struct schema *schema, void *replies) {
    struct remote *remote = &up->map.remote;
    bool well = remote_ask(remote, doing, as_root, request, UP_TIMEOUT);
    for (uint32_t i = 0; i < remote->count; i++) {
        const json_t *answer = remote->nodes[i].reply;
        void *reply = (char *)replies + i * schema->size;
        const char *why = answer ? remote_unpack_reply(schema, answer, reply) : NULL;
        if (why || !answer)
            memset(reply, 0, schema->size);
        if (why)
            well = CLI_FAIL(false, "%s: %s", remote->nodes[i].name, why);
    }
    return well && !remote->interruption;
}

bool up_tell(struct up *up, const char *doing, bool as_root, json_t *request) {
    struct nothing replies[REMOTE_NODES_MAX];
    return up_ask(up, doing, as_root, request, &nothing_schema, replies);
}

bool up_survey(struct up *up) {
    return up_ask(up, "Looking at the nodes", false, BARE_REQUEST("survey"), &survey_schema,
                  up->surveys);
}
