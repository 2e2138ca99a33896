/* The `braid` command: finds the subcommand, and hands it the rest of the arguments. */
#include "cli.h"

#include <string.h>

#include "ssh/remote.h"

#define ROW(name, run, summary) {name, run, summary},
static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {CLI_COMMANDS(ROW)};

static const struct command *find_command(const char *name) {
    const char *listed[COUNT_OF(commands)];
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
        listed[i] = commands[i].summary ? commands[i].name : NULL;
    }
    const char *meant = cli_suggest(name, listed, COUNT_OF(listed));
    if (meant)
        cli_refuse("no command is called '%s'; did you mean `braid %s`?", name, meant);
    cli_refuse("no command is called '%s'", name);
}

int main(int argc, char **argv) {
    remote_prompt_forward(argc, argv);
    struct cli_option rows[COUNT_OF(commands) + 3] = {{.help = "Commands:"}};
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        rows[i + 1] = (struct cli_option){.form = commands[i].name, .help = commands[i].summary};
    rows[COUNT_OF(commands) + 1].help = "Options:";
    const struct cli_syntax syntax = {
        .options = rows,
        .operands = "COMMAND [ARGUMENT...]",
        .command_at = 1,
        .needs_operand = true,
        .help = "Collective communication for clusters of DGX Spark and other GB10 machines.\v"
                "`braid COMMAND --help` describes a command. The exit status is 0 for success, 1 "
                "for a fault and 2 for wrong usage.\n\n"
                "Example:\n"
                "  braid up --hosts a,b,c,d && braid run -- python3 train.py"};
    int count = (int)cli_parse(&syntax, argc, argv).count;
    char **words = argv + argc - count;
    const struct command *command = find_command(words[0]);
    program_invocation_short_name = words[0] = cli_format("braid %s", command->name);
    return command->run(count, words);
}
