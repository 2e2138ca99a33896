/* `braid env`: this node's settings, for a job that another launcher starts. */
#include "cmd/run/run.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOUNTED "/opt/braid/lib"

enum form { SHELL = 256, DOCKER, ENV_FILE, JSON };
enum { NETWORK = JSON + 1, LIBRARY };

static const struct argp_option flags[] = {
    {"shell", SHELL, 0, 0, "Lines for a POSIX shell to evaluate (the default)", 0},
    {"docker", DOCKER, 0, 0, "Flags for `docker run`", 0},
    {"env-file", ENV_FILE, 0, 0, "NAME=VALUE lines, for systemd or Docker Compose", 0},
    {"json", JSON, 0, 0, "The settings as a JSON object", 0},
    {"network", NETWORK, "DEVICE", 0, "The device for plain TCP, or none (wired management)", 0},
    {"library", LIBRARY, 0, 0, "Print only the library's path", 0},
    {0},
};

struct options {
    int form;
    const char *network;
};

// NOLINTNEXTLINE(readability-non-const-parameter): argp gives the type
static error_t on_option(int key, char *text, struct argp_state *state) {
    struct options *options = state->input;
    if (key < SHELL || key > LIBRARY)
        return ARGP_ERR_UNKNOWN;
    if (key == NETWORK)
        options->network = text;
    else if (options->form && options->form != key)
        argp_error(state, "choose one form of output");
    else
        options->form = key;
    return 0;
}

/* One node cannot prove that a network joins every pair, and only its fabric is likely not to. */
static bool add_network(struct run_words *settings, const char *wanted) {
    const struct job_address *chosen = NULL;
    if (wanted && strcmp(wanted, "none") == 0)
        return true;
    struct job_addresses addresses = job_list_addresses();
    ARRAY_EACH (address, addresses) {
        bool is_management = address->network == JOB_WIRED || address->network == JOB_WIFI;
        if (!chosen && (wanted ? strcmp(wanted, address->device) == 0 : is_management))
            chosen = address;
    }
    if (!chosen && wanted)
        return CLI_FAIL(false, "this machine has no device %s with an address", wanted);
    if (!chosen)
        return CLI_FAIL(true, "warning: this machine has no management network, so none is named "
                              "for Gloo and Ray; give --network");
    run_warn_of_network("this machine", chosen);
    run_settings_for_network(settings, chosen->device, chosen->address);
    return true;
}

static void print_docker(const struct run_words *settings, const char *library) {
    printf("--network host --ipc host --ulimit memlock=-1:-1 --cap-add IPC_LOCK%s%s",
           access("/dev/nvidiactl", F_OK) == 0 ? " --gpus all" : "",
           access("/dev/infiniband", F_OK) == 0 ? " --device /dev/infiniband" : "");
    printf(" -v %s -e LD_PRELOAD=" MOUNTED "/libnccl.so.2",
           cli_quote(cli_format("%s:" MOUNTED "/libnccl.so.2:ro", library)));
    /* No value here needs quotes, so that $(braid env --docker) works without eval. */
    for (uint32_t i = 0; i < settings->count; i++) {
        const char *value = strchr(settings->items[i], '=') + 1;
        printf(" -e %.*s%s", (int)(value - settings->items[i]), settings->items[i],
               cli_quote(value));
    }
    putchar('\n');
}

/* It keeps what the two lists hold, and changes nothing when it is evaluated again. */
static void print_shell(const struct run_words *settings, const char *library, const char *folder) {
    const char *const lists[][2] = {{"LD_PRELOAD", library}, {"LD_LIBRARY_PATH", folder}};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const char *name = lists[i][0];
        const char *first = cli_quote(lists[i][1]);
        printf("case \":${%s-}:\" in :%s:*) ;; *) %s=%s${%s:+:$%s} ;; esac; export %s;\n", name,
               first, name, first, name, name, name);
    }
    for (uint32_t i = 0; i < settings->count; i++) {
        const char *value = strchr(settings->items[i], '=') + 1;
        printf("export %.*s%s;\n", (int)(value - settings->items[i]), settings->items[i],
               cli_quote(value));
    }
}

static int print_plain(const struct run_words *settings, const char *library, bool as_json) {
    struct run_words all = {0};
    json_t *object = json_object();
    run_words_add(&all, cli_format("LD_PRELOAD=%s", library));
    run_words_add_all(&all, settings->items);
    for (uint32_t i = 0; i < all.count; i++) {
        char *value = cli_format("%s", all.items[i]);
        const char *name = strsep(&value, "=");
        cli_set_text(object, name, value);
        if (!as_json)
            puts(all.items[i]);
    }
    if (as_json)
        return cli_json_print(stdout, object);
    json_decref(object);
    return CLI_OK;
}

int cli_env(int argc, char **argv) {
    static const struct argp parser = {
        .options = flags,
        .parser = on_option,
        .doc = "Print the settings that put Braid in NCCL's place on this node, for a job that "
               "`braid run` does not start.\v"
               "Examples:\n"
               "  eval \"$(braid env)\" && torchrun ...\n"
               "  docker run $(braid env --docker) IMAGE ..."};
    struct options options = {0};
    struct run_words settings = {0};
    if (cli_parse_arguments(&parser, argc, argv, 0, &options) != 0)
        return CLI_USAGE;
    char *library = remote_own_library() ? realpath(remote_own_library(), NULL) : NULL;
    if (!library)
        return CLI_FAIL(CLI_FAULT, "there is no libnccl.so.2 beside %s", remote_own_command());
    cli_keep(library);
    if (options.form == LIBRARY)
        return puts(library) >= 0 && fflush(stdout) == 0 ? CLI_OK : CLI_FAULT;
    if (strpbrk(library, options.form == DOCKER ? ":\n" : " :\n"))
        return CLI_FAIL(CLI_FAULT,
                        "LD_PRELOAD cannot name %s, which has a space or a colon; install Braid "
                        "elsewhere, or use `braid run`",
                        library);
    run_settings_for_library(&settings, options.form == DOCKER ? MOUNTED "/libnccl.so.2" : library);
    if (!add_network(&settings, options.network))
        return CLI_FAULT;
    int status = CLI_OK;
    if (options.form == DOCKER)
        print_docker(&settings, library);
    else if (options.form == ENV_FILE || options.form == JSON)
        status = print_plain(&settings, library, options.form == JSON);
    else
        print_shell(&settings, library,
                    cli_format("%.*s", (int)(strrchr(library, '/') - library), library));
    return fflush(stdout) == 0 ? status : CLI_FAIL(CLI_FAULT, "cannot write the settings: %m");
}
