/* A command's arguments. One table of options feeds the parser, the help and the suggestions for
 * mistyped names. Whatever is wrong here ends the command as wrong usage. */
#pragma once

#include "util/array.h"

/* An option, as the user gave it. */
struct cli_value {
    const char *option; /* as messages call it: "-n", or "--name" if it has no letter */
    const char *text;   /* or NULL */
    void *context;      /* the row's */
    int at;             /* the place of its last word among the arguments */
};

/* A row with no `form` is a heading, and one with no `help` is hidden. All zeros end a table. */
struct cli_option {
    const char *form; /* such as "--json", "-n --ranks=N" or "--nccl[=LIB]"; or a subcommand */
    const char *help;

    /* Where the value goes. */
    bool *flag;
    const char **text;
    struct texts *repeated;
    struct {
        uint32_t *into, least, most;
    } number;
    struct {
        uint64_t *into, least, most;
    } size;
    void (*take)(struct cli_value value);
    void *context;

    const char **given; /* gets "--name", for rules about which options go together */
};

struct cli_syntax {
    const struct cli_option *options;
    const char *operands; /* their forms, one to a line; or NULL if there are none */
    const char *help;     /* what follows a '\v' comes after the options */
    uint32_t command_at;  /* this operand, counted from 1, and all after it are another command */
    bool needs_operand;   /* with none, the help is the complaint */
};

/* Returns the operands. It ends the command after --help and its like. */
struct texts cli_parse(const struct cli_syntax *syntax, int argc, char **argv);
/* Says what is wrong with the arguments, and where to find help. */
_Noreturn void cli_refuse(const char *format, ...) PRINTF_LIKE(1, 2);

/* An option's value, within limits. */

uint32_t cli_option_number(const char *option, const char *text, uint32_t least, uint32_t most);
uint64_t cli_option_size(const char *option, const char *text, uint64_t least, uint64_t most);
/* The place of `text` among the names of some kind of thing. */
uint32_t cli_option_choice(const char *kind, const char *text, struct texts names);
