#include "util/options.h"

#include <argp.h>
#include <stdlib.h>

enum { FIRST_KEY = 256 }; /* of the options that have no letter */

const char *argp_program_version = "braid " BRAID_VERSION;

struct parse {
    const struct cli_syntax *syntax;
    struct ARRAY_OF(struct argp_option) options; /* one for each row */
    struct texts operands;
    int next; /* the first argument that has not been taken */
};

void cli_refuse(const char *format, ...) {
    char why[2 * BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    base_format_list(why, sizeof why, format, arguments);
    va_end(arguments);
    cli_say("%s", why);
    argp_help(&(struct argp){0}, stderr, ARGP_HELP_SEE, program_invocation_short_name);
    exit(CLI_USAGE);
}

uint32_t cli_option_number(const char *option, const char *text, uint32_t least, uint32_t most) {
    uint64_t number;
    if (!cli_parse_number(text, &number) || number < least || number > most)
        cli_refuse("%s is '%s', and must be a whole number from %u to %u", option, text, least,
                   most);
    return (uint32_t)number;
}

uint64_t cli_option_size(const char *option, const char *text, uint64_t least, uint64_t most) {
    uint64_t bytes;
    if (!cli_parse_size(text, &bytes) || bytes < least || bytes > most)
        cli_refuse("%s is '%s', and must be a size such as 512, 8K or 2G, from %s to %s", option,
                   text, cli_size_text(least), cli_size_text(most));
    return bytes;
}

uint32_t cli_option_choice(const char *kind, const char *text, struct texts names) {
    const char **found = ARRAY_FIND(names, text);
    if (!found)
        cli_refuse("no %s is called '%s'; choose from %s", kind, text, texts_join(names, ", "));
    return (uint32_t)(found - names.items);
}

static struct argp_option translate(const struct cli_option *row, int key) {
    const char *form = row->form;
    struct argp_option option = {.doc = row->help, .flags = row->help ? 0 : OPTION_HIDDEN};
    if (!form) {
        /* A heading with nothing after it stands over argp's own options. */
        option.group = row[1].form ? 0 : -1;
    } else if (*form != '-') {
        option.name = form;
        option.flags |= OPTION_DOC | OPTION_NO_USAGE;
    } else {
        const char *name = strstr(form, "--") + 2;
        const char *value = strchr(name, '=');
        int is_optional = value && value[-1] == '[';
        option.key = form[1] == '-' ? key : form[1];
        option.name = cli_format("%.*s", (int)strcspn(name, "[="), name);
        option.arg =
            value ? cli_format("%.*s", (int)strlen(value + 1) - is_optional, value + 1) : 0;
        option.flags |= is_optional ? OPTION_ARG_OPTIONAL : 0;
    }
    return option;
}

static void store(const struct cli_option *row, const struct argp_option *option, const char *text,
                  int at) {
    const char *long_name = cli_format("--%s", option->name);
    const char *name = option->key < FIRST_KEY ? cli_format("-%c", option->key) : long_name;
    if (row->given)
        *row->given = long_name;
    if (row->flag)
        *row->flag = true;
    if (row->text)
        *row->text = text;
    if (row->repeated)
        *ARRAY_ADD(*row->repeated) = text;
    if (row->number.into)
        *row->number.into = cli_option_number(name, text, row->number.least, row->number.most);
    if (row->size.into)
        *row->size.into = cli_option_size(name, text, row->size.least, row->size.most);
    if (row->take)
        row->take((struct cli_value){name, text, row->context, at});
}

/* NOLINTBEGIN(readability-non-const-parameter): argp chooses the type. */
static error_t on_argument(int key, char *text, struct argp_state *state) {
    struct parse *parse = state->input;
    if (key == ARGP_KEY_ARG) {
        *ARRAY_ADD(parse->operands) = text;
        if (parse->operands.count == parse->syntax->command_at)
            while (state->next < state->argc)
                *ARRAY_ADD(parse->operands) = state->argv[state->next++];
        parse->next = state->next;
        return 0;
    }
    for (uint32_t i = 0; i < parse->options.count; i++) {
        if (parse->options.items[i].key == key) {
            store(&parse->syntax->options[i], &parse->options.items[i], text, state->next - 1);
            parse->next = state->next;
            return 0;
        }
    }
    return ARGP_ERR_UNKNOWN;
}

static error_t on_argument_to_explain(int key, char *text, struct argp_state *state) {
    (void)text;
    if (key == ARGP_KEY_NO_ARGS)
        argp_state_help(state, stderr,
                        (ARGP_HELP_STD_HELP & ~ARGP_HELP_EXIT_OK) | ARGP_HELP_EXIT_ERR);
    return 0;
}
/* NOLINTEND(readability-non-const-parameter) */

/* argp prints the help that `word` asks for, or what is wrong with it. With NULL, the help is the
 * complaint. */
static _Noreturn void explain(struct argp parser, char *command, char *word) {
    parser.parser = on_argument_to_explain;
    argp_err_exit_status = CLI_USAGE;
    (void)argp_parse(&parser, word ? 2 : 1, (char *[]){command, word, NULL}, 0, NULL, NULL);
    exit(CLI_USAGE);
}

/* Ends the command if `word` looks like an option that is mistyped. */
static void suggest(const struct parse *parse, const char *word) {
    struct texts names = {0};
    TEXTS_ADD(&names, "help", "usage", "version");
    ARRAY_EACH (option, parse->options)
        if (option->key && option->doc)
            *ARRAY_ADD(names) = option->name;
    int length = (int)strcspn(word, "=");
    const char *meant = strcmp(word, "-h") == 0 ? "help" : NULL;
    if (length > 2)
        meant = cli_suggest(word + strspn(word, "-"), names.items, names.count);
    /* Of a name that is only ambiguous, or has a value that it does not take, argp says more. */
    if (meant && (word[1] != '-' || strncmp(meant, word + 2, (size_t)length - 2) != 0))
        exit(CLI_FAIL(CLI_USAGE, "no option is called '%.*s'; did you mean --%s?", length, word,
                      meant));
}

struct texts cli_parse(const struct cli_syntax *syntax, int argc, char **argv) {
    struct parse parse = {.syntax = syntax, .next = 1};
    for (const struct cli_option *row = syntax->options; row->form || row->help; row++)
        *ARRAY_ADD(parse.options) = translate(row, FIRST_KEY + (int)(row - syntax->options));
    (void)ARRAY_ADD(parse.options);
    struct argp parser = {parse.options.items, on_argument, syntax->operands, .doc = syntax->help};
    if (argp_parse(&parser, argc, argv, ARGP_SILENT | ARGP_IN_ORDER, NULL, &parse) != 0) {
        suggest(&parse, argv[parse.next]);
        explain(parser, argv[0], argv[parse.next]);
    }
    if (parse.operands.count && !syntax->operands)
        cli_refuse("Too many arguments");
    if (!parse.operands.count && syntax->needs_operand)
        explain(parser, argv[0], NULL);
    return parse.operands;
}
