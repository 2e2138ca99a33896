/* What the doctor has found, merged by cause. */
#include "cmd/doctor/doctor.h"

#include <string.h>

static const char *const levels[] = {"fault", "advice", "note"};

const char *doctor_name(const struct map_half *half) {
    return cli_format("%s %s", half->node->name, half->name);
}

bool doctor_is_sound(const struct map_half *half) {
    return half && half->segment && !half->faulted;
}

static void add_place(struct result_finding *entry, const struct map_node *node,
                      const struct map_half *half) {
    node = half ? half->node : node;
    if (!node)
        return;
    struct result_place place = {node->name, half ? half->name : NULL};
    /* Each node and half has one copy of its name. */
    ARRAY_EACH (known, entry->places)
        if (known->node == place.node && known->interface == place.interface)
            return;
    *ARRAY_ADD(entry->places) = place;
    entry->node = entry->places.items[0].node;
    entry->interface = entry->places.items[0].interface;
}

static struct result_finding *find_or_add(struct doctor *doctor, const struct finding *finding) {
    ARRAY_EACH (entry, doctor->results.findings)
        if (finding->key && strcmp(entry->cause, finding->key) == 0 &&
            strcmp(entry->code, finding->code) == 0 && entry->level == levels[finding->level])
            return entry;
    struct result_finding *entry = ARRAY_ADD(doctor->results.findings);
    *entry = (struct result_finding){.level = levels[finding->level],
                                     .code = finding->code,
                                     .check = doctor->check,
                                     .cause = finding->key ? finding->key : finding->code,
                                     .seen = "",
                                     .mend = finding->mend,
                                     .confirm = finding->confirm,
                                     .at_switch = finding->at_switch};
    return entry;
}

void doctor_find(struct doctor *doctor, struct finding finding) {
    enum { SEEN_MAX = 600 };
    struct result_finding *entry = find_or_add(doctor, &finding);
    if (!strstr(entry->seen, finding.seen) && strlen(entry->seen) < SEEN_MAX)
        entry->seen = cli_join(entry->seen, "; ", finding.seen);
    add_place(entry, finding.node, finding.half);
    add_place(entry, NULL, finding.other);
    doctor->broken |= finding.breaks;
    if (finding.breaks && finding.half)
        finding.half->faulted = true;
    if (finding.breaks && finding.other)
        finding.other->faulted = true;
}

uint32_t doctor_count(const struct doctor *doctor, enum doctor_level level, const char *check) {
    uint32_t count = 0;
    ARRAY_EACH (entry, doctor->results.findings)
        count += entry->level == levels[level] && (!check || strcmp(entry->check, check) == 0);
    return count;
}

static void print_part(const char *label, const char *text, FILE *file) {
    if (text && *text)
        fprintf(file, "  %-8s %s\n", label, cli_printable(text));
}

static void print_finding(const struct result_finding *entry, FILE *file) {
    const char *places = "";
    const char *last = "";
    ARRAY_EACH (place, entry->places) {
        if (strcmp(place->node, last) != 0)
            places = cli_join(places, ", ", place->node);
        if (place->interface)
            places = cli_join(places, " ", place->interface);
        last = place->node;
    }
    fprintf(file, "\n%s [%s] %s\n", entry->level, entry->code, cli_printable(places));
    print_part("seen", entry->seen, file);
    print_part("mend", entry->mend, file);
    print_part("switch", entry->at_switch, file);
    print_part("confirm", entry->confirm, file);
}

void doctor_print_findings(const struct doctor *doctor, FILE *file) {
    for (size_t level = 0; level < COUNT_OF(levels); level++)
        ARRAY_EACH (entry, doctor->results.findings)
            if (entry->level == levels[level])
                print_finding(entry, file);
}
