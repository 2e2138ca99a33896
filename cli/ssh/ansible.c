/* A host file that is an Ansible inventory, in its INI form. */
#include "ssh/hosts.h"

#include <string.h>

enum { HOSTS_MAX = 4096, GROUPS_MAX = 256 };

struct host {
    const char *name;
    struct pairs variables;
    uint32_t line;
};

struct group {
    const char *name;
    struct texts hosts, children;
    struct pairs variables;
};

struct ansible {
    struct ARRAY_OF(struct host) hosts;
    struct ARRAY_OF(struct group) groups;
    const char *group, *section; /* being read: "", "vars" or "children" */
};

/* Those that Braid can use, by Ansible's names old and new. */
static const struct pair synonyms[] = {
    {"ansible_host", "host"}, {"ansible_ssh_host", "host"}, {"slots", "slots"},
    {"ansible_user", "user"}, {"ansible_ssh_user", "user"}, {"user", "user"},
    {"ansible_port", "port"}, {"ansible_ssh_port", "port"}, {"port", "port"}};

/* As a shell splits them, up to a comment. */
static struct texts split_words(const char *line) {
    struct texts words = {0};
    for (line += strspn(line, BLANKS); *line && *line != '#' && *line != ';';) {
        char *word = cli_new(strlen(line) + 1, 1);
        *ARRAY_ADD(words) = word;
        for (char quote = 0; *line && (quote || !strchr(BLANKS, *line)); line++) {
            if (quote ? *line == quote : *line == '"' || *line == '\'')
                quote = (char)(quote ? 0 : *line);
            else
                *word++ = *line;
        }
        line += strspn(line, BLANKS);
    }
    return words;
}

/* What is in the brackets, or NULL. An address in brackets is a host. */
static const char *header_in(const char *line) {
    const char *text = cli_trim(cli_format("%.*s", (int)strcspn(line, "#;"), line));
    if (*text != '[' || !cli_ends_with(text, "]"))
        return NULL;
    text = cli_trim(cli_format("%.*s", (int)strlen(text) - 2, text + 1));
    return remote_is_address(text) ? NULL : text;
}

bool hosts_is_inventory(struct texts lines) {
    ARRAY_EACH (line, lines) {
        if (header_in(*line))
            return true;
        ARRAY_EACH (word, split_words(*line))
            if (strncasecmp(*word, "ansible_", strlen("ansible_")) == 0 && strchr(*word, '='))
                return true;
    }
    return false;
}

static const char *take_variable(const char *word, struct pairs *variables) {
    char *value = cli_format("%s", word);
    const char *name = strsep(&value, "=");
    if (!value)
        return cli_format("'%s' is not NAME=VALUE; give each host a line", cli_printable(word));
    if (strcmp(name, "ansible_ssh_private_key_file") == 0 ||
        strcmp(name, "ansible_ssh_common_args") == 0)
        cli_say("warning: %s is not used; ssh takes such settings from ~/.ssh/config", name);
    for (size_t i = 0; i < COUNT_OF(synonyms); i++)
        if (*value && strcasecmp(name, synonyms[i].name) == 0)
            ARRAY_PUT(*variables, synonyms[i].value)->value = value;
    return NULL;
}

/* Here the number after a host is its port. */
static const char *take_hosts(struct ansible *ansible, struct texts words, uint32_t line) {
    struct texts names = {0};
    const char *why = hosts_expand(words.items[0], &names);
    for (uint32_t i = 0; i < names.count && !why; i++) {
        const char *name;
        const char *port;
        if ((why = hosts_split(names.items[i], &name, &port)))
            return why;
        if (strpbrk(name, "=,;"))
            return cli_format("'%s' is not a host", cli_printable(name));
        struct host *host = ARRAY_PUT(ansible->hosts, name);
        host->line = line;
        if (port)
            ARRAY_PUT(host->variables, "port")->value = port;
        for (uint32_t word = 1; word < words.count && !why; word++)
            why = take_variable(words.items[word], &host->variables);
        (void)ARRAY_PUT(ARRAY_PUT(ansible->groups, ansible->group)->hosts, name);
    }
    return why;
}

static const char *take_line(struct ansible *ansible, const char *line, uint32_t number) {
    struct texts words = split_words(line);
    if (ansible->hosts.count > HOSTS_MAX || ansible->groups.count > GROUPS_MAX)
        return cli_format("there are more than %d hosts or %d groups", HOSTS_MAX, GROUPS_MAX);
    if (header_in(line)) {
        struct texts parts = texts_split_at(header_in(line), ":");
        ansible->group = parts.items[0];
        ansible->section = parts.count > 1 ? parts.items[1] : "";
        bool is_known =
            parts.count <= 2 && ARRAY_FIND(TEXTS_OF("", "vars", "children"), ansible->section);
        return is_known ? NULL : "a section is [GROUP], [GROUP:vars] or [GROUP:children]";
    }
    if (!words.count)
        return NULL;
    if (!*ansible->section)
        return take_hosts(ansible, words, number);
    struct group *group = ARRAY_PUT(ansible->groups, ansible->group);
    if (strcmp(ansible->section, "vars") == 0)
        return take_variable(words.items[0], &group->variables);
    (void)ARRAY_PUT(group->children, words.items[0]);
    return NULL;
}

static bool is_all(const char *group) {
    return strcmp(group, "all") == 0;
}

/* Its own, and those of all the groups below it. */
static struct texts list_members(const struct ansible *ansible, const char *name) {
    struct texts members = {0};
    struct texts names = {0};
    ARRAY_EACH (host, ansible->hosts)
        if (is_all(name))
            *ARRAY_ADD(members) = host->name;
    *ARRAY_ADD(names) = name;
    for (uint32_t i = 0; i < names.count && !is_all(name); i++) {
        const struct group *group = ARRAY_FIND(ansible->groups, names.items[i]);
        if (!group)
            continue;
        ARRAY_EACH (host, group->hosts)
            (void)ARRAY_PUT(members, *host);
        ARRAY_EACH (child, group->children)
            (void)ARRAY_PUT(names, *child);
    }
    return members;
}

static uint32_t count_ancestors(const struct ansible *ansible, const struct group *group) {
    struct texts names = {0};
    *ARRAY_ADD(names) = group->name;
    for (uint32_t i = 0; i < names.count; i++)
        ARRAY_EACH (other, ansible->groups)
            if (ARRAY_FIND(other->children, names.items[i]) || is_all(other->name))
                (void)ARRAY_PUT(names, other->name);
    return names.count - 1;
}

/* As in Ansible, a host's own value wins, then a child group's over its parent's, then that of the
 * group whose name sorts last. NULL if there is none. */
static const char *value_of(const struct ansible *ansible, const struct host *host,
                            const char *variable) {
    const struct group *best = NULL;
    if (ARRAY_FIND(host->variables, variable))
        return pairs_value(host->variables, variable);
    ARRAY_EACH (group, ansible->groups) {
        struct texts members = {0};
        if (ARRAY_FIND(group->variables, variable))
            members = list_members(ansible, group->name);
        if (!ARRAY_FIND(members, host->name))
            continue;
        int deeper =
            best ? (int)count_ancestors(ansible, group) - (int)count_ancestors(ansible, best) : 1;
        if (deeper > 0 || (deeper == 0 && strcmp(group->name, best->name) > 0))
            best = group;
    }
    return best ? pairs_value(best->variables, variable) : NULL;
}

static const char *enter(struct remote *remote, const struct ansible *ansible,
                         const struct host *host) {
    const char *address = value_of(ansible, host, "host");
    const char *slots = value_of(ansible, host, "slots");
    const char *port = value_of(ansible, host, "port");
    struct host_entry entry = {.host = address ? address : host->name,
                               .user = value_of(ansible, host, "user")};
    if (strstr(entry.host, "{{") || (entry.user && strstr(entry.user, "{{")))
        return "Ansible's templates are not filled in here; give the host and the user as they are";
    const char *why = slots ? hosts_take_slots(slots, &entry) : NULL;
    if (!why && port)
        why = hosts_take_port(port, &entry);
    uint32_t before = remote->count;
    if (!why && !(why = hosts_enter(remote, &entry)) && remote->count == before)
        why = cli_format("two hosts are both %s", cli_printable(entry.host));
    return why;
}

/* An inventory may hold all the user's machines, and not only the cluster. */
static const char *check_choice(const struct ansible *ansible, const char *path, const char *name) {
    struct texts names = {0};
    ARRAY_EACH (group, ansible->groups) {
        uint32_t count = list_members(ansible, group->name).count;
        if (!name && count == ansible->hosts.count && (!is_all(group->name) || group->hosts.count))
            return NULL;
        if (count && !is_all(group->name))
            *ARRAY_ADD(names) = cli_printable(group->name);
    }
    if (!ansible->hosts.count || (name && list_members(ansible, name).count))
        return NULL;
    *ARRAY_ADD(names) = "all";
    return cli_format("%s has %s; give --hostfile %s:GROUP, with one of %s", path,
                      name ? cli_format("no host in '%s'", cli_printable(name)) : "several groups",
                      path, texts_join(names, ", "));
}

const char *hosts_read_inventory(struct remote *remote, const char *path, struct texts lines,
                                 const char *group) {
    struct ansible ansible = {.group = "ungrouped", .section = ""};
    for (uint32_t i = 0; i < lines.count; i++) {
        const char *why = take_line(&ansible, lines.items[i], i + 1);
        if (why)
            return cli_format("%s:%u: %s", path, i + 1, why);
    }
    const char *why = check_choice(&ansible, path, group);
    if (why)
        return why;
    ARRAY_EACH (name, list_members(&ansible, group ? group : "all")) {
        const struct host *host = ARRAY_FIND(ansible.hosts, *name);
        if ((why = enter(remote, &ansible, host)))
            return cli_format("%s:%u: %s", path, host->line, why);
    }
    return NULL;
}
