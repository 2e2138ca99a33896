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

/* For GLIBC_TUNABLES. malloc counts what lies in a thread's cache as in use, and that takes tens of
 * thousands of rounds to fill. */
#define ABANDON_TUNABLES "glibc.malloc.tcache_count=0"

/* Every rank calls it, and there must be three or more. Fails unless the process then holds what it
 * held before: pairs, rings, heap, descriptors and threads. Prints the figures to `report`. */
void abandon_often(const struct rank *self, enum abandon_kind kind, int rounds, char *report,
                   size_t size);
