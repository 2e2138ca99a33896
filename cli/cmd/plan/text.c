/* The report, for people. */
#include "util/text.h"
#include "cmd/plan/study.h"

enum { LISTED_MAX = 64 }; /* of steps, lanes or links. The JSON has them all */

/* The report comes from report.c, so a field that is missing or mistyped is a bug. */
static void require(const char *fault) {
    if (!fault)
        return;
    cli_say("the plan's report is malformed: %s", fault);
    abort();
}

static const char *text_of(const json_t *object, const char *key) {
    const char *text = NULL;
    require(cli_unpack(object, "{ss}", key, &text));
    return text;
}

static json_int_t integer_of(const json_t *object, const char *key) {
    json_int_t integer = 0;
    require(cli_unpack(object, "{sI}", key, &integer));
    return integer;
}

static double number_of(const json_t *object, const char *key) {
    double number = 0;
    require(cli_unpack(object, "{sF}", key, &number));
    return number;
}

#define SIZE_OF(object, key) cli_size_text((uint64_t)integer_of(object, key))

static void print_call(const json_t *report) {
    printf("%s of %s", text_of(report, "operation"), SIZE_OF(report, "bytes"));
    if (integer_of(report, "share_bytes") != integer_of(report, "bytes"))
        printf(" in shares of %s", SIZE_OF(report, "share_bytes"));
    if (json_is_integer(json_object_get(report, "root")))
        printf(", root %lld", integer_of(report, "root"));
    json_int_t ranks = integer_of(report, "ranks");
    printf("%s%s, on %s with %lld rank%s\n",
           json_is_true(json_object_get(report, "in_place")) ? ", in place" : "",
           json_is_true(json_object_get(report, "deterministic")) ? ", deterministic" : "",
           text_of(report, "topology"), ranks, ranks == 1 ? "" : "s");
    printf("Shape: %s\n", text_of(report, "shape"));
}

static void print_predictions(const json_t *report) {
    const json_t *assumed = json_object_get(report, "assumed"), *algorithm;
    size_t i;
    printf(
        "Algorithm: %s\n\nPredicted time: %.1f us. This is a model's figure, not a measurement.\n"
        "It assumes %g Gbit/s a half, %g Gbit/s a PCIe link, %g us a hop and %g us a message.\n",
        text_of(report, "algorithm"), number_of(report, "predicted_us"),
        number_of(assumed, "rate") / 1e9, number_of(assumed, "pcie_rate") / 1e9,
        number_of(assumed, "latency_us"), number_of(assumed, "message_us"));
    if (number_of(assumed, "launch_us") > 0)
        printf("A call between nodes also pays %g us, and %g us for each of its first %g KiB.\n",
               number_of(assumed, "launch_us"), number_of(assumed, "staging_us_per_kib"),
               number_of(assumed, "staged_bytes") / 1024);
    json_array_foreach(json_object_get(report, "algorithms"), i, algorithm) {
        const char *name = text_of(algorithm, "name");
        if (json_is_null(json_object_get(algorithm, "predicted_us")))
            printf("    %-12s does not apply\n", name);
        else
            printf("  %c %-12s %11.1f us\n", strcmp(name, text_of(report, "algorithm")) ? ' ' : '*',
                   name, number_of(algorithm, "predicted_us"));
    }
}

static void print_operands(const json_t *operands, const char *between) {
    json_t *operand;
    size_t i;
    json_array_foreach(operands, i, operand) {
        const char *kind = json_object_iter_key(json_object_iter(operand));
        printf(strcmp(kind, "rank") == 0 ? "%s%s %lld" : "%s%s@%lld", i ? between : "", kind,
               integer_of(operand, kind));
    }
}

/* Says so, where a list ends early. */
static bool is_cut_at(const json_t *list, size_t index, const char *items) {
    if (index == LISTED_MAX)
        printf("    and %zu more %s, which --json lists\n", json_array_size(list) - index, items);
    return index == LISTED_MAX;
}

static void print_lane(const json_t *lane, size_t number) {
    const json_t *step;
    size_t i;
    json_int_t chunks = integer_of(lane, "chunks");
    printf("  lane %zu: %lld chunk%s of up to %s\n", number, chunks, chunks == 1 ? "" : "s",
           SIZE_OF(lane, "chunk_bytes"));
    json_array_foreach(json_object_get(lane, "steps"), i, step) {
        if (is_cut_at(json_object_get(lane, "steps"), i, "steps"))
            break;
        printf("    %9s  ", SIZE_OF(step, "bytes"));
        print_operands(json_object_get(step, "sources"), " + ");
        printf(json_is_true(json_object_get(step, "finishes")) ? " => " : " -> ");
        print_operands(json_object_get(step, "destinations"), ", ");
        printf("\n");
    }
}

static void print_schedule(const json_t *schedule) {
    const json_t *lane;
    size_t i;
    printf("\nSchedule of rank %lld, on node %lld, with %s of rings:\n",
           integer_of(schedule, "rank"), integer_of(schedule, "node"),
           SIZE_OF(schedule, "ring_bytes"));
    json_array_foreach(json_object_get(schedule, "lanes"), i, lane) {
        if (is_cut_at(json_object_get(schedule, "lanes"), i, "lanes"))
            break;
        print_lane(lane, i);
    }
}

static void print_links(const json_t *links, const char *kind) {
    const json_t *link;
    size_t i;
    json_int_t most = 0;
    json_array_foreach(links, i, link) {
        most = MAX(most, integer_of(link, "bytes"));
    }
    if (json_array_size(links))
        printf("\nBytes on each %s, at most %s:\n", kind, cli_size_text((uint64_t)most));
    json_array_foreach(links, i, link) {
        if (is_cut_at(links, i, "links"))
            break;
        printf("  %5s -> %-5s %9s", text_of(link, "from"), text_of(link, "to"),
               SIZE_OF(link, "bytes"));
        if (integer_of(link, "relayed_bytes"))
            printf("  (%s relayed)", SIZE_OF(link, "relayed_bytes"));
        printf("\n");
    }
}

void study_print(const json_t *report) {
    const json_t *schedule;
    size_t i;
    print_call(report);
    print_predictions(report);
    json_array_foreach(json_object_get(report, "schedules"), i, schedule) {
        print_schedule(schedule);
    }
    print_links(json_object_get(report, "links"), "link");
    if (integer_of(report, "bytes_within_nodes"))
        printf("    within nodes %9s\n", SIZE_OF(report, "bytes_within_nodes"));
    print_links(json_object_get(report, "uplinks"), "uplink");
    if (json_is_true(json_object_get(json_object_get(report, "check"), "proven")))
        printf("\nProven: every output is right, and nothing races or deadlocks.\n");
}
