/* Which groups are awake. One that has been idle for a second sleeps: it gets no ticks, and its
 * pairs are not polled. Private to this layer, and all under the lock. */
#pragma once

#include "link/group.h"

/* For a new group, which is awake. False if memory has run out. */
bool link_sleep_add(struct link_group *group);
void link_sleep_wake(struct link_group *group);
/* At each tick. Wakes the groups whose executors have begun work that no call has announced. */
void link_sleep_watch(void);
/* On any group, asleep or not, since its last tick. */
bool link_sleep_has_call_begun(void);

/* Hands over the groups that are awake, linked by `next_awake`. Each must then be passed to one of
 * the other two. */
struct link_group *link_sleep_take_awake(void);
/* `idle` says that the group has no use for ticks at present. `started` is its executor's
 * word, as it was before that was asked. */
void link_sleep_put_back(struct link_group *group, bool idle, uint32_t started, int64_t now);
void link_sleep_remove(struct link_group *group);
