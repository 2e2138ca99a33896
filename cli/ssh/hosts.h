/* What the readers of lists of hosts share. A function that can fail returns NULL, or why. */
#pragma once

#include "ssh/remote.h"

#define BLANKS " \t"

struct host_entry {
    const char *host, *user;
    uint64_t slots, port; /* 0 if not given */
};

/* hosts.c */

/* Splits [USER@]HOST[:NUMBER]. `number` is NULL if there is none. */
const char *hosts_split(const char *text, const char **host, const char **number);
const char *hosts_take_slots(const char *text, struct host_entry *entry);
const char *hosts_take_port(const char *text, struct host_entry *entry);
const char *hosts_enter(struct remote *remote, const struct host_entry *entry);

/* ranges.c */

/* Adds the names that "spark[1-3,7]", as Slurm has it, or Ansible's "spark[01:03]" stands for. */
const char *hosts_expand(const char *pattern, struct texts *names);
/* At any of the separators that is outside brackets. */
struct texts hosts_split_list(const char *list, const char *separators);

/* ansible.c */

bool hosts_is_inventory(struct texts lines);
/* Takes the hosts of a group, which may be NULL if one has them all. */
const char *hosts_read_inventory(struct remote *remote, const char *path, struct texts lines,
                                 const char *group);
