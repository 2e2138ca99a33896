/* What `up` and `down` share: their flags, and the checks before any change. */
#include "cmd/up/up.h"

#include <string.h>

enum { DRY = 0x100, FORCE, JSON, NO_PERSIST, ROUTES, NO_ROUTES, MTU, LISTEN, SKIP_MISSING };

static const struct argp_option up_flags[] = {
    {"yes", 'y', 0, 0, "Do not ask", 0},
    {"dry-run", DRY, 0, 0, "Show the change, and stop", 0},
    {"force", FORCE, 0, 0,
     "Go on while a job runs, though the users differ, or past an edited file", 0},
    {"json", JSON, 0, 0, "Print the change as JSON; the text goes to stderr", 0},
    {"no-persist", NO_PERSIST, 0, 0, "Set the running kernel only", 0},
    {"routes", ROUTES, 0, 0, "Give each node an address that all reach over the fabric", 0},
    {"no-routes", NO_ROUTES, 0, 0, "Take those away again", 0},
    {"mtu", MTU, "N", 0, "The MTU (9000)", 0},
    {"listen", LISTEN, "SECONDS", 0, "Learn each node's leaf switch; most give their name in 30 s",
     0},
    {0}};

static const struct argp_option down_flags[] = {
    {"yes", 'y', 0, 0, "Do not ask", 0},
    {"dry-run", DRY, 0, 0, "Show the change, and stop", 0},
    {"force", FORCE, 0, 0, "Go on while a job runs, and overwrite files edited since", 0},
    {"json", JSON, 0, 0, "Print the change as JSON; the text goes to stderr", 0},
    {"skip-missing", SKIP_MISSING, 0, 0, "Leave out the nodes that cannot be reached", 0},
    {0}};

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct up *up = state->input;
    const struct {
        int key;
        bool *flag;
    } switches[] = {{'y', &up->yes},
                    {DRY, &up->dry},
                    {FORCE, &up->force},
                    {JSON, &up->json},
                    {NO_PERSIST, &up->no_persist},
                    {SKIP_MISSING, &up->skip_missing}};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        if (switches[i].key == key) {
            *switches[i].flag = true;
            return 0;
        }
    }
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &up->map.remote;
    else if (key == ROUTES || key == NO_ROUTES)
        up->routes = key == ROUTES ? UP_ROUTES_ON : UP_ROUTES_OFF;
    else if (key == MTU)
        up->mtu = cli_option_number(state, "--mtu", text, 1280, 9978);
    else if (key == LISTEN)
        up->listen_seconds = cli_option_number(state, "--listen", text, 1, 600);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

bool up_parse(struct up *up, bool down, int argc, char **argv) {
    static const struct argp_child children[] = {{.argp = &remote_argp}, {0}};
    const struct argp parser = {
        .options = down ? down_flags : up_flags,
        .parser = on_option,
        .children = children,
        .doc = down
                   ? "Put back what `braid up` found: addresses, routes, files and keys.\v"
                     "Example:\n  braid down --dry-run"
                   : "Give the fabric's ports addresses that fit the cabling, prove them, and make "
                     "the keys. If anything fails, every node returns to how it was.\v"
                     "Example:\n  braid up --hosts spark1,spark2,spark3"};
    return cli_parse_arguments(&parser, argc, argv, 0, up) == 0;
}

int up_confirm(const struct up *up) {
    char answer[16];
    const char *nothing = up->recovered ? "nothing more" : "nothing";
    if (up->yes)
        return CLI_OK;
    (void)fflush(stdout);
    fputs("Make these changes? [y/N] ", stderr);
    if (!fgets(answer, sizeof answer, stdin)) {
        fputc('\n', stderr);
        return CLI_FAIL(CLI_USAGE, "%s was changed, as there was no answer; give --yes", nothing);
    }
    answer[strcspn(answer, " \r\n")] = '\0';
    return !strcasecmp(answer, "y") || !strcasecmp(answer, "yes")
               ? CLI_OK
               : CLI_FAIL(CLI_FAULT, "%s was changed", nothing);
}

bool up_check_idle(struct up *up) {
    const char *job = map_find_job(&up->map);
    return !job || up->force || up->dry ||
           CLI_FAIL(false, "a job is running, %s; stop it, or give --force", job);
}
