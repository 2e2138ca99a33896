/* What tells one machine from another, whatever it is called and whichever addresses it has. */
#pragma once

#include "util/schema.h"

/* Machines that were installed from one image may share their host keys, and even their names. The
 * hardware addresses tell those apart. */
SCHEMA(identity,
    TEXT(hostname),
    TEXTS(host_keys), /* sshd's public keys, each as "TYPE BASE64" */
    TEXTS(macs));

struct identity identity_of_this_machine(void);
/* 0 for different machines. Otherwise, the more they have in common, the higher. A machine that
 * was reinstalled has other keys, and so is a different one. */
uint32_t identity_likeness(const struct identity *a, const struct identity *b);
/* Whether they have a network device in common. */
bool identity_shares_hardware(const struct identity *a, const struct identity *b);
