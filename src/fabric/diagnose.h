/* Why a port of another host cannot be reached, from what this host can see. */
#pragma once

#include "fabric/fabric.h"

#define FABRIC_CONTAINER_CURE "start the container with `--network host`"
#define FABRIC_CONTAINER "in a container with a network of its own; " FABRIC_CONTAINER_CURE

/* How one call ended: with an errno value, or 0 if some other program answered it. */
struct fabric_miss {
    struct fabric_address address;
    int error;
};

/* From the least telling to the most. */
enum fabric_cause {
    FABRIC_NO_ADDRESS,
    FABRIC_NO_ROUTE,
    FABRIC_SILENT,
    FABRIC_NO_CARRIER,
    FABRIC_DIVERTED,
    FABRIC_HELD_BACK,
    FABRIC_IN_A_CONTAINER,
    FABRIC_NO_NEIGHBOUR,
    FABRIC_OWN_ADDRESS,
    FABRIC_DROPPED,
    FABRIC_REJECTED,
    FABRIC_REFUSED,
    FABRIC_STRANGER,
};

/* Writes the most telling cause, and its cure. Under FABRIC_REFUSED and FABRIC_STRANGER the caller
 * knows better what should have listened there, and the text is empty. */
enum fabric_cause fabric_diagnose(const struct fabric *own, const struct fabric_miss *misses,
                                  uint32_t count, uint16_t port, char text[BASE_TEXT_MAX]);
/* Appends how to let a job's port through a firewall, and no more than a job needs. */
void fabric_advise_on_firewall(uint16_t port, char *text, size_t size);
/* Whether a call failed for want of something in this process, and not in the network. */
bool fabric_error_is_local(int error);
