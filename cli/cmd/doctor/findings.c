/* What the doctor has found, as JSON and for people. */
#include "cmd/doctor/doctor.h"

#include <stdarg.h>
#include <string.h>

static const char *const levels[] = {"fault", "advice", "note"};

const char *doctor_on(const struct map_node *node, const char *format, ...) {
    char command[BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    return cli_format("on %s: %s", node->name, command);
}

const char *doctor_name(const struct map_half *half) {
    return cli_format("%s %s", half->node->name, half->name);
}

bool doctor_is_sound(const struct map_half *half) {
    return half && half->segment && !half->faulted;
}

static void add_place(json_t *entry, const struct map_node *node, const struct map_half *half) {
    json_t *places = json_object_get(entry, "places");
    node = half ? half->node : node;
    if (!node)
        return;
    json_t *place = cli_json_keep(json_pack("{so ss?}", "node", cli_json_text(node->name),
                                            "interface", half ? half->name : NULL));
    JSON_EACH (known, places)
        if (json_equal(known, place))
            return;
    if (!json_array_size(places))
        json_object_update(entry, place);
    json_array_append(places, place);
}

static json_t *find_or_add(struct doctor *doctor, const struct finding *finding) {
    JSON_EACH (entry, finding->key ? doctor->findings : NULL)
        if (!strcmp(cli_text_at(entry, "code"), finding->code) &&
            !strcmp(cli_text_at(entry, "level"), levels[finding->level]) &&
            !strcmp(cli_text_at(entry, "cause"), finding->key))
            return entry;
    json_t *entry = json_pack("{ss ss ss sn sn s[]}", "level", levels[finding->level], "code",
                              finding->code, "check", doctor->rung, "node", "interface", "places");
    cli_set_text(entry, "cause", finding->key ? finding->key : finding->code);
    cli_set_text(entry, "seen", NULL);
    cli_set_text(entry, "mend", finding->mend);
    cli_set_text(entry, "confirm", finding->confirm);
    cli_set_text(entry, "at_switch", finding->at_switch);
    json_array_append_new(doctor->findings, entry);
    return entry;
}

void doctor_find(struct doctor *doctor, struct finding finding) {
    enum { SEEN_MAX = 600 };
    json_t *entry = find_or_add(doctor, &finding);
    const char *seen = cli_text_at(entry, "seen");
    if (!strstr(seen, finding.seen) && strlen(seen) < SEEN_MAX)
        cli_set_text(entry, "seen", cli_join(seen, "; ", finding.seen));
    add_place(entry, finding.node, finding.half);
    add_place(entry, NULL, finding.other);
    doctor->broken |= finding.breaks;
    if (finding.breaks && finding.half)
        finding.half->faulted = true;
    if (finding.breaks && finding.other)
        finding.other->faulted = true;
}

uint32_t doctor_count(const struct doctor *doctor, enum doctor_level level, const char *rung) {
    uint32_t count = 0;
    JSON_EACH (entry, doctor->findings)
        count += !strcmp(cli_text_at(entry, "level"), levels[level]) &&
                 (!rung || !strcmp(cli_text_at(entry, "check"), rung));
    return count;
}

static void print_finding(const json_t *entry, FILE *file) {
    static const char *const parts[][2] = {
        {"seen", "seen"}, {"mend", "mend"}, {"at_switch", "switch"}, {"confirm", "confirm"}};
    const char *places = "";
    const char *last = "";
    JSON_EACH (place, json_object_get(entry, "places")) {
        const char *node = cli_text_at(place, "node");
        places = strcmp(node, last) == 0 ? places : cli_join(places, ", ", node);
        places = *cli_text_at(place, "interface")
                     ? cli_join(places, " ", cli_text_at(place, "interface"))
                     : places;
        last = node;
    }
    fprintf(file, "\n%s [%s] %s\n", cli_text_at(entry, "level"), cli_text_at(entry, "code"),
            cli_printable(places));
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (*cli_text_at(entry, parts[i][0]))
            fprintf(file, "  %-8s %s\n", parts[i][1],
                    cli_printable(cli_text_at(entry, parts[i][0])));
}

void doctor_print_findings(const struct doctor *doctor, FILE *file) {
    for (size_t level = 0; level < COUNT_OF(levels); level++)
        JSON_EACH (entry, doctor->findings)
            if (strcmp(cli_text_at(entry, "level"), levels[level]) == 0)
                print_finding(entry, file);
}
