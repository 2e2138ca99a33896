/* Where a node's reply becomes a struct. */
#include "ssh/remote.h"

bool remote_unpack(struct remote *remote, uint32_t index, const json_t *reply,
                   const struct schema *schema, void *value) {
    struct remote_node *node = &remote->nodes[index];
    const char *error = reply ? remote_unpack_reply(schema, reply, value) : NULL;
    if (reply && !error)
        return true;
    if (error && !node->fault)
        remote_fail(remote, node, "%s", error);
    memset(value, 0, schema->size);
    return false;
}
