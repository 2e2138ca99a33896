/* The `braid` command: finds the subcommand, and hands it the rest of the arguments. */
#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ssh/remote.h"

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"map", cli_map, "Find which port is cabled to which, and draw the cluster"},
    {"up", cli_up, "Give the fabric addresses that fit its cables, and prove them"},
    {"down", cli_down, "Put back what `braid up` found"},
    {"doctor", cli_doctor, "Find a cluster's faults, and say how to mend them"},
    {"doctor-rank", cli_doctor_rank, NULL},
    {"bench", cli_bench, "Time and check a collective operation"},
    {"cp", cli_cp, "Send a folder or a container image to every node at once"},
    {"cp-rank", cli_cp_rank, NULL},
    {"env", cli_env, "Print the settings that put Braid in NCCL's place"},
    {"logs", cli_logs, "Print the output of a detached job"},
    {"run", cli_run, "Start a program on every node"},
    {"run-rank", cli_run_rank, NULL},
    {"stop", cli_stop, "End a detached job"},
    {"top", cli_top, "Watch the running jobs, the halves and the GPUs"},
    {"lab", cli_lab, "Run a command on an emulated cluster"},
    {"node", cli_node, NULL}, /* for other commands, so not in the help */
    {"plan", cli_plan, "Show the schedule and predicted time for a topology and size"},
};

const char *argp_program_version = "braid " BRAID_VERSION;

struct choice {
    const struct command *command;
    int at; /* its place among the arguments */
};

static error_t on_argument(int key, char *text, struct argp_state *state) {
    struct choice *choice = state->input;
    if (key == ARGP_KEY_NO_ARGS)
        argp_state_help(state, stderr,
                        (ARGP_HELP_STD_HELP & ~ARGP_HELP_EXIT_OK) | ARGP_HELP_EXIT_ERR);
    if (key != ARGP_KEY_ARG)
        return ARGP_ERR_UNKNOWN;
    const char *names[COUNT_OF(commands)];
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        names[i] = commands[i].summary ? commands[i].name : NULL;
        if (strcmp(text, commands[i].name) == 0)
            choice->command = &commands[i];
    }
    const char *meant = choice->command ? NULL : cli_suggest(text, names, COUNT_OF(names));
    if (meant)
        argp_error(state, "no command is called '%s'; did you mean `braid %s`?", text, meant);
    if (!choice->command)
        argp_error(state, "no command is called '%s'", text);
    choice->at = state->next - 1;
    state->next = state->argc;
    return 0;
}

int main(int argc, char **argv) {
    remote_prompt_forward(argc, argv);
    struct argp_option help[COUNT_OF(commands) + 3] = {{.doc = "Commands:", .group = 1}};
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        help[i + 1] = (struct argp_option){.name = commands[i].name,
                                           .flags = OPTION_DOC | OPTION_NO_USAGE |
                                                    (commands[i].summary ? 0 : OPTION_HIDDEN),
                                           .doc = commands[i].summary};
    help[COUNT_OF(commands) + 1] = (struct argp_option){.doc = "Options:", .group = -1};
    const struct argp parser = {
        .options = help,
        .parser = on_argument,
        .args_doc = "COMMAND [ARGUMENT...]",
        .doc = "Collective communication for clusters of DGX Spark and other GB10 machines.\v"
               "`braid COMMAND --help` describes a command. The exit status is 0 for success, 1 "
               "for a fault and 2 for wrong usage.\n\n"
               "Example:\n"
               "  braid up --hosts a,b,c,d && braid run -- python3 train.py"};

    struct choice choice = {0};
    argp_err_exit_status = CLI_USAGE;
    if (cli_parse_arguments(&parser, argc, argv, ARGP_IN_ORDER, &choice) != 0 || !choice.command)
        return CLI_USAGE;

    static char name[32];
    base_format(name, sizeof name, "braid %s", choice.command->name);
    program_invocation_short_name = argv[choice.at] = name;
    return choice.command->run(argc - choice.at, argv + choice.at);
}
