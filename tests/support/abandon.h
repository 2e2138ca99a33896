/* Communicators that are given up half made, again and again. The ranks meet only through their
 * communicator, so they may be on a lab's nodes. */
#pragma once

#include "support/rank.h"

enum abandon_kind {
    ABANDON_SPLIT,  /* one rank aborts the parent during a split */
    ABANDON_REVOKE, /* likewise, once the parent has been revoked */
    ABANDON_SHRINK, /* from here on one rank aborts the child, and any parent lives on */
    ABANDON_GROW,
    ABANDON_INIT,
};

/* Every rank calls it, and there must be three or more. Fails unless the process then holds what it
 * held before: rings, heap, descriptors and threads. Prints the figures to `report`. */
void abandon_often(const struct rank *self, enum abandon_kind kind, int rounds, char *report,
                   size_t size);
