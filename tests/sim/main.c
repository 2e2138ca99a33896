/* link_sim COUNT [FIRST]   runs COUNT seeds, from FIRST or from 1, and stops at a failure
 * link_sim --replay SEED   runs one, and prints what happens in it */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "sim.h"

/* From this many seeds on, every kind of event must have come about. */
enum { SEEDS_FOR_COVERAGE = 300, SEEDS_PER_REPORT = 100000 };

bool sim_tracing;

void sim_print(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("%8.4f  ", (double)sim.now / SECOND);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void sim_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("seed %" PRIu64 " fails at %.4f s: ", sim.seed, (double)sim.now / SECOND);
    vprintf(format, arguments);
    printf("\nreplay it with: link_sim --replay %" PRIu64 "\n", sim.seed);
    va_end(arguments);
    (void)fflush(stdout);
    _exit(1);
}

static bool parse(const char *text, uint64_t *number) {
    char *end;
    *number = strtoull(text, &end, 10);
    return text[0] >= '0' && text[0] <= '9' && !*end && *number < UINT64_MAX / 2;
}

static bool report_tallies(void) {
    bool all = true;
#define REPORT(name, text)                                                                         \
    printf("%12" PRIu64 " %s\n", sim_tallies.name, text);                                          \
    all &= sim_tallies.name > 0;
    SIM_TALLIES(REPORT)
    return all;
}

int main(int argc, char **argv) {
    uint64_t count = 1;
    uint64_t first = 1;
    sim_tracing = argc == 3 && strcmp(argv[1], "--replay") == 0;
    if (argc < 2 || argc > 3 || (!sim_tracing && !parse(argv[1], &count)) ||
        (argc == 3 && !parse(argv[2], &first))) {
        fprintf(stderr, "usage: link_sim COUNT [FIRST], or link_sim --replay SEED\n");
        return 2;
    }
    for (uint64_t done = 1; done <= count; done++) {
        sim_run(first + done - 1);
        if (done % SEEDS_PER_REPORT == 0 || done == count)
            printf("%" PRIu64 " seeds from %" PRIu64 " are clean\n", done, first);
        (void)fflush(stdout);
    }
    if (report_tallies() || count < SEEDS_FOR_COVERAGE)
        return 0;
    printf("some kind of event never came about, so the simulator has stopped testing it\n");
    return 1;
}
