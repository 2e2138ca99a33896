/* `braid top-node MILLISECONDS`: prints this node's report at each interval, until stdin ends. */
#include "cmd/top/top.h"

#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

#include "fabric/fabric.h"

static json_t *sample(const json_t *before, double seconds) {
    uint32_t hidden;
    json_t *processes = top_pages_sample(json_object_get(before, "processes"), &hidden);
    return json_pack(
        "{so so si so so}", "namespace", json_sprintf("%016" PRIx64, fabric_namespace()),
        "processes", processes, "hidden", (int)hidden, "halves",
        top_halves_sample(json_object_get(before, "halves"), seconds), "gpus", top_gpus_sample());
}

int cli_top_node(int argc, char **argv) {
    uint64_t interval;
    if (argc != 2 || !cli_parse_number(argv[1], &interval) || interval > INT32_MAX)
        return CLI_FAIL(CLI_USAGE, "`braid top` runs this command, on each node");
    (void)!nice(10);
    json_decref(top_gpus_sample()); /* NVML is slow to start */
    int64_t sampled_at = base_now();
    json_t *report = sample(NULL, 1);
    while (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, (int)interval) == 0) {
        json_t *before = report;
        int64_t now = base_now();
        report = sample(before, (double)(now - sampled_at) / SECOND);
        sampled_at = now;
        json_decref(before);
        if (putchar('\n') == EOF || json_dumpf(report, stdout, JSON_COMPACT) != 0 ||
            putchar('\n') == EOF || fflush(stdout) != 0)
            break;
    }
    json_decref(report);
    return CLI_OK;
}
