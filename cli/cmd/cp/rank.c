/* `braid cp-rank [OPTION...] FIRST_RELAY SOURCE DEST`: one rank of a copy. */
#include "cmd/cp/cp.h"

int cli_cp_rank(int argc, char **argv) {
    struct bootstrap_id id;
    uint64_t rank;
    uint64_t size;
    uint64_t first_relay;
    const struct cli_option options[] = {CP_OPTIONS(&cp_asked), {0}};
    const struct cli_syntax syntax = {.options = options, .operands = "FIRST_RELAY SOURCE DEST"};
    struct texts operands = cli_parse(&syntax, argc, argv);
    if (operands.count != 3 || !cli_parse_number(operands.items[0], &first_relay) ||
        sodium_init() < 0 || !launch_id_take(&id) || !cli_parse_number(cli_getenv("RANK"), &rank) ||
        !cli_parse_number(cli_getenv("WORLD_SIZE"), &size) || !remote_own_library())
        return CLI_FAIL(CLI_USAGE, "`braid cp` runs this command, on each node");
    cp_asked.source = operands.items[1];
    cp_asked.destination = cp_path_expand(operands.items[2]);
    cp_rank = (uint32_t)rank;
    cp_is_relay = rank >= first_relay;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    cp_join(&id, (uint32_t)size);
    if (cp_asked.image)
        cp_image();
    else
        cp_files();
    cp_leave();
    return CLI_OK;
}
