/* Where a node's reply becomes a struct. */
#include "ssh/remote.h"

bool remote_unpack(struct remote *remote, uint32_t index, const json_t *reply,
                   const struct schema *schema, void *value) {
    struct remote_node *node = &remote->nodes[index];
    const char *error = json_string_value(json_object_get(reply, "error"));
    if (reply && !error) {
        const char *why = schema_unpack(schema, reply, value);
        if (!why)
            return true;
        error = cli_format("in its reply, %s", why);
    }
    if (error && !node->fault)
        remote_fail(remote, node, "%s", error);
    memset(value, 0, schema->size);
    return false;
}
