/* `braid cp-rank files|compare|image SOURCE DEST FIRST_RELAY`: one rank of a copy. */
#include "cmd/cp/cp.h"

int cli_cp_rank(int argc, char **argv) {
    struct bootstrap_id id;
    uint64_t rank;
    uint64_t size;
    uint64_t first_relay;
    if (argc != 5 || !cli_parse_number(argv[4], &first_relay) || sodium_init() < 0 ||
        !launch_id_take(&id) || !cli_parse_number(cli_getenv("RANK"), &rank) ||
        !cli_parse_number(cli_getenv("WORLD_SIZE"), &size) || !remote_own_library())
        return CLI_FAIL(CLI_USAGE, "`braid cp` runs this command, on each node");
    cp_rank = (uint32_t)rank;
    cp_is_relay = rank >= first_relay;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    cp_join(&id, (uint32_t)size);
    const char *path = argv[cp_rank ? 3 : 2];
    if (strcmp(argv[1], "image") == 0)
        cp_image(path);
    else
        cp_files(path, strcmp(argv[1], "compare") == 0);
    cp_leave();
    return CLI_OK;
}
