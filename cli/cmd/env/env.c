/* `braid env`: this node's settings, for a job that another launcher starts. */
#include "launch/launch.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *form; /* the option that chose it */
static const char *network;

static void take_form(struct cli_value value) {
    if (form && strcmp(form, value.option) != 0)
        cli_refuse("choose one form of output");
    form = value.option;
}

static bool form_is(const char *option) {
    return form && strcmp(form, option) == 0;
}

static const struct cli_option options[] = {
    {"--shell", "Lines for a POSIX shell to evaluate (the default)", .take = take_form},
    {"--docker", "Flags for `docker run`", .take = take_form},
    {"--env-file", "NAME=VALUE lines, for systemd or Docker Compose", .take = take_form},
    {"--json", "The settings as a JSON object", .take = take_form},
    {"--network=DEVICE", "The device for plain TCP, or none (braid0, or else wired management)",
     .text = &network},
    {"--library", "Print only the library's path", .take = take_form},
    {0},
};

/* One node cannot prove that a network joins every pair, and only its fabric is likely not to. */
static bool add_network(struct texts *settings, const char *wanted) {
    const struct job_address *chosen = NULL;
    if (wanted && strcmp(wanted, "none") == 0)
        return true;
    struct job_addresses addresses = job_list_addresses();
    ARRAY_EACH (address, addresses) {
        bool joins_all = address->network != JOB_FABRIC && address->network != JOB_OTHER;
        if (!chosen && (wanted ? strcmp(wanted, address->device) == 0 : joins_all))
            chosen = address;
    }
    if (!chosen && wanted)
        return CLI_FAIL(false, "this machine has no device %s with an address", wanted);
    if (!chosen)
        return CLI_FAIL(true, "warning: this machine has no management network, so none is named "
                              "for Gloo and Ray; give --network");
    launch_warn_of_network("this machine", chosen);
    launch_settings_for_network(settings, chosen->device, chosen->address);
    return true;
}

static const char *quote_value(const char *setting) {
    const char *value = strchr(setting, '=') + 1;
    return cli_format("%.*s%s", (int)(value - setting), setting, cli_quote(value));
}

static void print_docker(struct texts settings, const char *library) {
    printf("--network host --ipc host --ulimit memlock=-1:-1 --cap-add IPC_LOCK%s%s",
           access("/dev/nvidiactl", F_OK) == 0 ? " --gpus all" : "",
           access("/dev/infiniband", F_OK) == 0 ? " --device /dev/infiniband" : "");
    printf(" -v %s -e LD_PRELOAD=" LAUNCH_MOUNTED_LIBRARY,
           cli_quote(cli_format("%s:" LAUNCH_MOUNTED_LIBRARY ":ro", library)));
    /* No value here needs quotes, so that $(braid env --docker) works without eval. */
    ARRAY_EACH (setting, settings)
        printf(" -e %s", quote_value(*setting));
    putchar('\n');
}

/* It keeps what the two lists hold, and changes nothing when it is evaluated again. */
static void print_shell(struct texts settings, const char *library) {
    const char *folder = cli_format("%.*s", (int)(strrchr(library, '/') - library), library);
    const char *const lists[][2] = {{"LD_PRELOAD", library}, {"LD_LIBRARY_PATH", folder}};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const char *name = lists[i][0];
        const char *first = cli_quote(lists[i][1]);
        printf("case \":${%s-}:\" in :%s:*) ;; *) %s=%s${%s:+:$%s} ;; esac; export %s;\n", name,
               first, name, first, name, name, name);
    }
    ARRAY_EACH (setting, settings)
        printf("export %s;\n", quote_value(*setting));
}

static int print_json(struct texts settings) {
    json_t *object = json_object();
    ARRAY_EACH (setting, settings) {
        char *value = cli_format("%s", *setting);
        const char *name = strsep(&value, "=");
        cli_set_text(object, name, value);
    }
    return cli_json_print(stdout, object);
}

int cli_env(int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .options = options,
        .help = "Print the settings that put Braid in NCCL's place on this node, for a job that "
                "`braid run` does not start.\v"
                "Examples:\n"
                "  eval \"$(braid env)\" && torchrun ...\n"
                "  docker run $(braid env --docker) IMAGE ..."};
    cli_parse(&syntax, argc, argv);
    char *library = remote_own_library() ? realpath(remote_own_library(), NULL) : NULL;
    if (!library)
        return CLI_FAIL(CLI_FAULT, "there is no libnccl.so.2 beside %s", remote_own_command());
    cli_keep(library);
    if (form_is("--library"))
        return puts(library) >= 0 && fflush(stdout) == 0 ? CLI_OK : CLI_FAULT;
    if (strpbrk(library, form_is("--docker") ? ":\n" : " :\n"))
        return CLI_FAIL(CLI_FAULT,
                        "LD_PRELOAD cannot name %s, which has a space or a colon; install Braid "
                        "elsewhere, or use `braid run`",
                        library);

    struct texts settings = {0};
    if (form_is("--env-file") || form_is("--json"))
        *ARRAY_ADD(settings) = cli_format("LD_PRELOAD=%s", library);
    launch_settings_for_library(&settings, form_is("--docker") ? LAUNCH_MOUNTED_LIBRARY : library);
    if (!add_network(&settings, network))
        return CLI_FAULT;
    if (form_is("--json"))
        return print_json(settings);
    if (form_is("--docker"))
        print_docker(settings, library);
    else if (form_is("--env-file"))
        puts(texts_join(settings, "\n"));
    else
        print_shell(settings, library);
    return cli_flush(stdout, "settings");
}
