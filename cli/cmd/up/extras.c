/* What `braid up` gives a node beside its fabric's addresses: the halves' settings, the control
 * address, and the cures for what the doctor would find. */
#include "cmd/up/up.h"

#include <string.h>
#include <unistd.h>

const struct extras *up_last_extras(const struct map_node *node) {
    static const struct extras none;
    return node->setup.extras ? node->setup.extras : &none;
}

/* A node that joins is given what the others were. */
static struct texts declined(struct up *up) {
    struct texts names = {0};
    if (up->without)
        return *up->without;
    EACH_NODE (node, &up->map)
        ARRAY_EACH (name, up_last_extras(node)->declined)
            if (!up->docker_group || strcmp(*name, "docker") != 0)
                (void)ARRAY_PUT(names, *name);
    return names;
}

/* Each of these leaves the nodes with no more than they had. */
static bool offers_nothing(const struct up *up) {
    return up->no_persist || up->retiring;
}

bool up_wants_control(struct up *up) {
    struct texts without = declined(up);
    uint32_t count = 0;
    bool had = false;
    EACH_NODE (node, &up->map) {
        if (!up->surveys[node->index].systemd)
            return false;
        had |= up_last_extras(node)->control != NULL;
        count++;
    }
    return count > 1 && !ARRAY_FIND(without, "control") && (had || !offers_nothing(up));
}

/* That group is as good as root, so it takes a person who has seen the plan, or its own option. A
 * script's yes keeps a member in it, and never puts back one that an administrator has removed. */
static bool withholds_docker_group(const struct up *up, const struct map_node *node) {
    bool is_asked = !up->yes && !offers_nothing(up) && isatty(STDIN_FILENO);
    return !up->docker_group && !is_asked &&
           strcmp(up->surveys[node->index].in_docker_group, "no") == 0;
}

void up_mention_docker_group(struct up *up) {
    struct texts without = declined(up);
    const char *names = "";
    EACH_NODE (node, &up->map)
        if (up->surveys[node->index].systemd && withholds_docker_group(up, node))
            names = cli_join(names, ", ", node->name);
    if (*names && !offers_nothing(up) && !ARRAY_FIND(without, "docker"))
        fprintf(up->out,
                "You are not in the group docker on %s. It is as good as root, and `braid up "
                "--docker-group` adds you.\n",
                names);
}

static struct texts choose_cures(struct up *up, const struct map_node *node) {
    const struct survey *survey = &up->surveys[node->index];
    struct texts had = up_last_extras(node)->cures;
    struct texts without = declined(up);
    struct texts cures = {0};
    ARRAY_EACH (cure, UP_CURES) {
        if (strcmp(*cure, "docker") == 0 && withholds_docker_group(up, node))
            continue;
        bool needed = survey->systemd && !offers_nothing(up) &&
                      (survey->memlock_limited || strcmp(*cure, "memlock") != 0);
        if ((needed || ARRAY_FIND(had, *cure)) && !ARRAY_FIND(without, *cure))
            *ARRAY_ADD(cures) = *cure;
    }
    return cures;
}

static void want(struct extras *extras, const struct map_half *half, const char *name,
                 const char *value) {
    ARRAY_PUT(extras->sysctls, cli_format("%s/%s", half->name, name))->value = value;
}

static void choose_sysctls(struct up *up, const struct map_half *half) {
    struct up_change *change = &up->changes[half->node->index];
    struct extras *extras = &change->extras;
    struct pairs had = up_last_extras(half->node)->sysctls;
    const struct device_state *state = up_state_of(up, half);
    /* An adopted half gets none of the plan's settings, and would answer ARP for its twin. */
    bool lax = !change->network && !half->device->arp_ignore && !up->retiring;
    ARRAY_EACH (setting, state->settings)
        if (lax || ARRAY_FIND(had, cli_format("%s/%s", half->name, setting->name)))
            want(extras, half, setting->name, setting->value);
    if (!extras->control)
        return;
    want(extras, half, "ignore_routes_with_linkdown", "1");
    /* The way back may be another. */
    want(extras, half, "rp_filter", "2");
    if (ARRAY_FIND(extras->control->forwarding, half->name))
        want(extras, half, "forwarding", "1");
}

void up_plan_extras(struct up *up) {
    if (up->control_block.prefix)
        up_plan_control(up);
    EACH_NODE (node, &up->map) {
        struct extras *extras = &up->changes[node->index].extras;
        extras->declined = declined(up);
        extras->cures = choose_cures(up, node);
        HALVES_OF (half, node)
            if (half->segment)
                choose_sysctls(up, half);
        ARRAY_SORT(extras->sysctls);
    }
}

bool up_apply_extras(struct up *up, bool dry) {
    struct change_list replies[REMOTE_NODES_MAX];
    EACH_NODE (node, &up->map)
        node->remote->request = REQUEST("extras", extras_request, up->changes[node->index].extras,
                                        node->remote->user, !up->no_persist, dry);
    if (!up_ask(up, dry ? "Planning" : "Applying", true, EACH_ITS_OWN, &change_list_schema,
                replies))
        return false;
    EACH_NODE (node, &up->map)
        if (dry)
            up_list(&up->changes[node->index], replies[node->index].files,
                    replies[node->index].actions);
    return true;
}

/* A twin's address would stay in a neighbour's cache, so this waits until no twin answers. */
bool up_settle(struct up *up) {
    bool any = false;
    EACH_NODE (node, &up->map)
        any |= up->changes[node->index].network || up->changes[node->index].actions.count;
    EACH_NODE (node, &up->map) {
        struct settle_request request = {.control = up->changes[node->index].extras.control};
        HALVES_OF (half, node)
            if (any && half->segment)
                *ARRAY_ADD(request.devices) = half->name;
        node->remote->request = remote_request("settle", &settle_request_schema, &request);
    }
    return up_tell(up, "Applying", true, EACH_ITS_OWN);
}
