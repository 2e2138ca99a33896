/* Handing out a roster. One that is sent into a cut cable is lost, and its rank then comes by
 * another way. So the roster is kept, and a rank on another host shows that it has it by hanging
 * up. Private to this folder. */
#pragma once

#include "bootstrap/loop.h"

/* Starts as zeros. */
struct bootstrap_parting {
    struct writer roster; /* which owns its bytes */
    struct bootstrap_leaver *leavers;
    uint32_t size;
    uint32_t open; /* connections whose ranks have yet to hang up */
};

/* Ends any earlier one. The caller then fills in `roster`. False if memory has run out. */
bool bootstrap_parting_begin(struct bootstrap_parting *parting, uint32_t size);
/* Takes over the connection, in place of any that the rank had. */
void bootstrap_parting_send(struct bootstrap_parting *parting, uint32_t rank, uint64_t ticket,
                            struct bootstrap_conn *conn);
bool bootstrap_parting_has(const struct bootstrap_parting *parting, uint32_t rank, uint64_t ticket);
/* Lets go of a connection, and returns whether it had it. */
bool bootstrap_parting_lose(struct bootstrap_parting *parting, const struct bootstrap_conn *conn);
void bootstrap_parting_end(struct bootstrap_parting *parting);
