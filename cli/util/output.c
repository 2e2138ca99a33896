/* Messages and reports. */
#include "util/text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void cli_say(const char *format, ...) {
    char message[2 * BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
}

void *cli_allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory)
        exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
    return memory;
}

json_t *cli_json_text(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char *plain = cli_format("%s", text);
    for (char *at = plain; *at; at++)
        if ((unsigned char)*at > 127)
            *at = '?';
    return json_string(plain);
}

int cli_flush(FILE *file, const char *what) {
    bool written = fflush(file) == 0 && !ferror(file);
    return written ? CLI_OK : CLI_FAIL(CLI_FAULT, "cannot write the %s: %m", what);
}

bool cli_json_line(FILE *file, json_t *value, size_t flags) {
    flockfile(file);
    bool written =
        json_dumpf(value, file, flags) == 0 && fputc('\n', file) != EOF && fflush(file) == 0;
    funlockfile(file);
    json_decref(value);
    return written;
}

int cli_json_print(FILE *file, json_t *report) {
    bool written = cli_json_line(file, report, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    return written ? CLI_OK : CLI_FAIL(CLI_FAULT, "cannot write the report: %m");
}
