/* Ranges of hosts, as Slurm, pdsh and Ansible write them. */
#include "ssh/hosts.h"

#include <ctype.h>
#include <string.h>

struct texts hosts_split_list(const char *list, const char *separators) {
    struct texts items = {0};
    bool in_brackets = false;
    for (const char *at = list;; at++) {
        in_brackets = *at == '[' ? strchr(at, ']') != NULL : in_brackets && *at != ']';
        if (*at && (in_brackets || !strchr(separators, *at)))
            continue;
        *ARRAY_ADD(items) = cli_trim(cli_format("%.*s", (int)(at - list), list));
        if (!*at)
            return items;
        list = at + 1;
    }
}

static bool is_letter(const char *text) {
    return isalpha((unsigned char)text[0]) && !text[1];
}

/* "7", "1-4", "01:04", "1:7:2" or "a:d". It stops one past the most that a cluster may have. */
static bool list_range(const char *text, struct texts *values) {
    struct texts parts = texts_split_at(text, strchr(text, ':') ? ":" : "-");
    const char *from = parts.items[0];
    const char *to = parts.items[parts.count > 1];
    bool letters = is_letter(from) && is_letter(to);
    uint64_t first = (uint8_t)*from;
    uint64_t last = (uint8_t)*to;
    uint64_t step = 1;
    if (!letters && (!cli_parse_number(from, &first) || !cli_parse_number(to, &last)))
        return false;
    if (parts.count > 2 &&
        (parts.count > 3 || !strchr(text, ':') || !cli_parse_number(parts.items[2], &step)))
        return false;
    if (first > last || !step)
        return false;
    for (uint64_t i = 0; i <= (last - first) / step && values->count <= REMOTE_NODES_MAX; i++) {
        uint64_t value = first + i * step;
        *ARRAY_ADD(*values) =
            letters ? cli_format("%c", (int)value) : cli_format("%0*ju", (int)strlen(from), value);
    }
    return true;
}

const char *hosts_expand(const char *pattern, struct texts *names) {
    const char *rest = remote_without_user(pattern);
    struct texts starts = {0};
    *ARRAY_ADD(starts) = cli_format("%.*s", (int)(rest - pattern), pattern);
    /* A bracket at the start is that of an address. */
    for (const char *open; *remote_without_user(pattern) != '[' && (open = strchr(rest, '['));) {
        const char *close = strchr(open, ']');
        struct texts values = {0};
        struct texts longer = {0};
        bool well = close;
        ARRAY_EACH (range, texts_split(close ? cli_format("%.*s", (int)(close - open - 1), open + 1)
                                             : NULL))
            well &= list_range(*range, &values);
        if (!well)
            return cli_format("'%s' is not a range such as spark[1-4] or spark[01:04]",
                              cli_printable(pattern));
        if (starts.count * values.count > REMOTE_NODES_MAX)
            return cli_format("'%s' is more than %d hosts", cli_printable(pattern),
                              REMOTE_NODES_MAX);
        ARRAY_EACH (start, starts)
            ARRAY_EACH (value, values)
                *ARRAY_ADD(longer) =
                    cli_format("%s%.*s%s", *start, (int)(open - rest), rest, *value);
        starts = longer;
        rest = close + 1;
    }
    ARRAY_EACH (start, starts)
        *ARRAY_ADD(*names) = cli_format("%s%s", *start, rest);
    return NULL;
}
