/* A call wakes its group, and so does any word from a peer. A replayed graph can tell nobody, but
 * its kernel counts itself in one word as it starts. So all that a sleeping group costs is a load
 * of that word at each tick.
 *
 * Nothing here is a signal that could be missed, and so nothing needs a fence. The word differs for
 * as long as the group has not been woken. And a kernel's stores may be seen in any order, so one
 * sleeper at each tick has its rings looked at too, for a slot that showed after the kernel's end.
 */
#include "link/sleep.h"

/* Longer than the progress thread takes to turn to its longest naps. So the first replay after it
 * waits no longer for a tick than it would for that thread. */
#define IDLE_BEFORE_SLEEP SECOND

struct sleeper {
    const uint32_t *started;
    uint32_t seen;
    struct link_group *group;
};

static struct {
    struct link_group *awake;
    struct sleeper *sleepers; /* with room for every group, so that a tick never allocates */
    uint32_t sleeper_count, capacity, group_count;
    uint32_t checked; /* the sleeper whose rings were looked at last */
} all;

static void list_as_awake(struct link_group *group) {
    group->next_awake = all.awake;
    all.awake = group;
}

bool link_sleep_add(struct link_group *group) {
    if (!RESERVE(all.sleepers, all.capacity, all.group_count + 1))
        return false;
    all.group_count++;
    group->stirred = true;
    list_as_awake(group);
    return true;
}

void link_sleep_remove(struct link_group *group) {
    BASE_ASSERT(!group->asleep);
    all.group_count--;
}

void link_sleep_wake(struct link_group *group) {
    group->stirred = true;
    if (!group->asleep)
        return;
    group->asleep = false;
    struct sleeper *place = &all.sleepers[group->sleeper];
    *place = all.sleepers[--all.sleeper_count];
    place->group->sleeper = group->sleeper;
    list_as_awake(group);
    EACH_MEMBER (member, group) {
        if (member->pair)
            link_pair_wake(member->pair);
    }
}

static void on_wake(void *group) {
    link_sleep_wake(group);
}

static bool are_pairs_idle(const struct link_group *group) {
    EACH_MEMBER (member, group) {
        if (member->pair && !link_pair_is_idle(member->pair))
            return false;
    }
    return true;
}

bool link_sleep_has_call_begun(void) {
    for (const struct link_group *group = all.awake; group; group = group->next_awake)
        if (word_observe(group->request.started) != group->started)
            return true;
    for (uint32_t i = 0; i < all.sleeper_count; i++)
        if (word_observe(all.sleepers[i].started) != all.sleepers[i].seen)
            return true;
    return false;
}

void link_sleep_watch(void) {
    for (uint32_t i = all.sleeper_count; i-- > 0;)
        if (word_observe(all.sleepers[i].started) != all.sleepers[i].seen)
            link_sleep_wake(all.sleepers[i].group);
    if (!all.sleeper_count)
        return;
    all.checked = (all.checked + 1) % all.sleeper_count;
    if (!are_pairs_idle(all.sleepers[all.checked].group))
        link_sleep_wake(all.sleepers[all.checked].group);
}

struct link_group *link_sleep_take_awake(void) {
    struct link_group *list = all.awake;
    all.awake = NULL;
    return list;
}

void link_sleep_put_back(struct link_group *group, bool idle, uint32_t started, int64_t now) {
    if (!idle || group->stirred || started != group->started)
        group->busy_at = now;
    group->stirred = false;
    group->started = started;
    if (now - group->busy_at < IDLE_BEFORE_SLEEP || !are_pairs_idle(group)) {
        list_as_awake(group);
        return;
    }
    group->asleep = true;
    group->sleeper = all.sleeper_count++;
    all.sleepers[group->sleeper] = (struct sleeper){group->request.started, started, group};
    EACH_MEMBER (member, group) {
        if (member->pair)
            link_pair_sleep(member->pair, on_wake, group);
    }
}
