/* `braid env`: the settings for a job that another launcher starts. */
#include "cmd/env/env.h"
#include "launch/launch.h"

#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

static const char *form; /* the option that chose it */
static const char *network, *service;
static bool for_cluster;
static const char *folder = "\"$HOME/.local/share\""; /* for the nodes' shells */
static struct remote remote;

static void take_form(struct cli_value value) {
    if (form && strcmp(form, value.option) != 0)
        cli_refuse("choose one form of output");
    form = value.option;
}

static void take_service(struct cli_value value) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    if (!*value.text || value.text[strspn(value.text, allowed)])
        cli_refuse("--compose takes a service's name, of letters, digits and any of ._-");
    if (service)
        cli_refuse("--compose takes one service");
    take_form(value);
    service = value.text;
}

static void take_sparkrun(struct cli_value value) {
    if (value.text && *value.text != '/')
        cli_refuse("--sparkrun takes the whole path of the cache on the nodes");
    take_form(value);
    for_cluster = true;
    folder = value.text ? cli_quote(value.text) : "\"${HF_HOME:-$HOME/.cache/huggingface}\"";
}

static bool form_is(const char *option) {
    return form && strcmp(form, option) == 0;
}

static const struct cli_option options[] = {
    {"--shell", "Lines for a POSIX shell to evaluate (the default)", .take = take_form},
    {"--docker", "Flags for `docker run`", .take = take_form},
    {"--compose=SERVICE", "An override file for Docker Compose", .take = take_service},
    {"--sparkrun[=CACHE]",
     "Options for `sparkrun run`, whose cache_dir is CACHE; implies --cluster",
     .take = take_sparkrun},
    {"--env-file", "NAME=VALUE lines, as for systemd", .take = take_form},
    {"--json", "The settings as a JSON object", .take = take_form},
    {"--network=DEVICE", "The device for plain TCP, or none (braid0, or else wired management)",
     .text = &network},
    {"--library", "Print only the library's path", .take = take_form},
    {"--cluster",
     "Put the library at one path on every node, and print only what adds Braid to a "
     "launcher that sets the network itself",
     .flag = &for_cluster},
    REMOTE_OPTIONS(&remote),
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

static bool is_for_container(void) {
    return form_is("--docker") || form_is("--compose");
}

static int find_here(struct env_library *library) {
    static struct utsname system;
    char *path = remote_own_library() ? realpath(remote_own_library(), NULL) : NULL;
    if (!path)
        return CLI_FAIL(CLI_FAULT, "there is no libnccl.so.2 beside %s", remote_own_command());
    library->path = cli_keep(path);
    uname(&system);
    TEXTS_ADD(&library->machines, system.machine);
    return CLI_OK;
}

static bool can_name(const char *library) {
    /* Launchers pass these flags through a shell for some nodes, and not for others. */
    if (for_cluster && form_is("--docker") &&
        (strchr(library, ',') || strcmp(cli_quote(library), library) != 0))
        return CLI_FAIL(false, "these flags cannot name %s without quotes; use `braid run`",
                        cli_printable(library));
    if (strpbrk(library, is_for_container() ? ":\n" : " :\n"))
        return CLI_FAIL(false,
                        "LD_PRELOAD cannot name %s, which has a space or a colon; install Braid "
                        "elsewhere, or use `braid run`",
                        library);
    return true;
}

static int print_settings(struct env_library library) {
    struct texts settings = {0};
    launch_settings_for_library(&settings,
                                is_for_container() ? LAUNCH_MOUNTED_LIBRARY : library.path);
    if (!can_name(library.path) || (!for_cluster && !add_network(&settings, network)))
        return CLI_FAULT;
    if (form_is("--json"))
        return env_print_json(settings, library);
    if (form_is("--env-file"))
        env_print_file(settings, library);
    else if (form_is("--compose"))
        env_print_compose(settings, library, service);
    else if (form_is("--docker") && for_cluster)
        env_print_docker_extras(settings, library);
    else if (form_is("--docker"))
        env_print_docker(settings, library);
    else
        env_print_shell(settings, library);
    return cli_flush(stdout, "settings");
}

int cli_env(int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .options = options,
        .help = "Print the settings that put Braid in NCCL's place, for a job that `braid run` "
                "does not start. They are this node's, or with --cluster every node's.\v"
                "Examples:\n"
                "  eval \"$(braid env)\" && torchrun ...\n"
                "  docker run $(braid env --docker) IMAGE ...\n"
                "  flags=$(braid env --sparkrun) && sparkrun run RECIPE $flags\n"
                "  braid env --cluster --compose vllm > compose.override.yaml"};
    cli_parse(&syntax, argc, argv);
    for_cluster |= remote.count || remote.rsh;
    if (for_cluster && network)
        cli_refuse("--network is for one node, and cannot go with a cluster");

    struct env_library library = {0};
    int status = for_cluster ? env_place_library(&remote, folder, &library) : find_here(&library);
    if (status != CLI_OK)
        return status;
    if (form_is("--library"))
        puts(library.path);
    else if (form_is("--sparkrun"))
        env_print_sparkrun();
    else
        return print_settings(library);
    return cli_flush(stdout, "settings");
}
