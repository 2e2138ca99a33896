/* Lists of hosts, from the command line and from files in Open MPI's and MPICH's forms. */
#include "ssh/private.h"

#include <arpa/inet.h>
#include <errno.h>
#include <iconv.h>
#include <string.h>

enum { FILE_MAX = 1 << 20 };
#define BLANKS " \t"

struct entry {
    const char *host, *user;
    uint64_t slots, port; /* 0 if not given */
};

static const char *take_slots(const char *text, struct entry *entry) {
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

/* [USER@]HOST[:RANKS]. An IPv6 address needs brackets only if a number follows. */
static const char *parse_host(const char *text, struct entry *entry) {
    struct in6_addr ignored;
    const char *name = remote_without_user(text);
    const char *colon = strchr(name, ':');
    int user = (int)(name - text);
    entry->host = text;
    if (*name == '[') {
        const char *end = strchr(name, ']');
        if (!end || (end[1] && end[1] != ':'))
            return cli_format("'%s' is not [ADDRESS] or [ADDRESS]:RANKS", cli_printable(text));
        entry->host = cli_format("%.*s%.*s", user, text, (int)(end - name - 1), name + 1);
        return end[1] ? take_slots(end + 2, entry) : NULL;
    }
    if (!colon ||
        inet_pton(AF_INET6, cli_format("%.*s", (int)strcspn(name, "%"), name), &ignored) == 1)
        return NULL;
    if (strchr(colon + 1, ':'))
        return cli_format("'%s' is neither an IPv6 address nor HOST:RANKS", cli_printable(text));
    entry->host = cli_format("%.*s", (int)(colon - text), text);
    return take_slots(colon + 1, entry);
}

static const char *enter(struct remote *remote, const struct entry *entry) {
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

static const char *parse_list(struct remote *remote, const char *text) {
    const char *why = NULL;
    char *rest = cli_format("%s", text);
    for (char *item; !why && (item = strsep(&rest, ",\n"));) {
        struct entry entry = {0};
        if (*(item = cli_trim(item)) && !(why = parse_host(item, &entry)))
            why = enter(remote, &entry);
    }
    return why;
}

static bool is_one_of(const char *word, const char *words) {
    return strcasestr(words, cli_format(" %s ", word));
}

static const char *parse_setting(char *word, struct entry *entry) {
    char *value = word;
    const char *key = strsep(&value, "=");
    if (!value)
        return cli_format("'%s' follows the host '%s'; give each host a line, and a number of "
                          "ranks as slots=N",
                          cli_printable(key), cli_printable(entry->host));
    if (is_one_of(key, " slots cpu count "))
        return take_slots(value, entry);
    if (is_one_of(key, " user username user-name user_name "))
        entry->user = value;
    else if (is_one_of(key, " port "))
        return cli_parse_number(value, &entry->port) && entry->port && entry->port <= UINT16_MAX
                   ? NULL
                   : cli_format("'%s' is not a port", cli_printable(value));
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

static const char *parse_line(struct remote *remote, char *line) {
    struct entry entry = {0};
    char *rest;
    line[strcspn(line, "#")] = '\0';
    close_up(line);
    if (strchr(line, ',') && !strchr(line, '=') && !strpbrk(cli_trim(line), BLANKS))
        return parse_list(remote, line);
    char *word = strtok_r(line, BLANKS, &rest);
    if (!word)
        return NULL;
    if (strpbrk(word, "=,\"") || *word == '^')
        return cli_format("'%s' is not a host; a line is [USER@]HOST[:RANKS] [slots=N]",
                          cli_printable(word));
    const char *why = parse_host(word, &entry);
    while (!why && (word = strtok_r(NULL, BLANKS, &rest)))
        why = parse_setting(word, &entry);
    return why ? why : enter(remote, &entry);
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

static const char *parse_file(struct remote *remote, const char *path) {
    size_t size;
    char *text = cli_file_read(path, FILE_MAX, &size);
    if (!text)
        return errno == EFBIG ? cli_format("%s is larger than a host file may be, 1 MiB", path)
                              : cli_format("cannot read %s: %m", path);
    if (cli_starts_with(text, "\xff\xfe") || cli_starts_with(text, "\xfe\xff"))
        text = from_utf16(text, &size);
    if (!text || strlen(text) != size)
        return cli_format("%s is not text; save it as UTF-8", path);
    blank_out_invisibles(text);
    for (uint32_t number = 1; *text; number++) {
        size_t length = strcspn(text, "\r\n");
        const char *why = parse_line(remote, cli_format("%.*s", (int)length, text));
        if (why)
            return cli_format("%s:%u: %s", path, number, why);
        text += length + (cli_starts_with(text + length, "\r\n") ? 2 : text[length] != '\0');
    }
    return remote->count ? NULL : cli_format("%s names no host", path);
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
    } else if ((why = parse_list(remote, value.text)) || !remote->count) {
        why = cli_format("--hosts: %s", why ? why : "no host is named");
    }
    if (why)
        cli_refuse("%s", why);
}
