/* The request "firewall": whether any rule here can drop packets, and whose it is. */
#include "agent/node.h"

#include <string.h>

static struct remote_task ask(const char *line) {
    return node_run(line, 10 * SECOND);
}

static const char *text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* A chain, as either of the two tools lists it. */
struct chain {
    const char *name;
    bool drops;         /* by its policy, a rule, or a chain that it calls */
    struct texts calls; /* the names of other chains */
};
struct chains ARRAY_OF(struct chain);

static void spread_drops(struct chains chains) {
    for (bool changed = true; changed;) {
        changed = false;
        ARRAY_EACH (chain, chains) {
            ARRAY_EACH (name, chain->calls) {
                const struct chain *called = ARRAY_FIND(chains, *name);
                if (!chain->drops && called && called->drops)
                    changed = chain->drops = true;
            }
        }
    }
}

/* `tool` is iptables or ip6tables, over either of the kernel's engines. */
static bool hook_drops(const char *tool, const char *hook) {
    struct chains chains = {0};
    ARRAY_EACH (line, texts_split_at(ask(cli_format("%s -w 5 -S", tool)).out, "\n")) {
        struct texts words = texts_split_at(*line, " ");
        if (words.count < 3)
            continue;
        struct chain *chain = ARRAY_PUT(chains, words.items[1]);
        for (uint32_t i = 2; i < words.count; i++) {
            const char *before = words.items[i - 1];
            if (strcmp(words.items[0], "-P") != 0 && strcmp(before, "-j") != 0 &&
                strcmp(before, "-g") != 0)
                continue;
            chain->drops |= !strcmp(words.items[i], "DROP") || !strcmp(words.items[i], "REJECT");
            *ARRAY_ADD(chain->calls) = words.items[i];
        }
    }
    spread_drops(chains);
    const struct chain *first = ARRAY_FIND(chains, hook);
    return first && first->drops;
}

/* "inet filter input", as nft's commands name a chain. */
static const char *full_name(const json_t *object, const char *chain) {
    return cli_format("%s %s %s", text_in(object, "family"), text_in(object, "table"), chain);
}

/* A verdict may stand anywhere in a rule, such as in a map. */
static void read_verdicts(const json_t *rule, struct chain *chain) {
    struct ARRAY_OF(json_t *) parts = {0};
    *ARRAY_ADD(parts) = json_object_get(rule, "expr");
    for (uint32_t i = 0; i < parts.count; i++) {
        json_t *part = parts.items[i];
        const char *key;
        json_t *value;
        JSON_EACH (item, part)
            *ARRAY_ADD(parts) = item;
        json_object_foreach (part, key, value) {
            chain->drops |= !strcmp(key, "drop") || !strcmp(key, "reject");
            if (!strcmp(key, "jump") || !strcmp(key, "goto"))
                *ARRAY_ADD(chain->calls) = full_name(rule, text_in(value, "target"));
            *ARRAY_ADD(parts) = value;
        }
    }
}

/* A packet must get through every chain on the hook, so each needs a rule of its own. */
static struct texts dropping_chains(const json_t *ruleset, const char *hook) {
    struct chains chains = {0};
    struct texts hooked = {0};
    struct texts dropping = {0};
    JSON_EACH (entry, json_object_get(ruleset, "nftables")) {
        const json_t *chain = json_object_get(entry, "chain");
        const json_t *rule = json_object_get(entry, "rule");
        if (rule)
            read_verdicts(rule, ARRAY_PUT(chains, full_name(rule, text_in(rule, "chain"))));
        if (!chain)
            continue;
        const char *name = full_name(chain, text_in(chain, "name"));
        ARRAY_PUT(chains, name)->drops |= strcmp(text_in(chain, "policy"), "drop") == 0;
        if (strcmp(text_in(chain, "hook"), hook) == 0)
            *ARRAY_ADD(hooked) = name;
    }
    spread_drops(chains);
    ARRAY_EACH (name, hooked)
        if (ARRAY_FIND(chains, *name)->drops)
            *ARRAY_ADD(dropping) = *name;
    return dropping;
}

static void read_forwarding(struct firewall *firewall, const json_t *ruleset) {
    firewall->forward_by_iptables = hook_drops("iptables", "FORWARD");
    ARRAY_EACH (name, dropping_chains(ruleset, "forward"))
        if (!cli_starts_with(*name, "ip6 ") && !cli_starts_with(*name, "bridge ") &&
            !(firewall->forward_by_iptables && strcmp(*name, "ip filter FORWARD") == 0))
            *ARRAY_ADD(firewall->forward_chains) = *name;
}

static void read_rules(struct firewall *firewall, const json_t *ruleset) {
    static const char *const tools[][2] = {{"iptables", "ip filter INPUT"},
                                           {"ip6tables", "ip6 filter INPUT"}};
    struct texts owned = {0}; /* iptables refuses a table that nft has edited */
    firewall->unread = !ruleset && ask("iptables -w 5 -S").status != 0;
    for (size_t i = 0; i < COUNT_OF(tools); i++) {
        if (!hook_drops(tools[i][0], "INPUT"))
            continue;
        *ARRAY_ADD(firewall->tools) = tools[i][0];
        *ARRAY_ADD(owned) = tools[i][1];
    }
    ARRAY_EACH (name, dropping_chains(ruleset, "input"))
        if (!ARRAY_FIND(owned, *name))
            *ARRAY_ADD(firewall->chains) = *name;
    if (firewall->tools.count || firewall->chains.count)
        firewall->kind = firewall->chains.count ? "nftables" : "iptables";
}

/* It lists each zone that has devices, with lines such as "  interfaces: eth0 eth1" under it. */
static void read_zones(struct firewall *firewall, const char *default_zone) {
    const char *zone = default_zone;
    ARRAY_EACH (line, texts_split_at(ask("firewall-cmd --get-active-zones").out, "\n")) {
        struct texts words = texts_split_at(cli_trim(cli_format("%s", *line)), " ");
        if (words.count && **line != ' ')
            zone = words.items[0];
        for (uint32_t i = 1; i < words.count && !strcmp(words.items[0], "interfaces:"); i++)
            ARRAY_PUT(firewall->zones, words.items[i])->value = zone;
    }
    firewall->default_zone = default_zone;
}

const char *node_firewall(const struct nothing *request, struct firewall *reply) {
    const json_t *ruleset = cli_json_keep(json_loads(ask("nft -j list ruleset").out, 0, NULL));
    (void)request;
    reply->kind = "";
    read_forwarding(reply, ruleset);
    if (strcmp(node_field("/etc/ufw/ufw.conf", "ENABLED="), "yes") == 0) {
        reply->kind = "ufw";
        return NULL;
    }
    struct remote_task zone = ask("firewall-cmd --get-default-zone");
    if (zone.status == 0) {
        reply->kind = "firewalld";
        read_zones(reply, cli_trim(cli_format("%s", zone.out)));
    } else {
        read_rules(reply, ruleset);
    }
    return NULL;
}
