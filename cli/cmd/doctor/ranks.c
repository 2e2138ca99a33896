#include "cmd/doctor/ranks.h"

#include <string.h>

int64_t doctor_rank_duration;

int cli_doctor_rank(int argc, char **argv) {
    uint64_t milliseconds;
    bool soaks = argc > 3 && strcmp(argv[1], "soak") == 0;
    bool times = argc > 3 && strcmp(argv[1], "gpu") == 0;
    if ((!soaks && !times) || !cli_parse_number(argv[2], &milliseconds) || milliseconds > INT32_MAX)
        return CLI_FAIL(CLI_USAGE, "`braid doctor --deep` runs this command, on each node");
    doctor_rank_duration = (int64_t)milliseconds * MILLISECOND;
    argv[2] = argv[0];
    return bench_command(argc - 2, argv + 2, soaks ? doctor_soak_rank : doctor_gpu_rank);
}
