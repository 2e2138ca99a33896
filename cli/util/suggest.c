/* Suggestions for mistyped names. */
#include "cli.h"

#include <string.h>

enum { LENGTH_MAX = 40, OPTIONS_MAX = 128 };

/* Edits, of which a swap of neighbours is one. */
static size_t distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t table[LENGTH_MAX + 1][LENGTH_MAX + 1] = {0};
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            int best = (int)MAX(i, j);
            if (i && j)
                best = MIN(MIN(table[i - 1][j], table[i][j - 1]) + 1,
                           table[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, table[i - 2][j - 2] + 1);
            table[i][j] = (uint8_t)best;
        }
    }
    return table[a_length][b_length];
}

const char *cli_suggest(const char *typed, const char *const *names, size_t count) {
    size_t length = strcspn(typed, "=");
    size_t least = length / 4 + 2;
    const char *best = NULL;
    for (size_t i = 0; i < count && length && length <= LENGTH_MAX; i++) {
        size_t own = names[i] ? strlen(names[i]) : 0;
        if (!own || own > LENGTH_MAX)
            continue;
        bool alike = MIN(length, own) > 2 && strncmp(typed, names[i], MIN(length, own)) == 0;
        size_t edits = alike ? 1 : distance(typed, length, names[i], own);
        best = edits < least ? names[i] : best;
        least = MIN(edits, least);
    }
    return best;
}

struct known {
    const struct argp_option *options[OPTIONS_MAX];
    const char *names[OPTIONS_MAX];
    size_t count;
};

static void gather(const struct argp_option *option, struct known *known) {
    for (; option && (option->name || option->key || option->doc || option->group); option++) {
        if (option->flags & OPTION_DOC || known->count == OPTIONS_MAX)
            continue;
        known->options[known->count] = option;
        known->names[known->count++] = option->flags & OPTION_HIDDEN ? NULL : option->name;
    }
}

/* getopt takes any start of a name. */
static const struct argp_option *find_long(const struct known *known, const char *typed) {
    const struct argp_option *found = NULL;
    size_t length = strcspn(typed, "=");
    for (size_t i = 0; i < known->count; i++) {
        const char *name = known->options[i]->name;
        if (name && strncmp(name, typed, length) == 0 && (!found || !name[length]))
            found = known->options[i];
    }
    return found;
}

static const struct argp_option *find_short(const struct known *known, char letter) {
    for (size_t i = 0; i < known->count; i++)
        if (known->options[i]->key == letter)
            return known->options[i];
    return NULL;
}

static bool needs_value(const struct argp_option *option) {
    return option->arg && !(option->flags & OPTION_ARG_OPTIONAL);
}

/* Returns how many arguments a word that begins with '-' takes up, or 0 if it is unknown. */
static int span_of(const struct known *known, const char *word) {
    const struct argp_option *option;
    if (word[1] == '-')
        return (option = find_long(known, word + 2))
                   ? 1 + (needs_value(option) && !strchr(word, '='))
                   : 0;
    while (*++word) {
        if (!(option = find_short(known, *word)))
            return 0;
        if (option->arg)
            return 1 + (needs_value(option) && !word[1]);
    }
    return 1;
}

error_t cli_parse_arguments(const struct argp *parser, int argc, char **argv, unsigned flags,
                            void *input) {
    static const struct argp_option built_in[] = {
        {.name = "help", .key = '?'}, {.name = "usage"}, {.name = "version", .key = 'V'}, {0}};
    struct known known = {0};
    gather(built_in, &known);
    gather(parser->options, &known);
    for (const struct argp_child *child = parser->children; child && child->argp; child++)
        gather(child->argp->options, &known);
    for (int at = 1, span = 1; span && at < argc && strcmp(argv[at], "--") != 0; at += span) {
        const char *word = argv[at];
        if (*word != '-' && flags & ARGP_IN_ORDER)
            break;
        span = *word == '-' ? span_of(&known, word) : 1;
        const char *meant = span                      ? NULL
                            : strcmp(word, "-h") == 0 ? "help"
                            : !word[2]
                                ? NULL
                                : cli_suggest(word + strspn(word, "-"), known.names, known.count);
        if (meant)
            return CLI_FAIL(EINVAL, "no option is called '%.*s'; did you mean --%s?",
                            (int)strcspn(word, "="), word, meant);
    }
    return argp_parse(parser, argc, argv, flags, NULL, input);
}
