/* Requests to the nodes' agents, and their replies as structs. */
#include "cmd/up/up.h"

#include <string.h>

json_t *up_request(const char *name, const struct schema *schema, const void *value) {
    json_t *request = json_pack("{ss}", "do", name);
    return schema ? schema_pack_into(request, schema, value) : request;
}

static bool take_replies(struct up *up, json_t **answers, const struct schema *schema,
                         char *replies) {
    const struct remote *remote = &up->map.remote;
    bool well = !remote->interruption;
    if (schema)
        memset(replies, 0, remote->count * schema->size);
    for (uint32_t i = 0; i < remote->count; i++) {
        if (!answers[i])
            continue;
        const char *why = schema
                              ? remote_unpack_reply(schema, answers[i], replies + i * schema->size)
                              : json_string_value(json_object_get(answers[i], "error"));
        if (why && schema)
            memset(replies + i * schema->size, 0, schema->size);
        if (why)
            well = CLI_FAIL(false, "%s: %s", remote->nodes[i].name, why);
    }
    return well;
}

bool up_ask(struct up *up, const char *doing, bool as_root, json_t **requests,
            const struct schema *schema, void *replies) {
    json_t *answers[REMOTE_NODES_MAX];
    bool answered = remote_ask(&up->map.remote, doing, as_root, requests, answers, UP_TIMEOUT);
    return take_replies(up, answers, schema, replies) && answered;
}

bool up_ask_all(struct up *up, const char *doing, bool as_root, json_t *request,
                const struct schema *schema, void *replies) {
    json_t *answers[REMOTE_NODES_MAX];
    bool answered = remote_ask_all(&up->map.remote, doing, as_root, request, answers, UP_TIMEOUT);
    return take_replies(up, answers, schema, replies) && answered;
}
