/* One way for ssh to reach a node. All zeros is by its name, just as the user's ssh would go. */
#pragma once

#include "util/array.h"

/* Which host key the far end must have. */
enum remote_trust {
    REMOTE_TRUST_USUAL,    /* whichever the user's configuration accepts */
    REMOTE_TRUST_PINNED,   /* one of those in the file `keys` */
    REMOTE_TRUST_RECORDED, /* one that the user's known_hosts already has for the name */
    REMOTE_TRUST_ASK,      /* the one that the user confirms, which goes to `keys` */
};

struct remote_way {
    const char *address;   /* in place of the name; or NULL */
    uint16_t port;         /* with `address`; or 0 */
    bool direct;           /* past any proxy of the user's configuration */
    bool on_fabric;        /* a change to the fabric may cut it */
    const char *through;   /* the shared connection of the neighbour that leads there; or NULL */
    const char *neighbour; /* and its name */
    enum remote_trust trust;
    const char *keys;
    const char *alias;  /* the name under which the host key is looked up; or NULL */
    const char *socket; /* of its own shared connection; NULL until it is first used */

    /* What came of an attempt. */
    bool tried, wrong_key;
    const char *complaint;
};
struct remote_ways ARRAY_OF(struct remote_way);
