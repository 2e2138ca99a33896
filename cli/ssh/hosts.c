/* Lists of hosts, from the command line and from files in Open MPI's and MPICH's forms. */
#include "ssh/hosts.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>
#include <unistd.h>

enum { FILE_MAX = 1 << 20, SSH_PORT = 22 };

const char *hosts_take_slots(const char *text, struct host_entry *entry) {
    uint64_t slots;
    if (!cli_parse_number(text, &slots) || !slots || slots > REMOTE_SLOTS_MAX)
        return cli_format("'%s' is not a number of ranks from 1 to %d; a port for ssh goes in "
                          "~/.ssh/config, or in a host file as port=N",
                          cli_printable(text), REMOTE_SLOTS_MAX);
    if (entry->slots && entry->slots != slots)
        return "two different numbers of ranks are given for one host";
    entry->slots = slots;
    return NULL;
}

const char *hosts_take_port(const char *text, struct host_entry *entry) {
    return cli_parse_number(text, &entry->port) && entry->port && entry->port <= UINT16_MAX
               ? NULL
               : cli_format("'%s' is not a port", cli_printable(text));
}

/* An IPv6 address needs brackets only if a number follows. */
const char *hosts_split(const char *text, const char **host, const char **number) {
    const char *name = remote_without_user(text);
    const char *colon = strchr(name, ':');
    int user = (int)(name - text);
    *host = text;
    *number = NULL;
    if (strstr(text, "://"))
        return cli_format("'%s' is a URL; a host is [USER@]HOST", cli_printable(text));
    if (*name == '[') {
        const char *end = strchr(name, ']');
        const char *inside = cli_format("%.*s", (int)strcspn(name + 1, "]"), name + 1);
        if (!end || (end[1] && end[1] != ':') || !remote_is_address(inside))
            return cli_format("'%s' is not [ADDRESS] or [ADDRESS]:RANKS", cli_printable(text));
        *host = cli_format("%.*s%s", user, text, inside);
        *number = end[1] ? end + 2 : NULL;
        return NULL;
    }
    if (!colon || remote_is_address(name))
        return NULL;
    if (strchr(colon + 1, ':'))
        return cli_format("'%s' is neither an IPv6 address nor HOST:RANKS", cli_printable(text));
    *host = cli_format("%.*s", (int)(colon - text), text);
    *number = colon + 1;
    return NULL;
}

/* [USER@]HOST[:RANKS]. To MPI the number is of ranks, and to most other programs it is a port. */
static const char *parse_host(const char *text, struct host_entry *entry) {
    const char *number;
    const char *why = hosts_split(text, &entry->host, &number);
    if (why || !number)
        return why;
    if (!*number)
        return cli_format("'%s' ends in a colon. YAML is not read: list the hosts one to a line",
                          cli_printable(text));
    if ((why = hosts_take_slots(number, entry)) || entry->slots % 100 != SSH_PORT)
        return why;
    return cli_format("'%s' would mean %s ranks, but looks like ssh's port. Leave the number out, "
                      "or in a host file write port=%s or slots=%s",
                      cli_printable(text), number, number, number);
}

const char *hosts_enter(struct remote *remote, const struct host_entry *entry) {
    const char *why;
    if (entry->user && strchr(entry->host, '@'))
        return "the user is given twice";
    struct remote_node *node = remote_add(
        remote, entry->user ? cli_format("%s@%s", entry->user, entry->host) : entry->host, &why);
    if (!node)
        return why;
    if (node->slots && node->port != entry->port)
        return cli_format("'%s' was listed before with another port", node->name);
    node->port = (uint16_t)entry->port;
    node->slots += (uint32_t)MAX(entry->slots, 1);
    return node->slots > REMOTE_SLOTS_MAX
               ? cli_format("'%s' has more than %d ranks", node->name, REMOTE_SLOTS_MAX)
               : NULL;
}

static bool is_one_of(const char *word, const char *words) {
    return strcasestr(words, cli_format(" %s ", word));
}

static const char *parse_setting(char *word, struct host_entry *entry) {
    char *value = word;
    const char *key = strsep(&value, "=");
    if (!value)
        return cli_format("'%s' follows the host '%s'; give each host a line, and a number of "
                          "ranks as slots=N",
                          cli_printable(key), cli_printable(entry->host));
    if (is_one_of(key, " slots cpu count "))
        return hosts_take_slots(value, entry);
    if (is_one_of(key, " user username user-name user_name "))
        entry->user = value;
    else if (is_one_of(key, " port "))
        return hosts_take_port(value, entry);
    else if (!is_one_of(key, " max_slots max-slots slots_max slots-max ifhn binding "))
        return cli_format("no setting is called '%s'; there are slots, user and port",
                          cli_printable(key));
    return NULL;
}

/* Makes "slots = 2" one word. */
static void close_up(char *line) {
    char *to = line;
    for (const char *from = line; *from; from++)
        if (!strchr(BLANKS, *from) ||
            (from[strspn(from, BLANKS)] != '=' && (to == line || to[-1] != '=')))
            *to++ = *from;
    *to = '\0';
}

static const char *enter_all(struct remote *remote, const char *pattern, struct texts settings) {
    struct texts names = {0};
    const char *why = hosts_expand(pattern, &names);
    for (uint32_t i = 0; i < names.count && !why; i++) {
        struct host_entry entry = {0};
        why = parse_host(names.items[i], &entry);
        for (uint32_t word = 0; word < settings.count && !why; word++)
            why = parse_setting(cli_format("%s", settings.items[word]), &entry);
        if (!why)
            why = hosts_enter(remote, &entry);
    }
    return why;
}

static const char *parse_list(struct remote *remote, struct texts items) {
    const char *why = NULL;
    for (uint32_t i = 0; i < items.count && !why; i++)
        if (*items.items[i])
            why = enter_all(remote, items.items[i], (struct texts){0});
    return why;
}

static bool are_bare(struct texts items) {
    ARRAY_EACH (item, items)
        if (strpbrk(*item, BLANKS "=\""))
            return false;
    return true;
}

static const char *parse_line(struct remote *remote, const char *text) {
    const char *line = cli_trim(cli_format("%.*s", (int)strcspn(text, "#"), text));
    struct texts settings = {0};
    const char *host = cli_format("%.*s", (int)strcspn(line, BLANKS), line);
    if (strcmp(line, "---") == 0)
        return "YAML is not read: list the hosts one to a line";
    if (*line == ';') /* a comment, or a spreadsheet's empty row */
        return NULL;
    if (are_bare(hosts_split_list(line, ",;")) && *line != '^')
        return parse_list(remote, hosts_split_list(line, ",;"));
    ARRAY_EACH (word, texts_split_at(line + strlen(host), BLANKS))
        if (**word)
            *ARRAY_ADD(settings) = *word;
    if (strpbrk(host, "=\"") || *host == '^' || hosts_split_list(host, ",;").count > 1)
        return cli_format("'%s' is not a host; a line is [USER@]HOST[:RANKS] [slots=N]",
                          cli_printable(host));
    return enter_all(remote, host, settings);
}

/* As Notepad and PowerShell save it. */
static char *from_utf16(char *bytes, size_t *size) {
    size_t room = 2 * *size;
    char *text = cli_new(room + 1, 1);
    char *to = text;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return NULL;
    bool converted = iconv(converter, &bytes, size, &to, &room) != (size_t)-1;
    iconv_close(converter);
    *size = (size_t)(to - text);
    return converted ? text : NULL;
}

/* Byte-order marks, no-break and zero-width spaces, and DOS's end of file. */
static void blank_out_invisibles(char *text) {
    static const char *const marks[] = {"\xef\xbb\xbf", "\xc2\xa0", "\xe2\x80\x8b", "\x1a"};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        for (char *at = text; (at = strstr(at, marks[i]));)
            memset(at, ' ', strlen(marks[i]));
}

static struct texts split_lines(const char *text) {
    struct texts lines = {0};
    while (*text) {
        size_t length = strcspn(text, "\r\n");
        char *line = cli_format("%.*s", (int)length, text);
        close_up(line);
        *ARRAY_ADD(lines) = line;
        text += length + (cli_starts_with(text + length, "\r\n") ? 2 : text[length] != '\0');
    }
    return lines;
}

static const char *parse_lines(struct remote *remote, const char *path, struct texts lines) {
    for (uint32_t i = 0; i < lines.count; i++) {
        const char *why = parse_line(remote, lines.items[i]);
        if (why)
            return cli_format("%s:%u: %s", path, i + 1, why);
    }
    return NULL;
}

/* FILE, or FILE:GROUP for an inventory. */
static const char *parse_file(struct remote *remote, const char *path) {
    const char *group = access(path, F_OK) != 0 ? strrchr(path, ':') : NULL;
    size_t size;
    if (group) {
        path = cli_format("%.*s", (int)(group - path), path);
        group++;
    }
    char *text = cli_file_read(path, FILE_MAX, &size);
    if (!text)
        return errno == EFBIG ? cli_format("%s is larger than a host file may be, 1 MiB", path)
                              : cli_format("cannot read %s: %m", path);
    if (cli_starts_with(text, "\xff\xfe") || cli_starts_with(text, "\xfe\xff"))
        text = from_utf16(text, &size);
    if (!text || strlen(text) != size)
        return cli_format("%s is not text; save it as UTF-8", path);
    blank_out_invisibles(text);
    struct texts lines = split_lines(text);
    const char *why = group || hosts_is_inventory(lines)
                          ? hosts_read_inventory(remote, path, lines, group)
                          : parse_lines(remote, path, lines);
    return why || remote->count ? why : cli_format("%s names no host", path);
}

void remote_take_option(struct cli_value value) {
    struct remote *remote = value.context;
    const char *why = NULL;
    if (strcmp(value.option, "--rsh") == 0) {
        remote->rsh = value.text;
        why = value.text[strspn(value.text, BLANKS)] ? NULL : "--rsh names no command";
    } else if (remote->count) {
        why = "give the hosts once, with --hosts or with --hostfile";
    } else if (strcmp(value.option, "--hostfile") == 0) {
        why = parse_file(remote, value.text);
    } else if ((why = parse_list(remote, hosts_split_list(value.text, ",\n"))) || !remote->count) {
        why = cli_format("--hosts: %s", why ? why : "no host is named");
    }
    if (why)
        cli_refuse("%s", why);
}
