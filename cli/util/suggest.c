/* Suggestions for mistyped names. */
#include "cli.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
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

/* argp's options, in getopt's form. */
struct known {
    struct option longs[OPTIONS_MAX + 1];
    char shorts[4 * OPTIONS_MAX];
    const char *names[OPTIONS_MAX]; /* NULL for a hidden one */
    size_t count;
};

static void gather(const struct argp_option *option, struct known *known) {
    for (; option && (option->name || option->key || option->doc || option->group); option++) {
        int has_arg = option->arg ? required_argument : no_argument;
        if (option->arg && option->flags & OPTION_ARG_OPTIONAL)
            has_arg = optional_argument;
        if (option->key > 0 && option->key <= CHAR_MAX && isalnum(option->key))
            base_append(known->shorts, sizeof known->shorts, "%c%.*s", option->key, has_arg, "::");
        if (!option->name || option->flags & OPTION_DOC || known->count == OPTIONS_MAX)
            continue;
        known->names[known->count] = option->flags & OPTION_HIDDEN ? NULL : option->name;
        known->longs[known->count++] = (struct option){option->name, has_arg, NULL, 0};
    }
}

/* argp ends the command at an unknown option without telling its caller which, so getopt looks
 * first. Returns the argument that it rejects, or NULL. */
static const char *find_rejected(const struct known *known, int argc, char **argv) {
    optind = 0;
    for (int at = 1, key; (key = getopt_long(argc, argv, known->shorts, known->longs, NULL)) != -1;
         at = optind)
        if (key == '?')
            return argv[at];
    return NULL;
}

error_t cli_parse_arguments(const struct argp *parser, int argc, char **argv, unsigned flags,
                            void *input) {
    static const struct argp_option built_in[] = {
        {.name = "help"}, {.name = "usage"}, {.name = "version", .key = 'V'}, {0}};
    /* '+' stops at the first operand, '-' reorders nothing, and ':' keeps getopt silent. */
    struct known known = {.shorts = {flags & ARGP_IN_ORDER ? '+' : '-', ':'}};
    gather(built_in, &known);
    gather(parser->options, &known);
    for (const struct argp_child *child = parser->children; child && child->argp; child++)
        gather(child->argp->options, &known);
    const char *word = find_rejected(&known, argc, argv);
    const char *meant = NULL;
    int length = word ? (int)strcspn(word, "=") : 0;
    if (length > 2)
        meant = cli_suggest(word + strspn(word, "-"), known.names, known.count);
    else if (word && strcmp(word, "-h") == 0)
        meant = "help";
    /* Of a name that is only ambiguous, or has a value that it does not take, argp says more. */
    if (meant && (word[1] != '-' || strncmp(meant, word + 2, (size_t)length - 2) != 0))
        return CLI_FAIL(EINVAL, "no option is called '%.*s'; did you mean --%s?", length, word,
                        meant);
    return argp_parse(parser, argc, argv, flags, NULL, input);
}
