/* What a rank tells the command, in lines of JSON. */
#include "cmd/cp/cp.h"

#include <stdarg.h>

uint32_t cp_rank;
bool cp_is_relay;
struct cp_request cp_asked;

void cp_tell(struct cp_message message) {
    (void)cli_json_line(stdout, schema_pack(&cp_message_schema, &message), JSON_COMPACT);
}

void cp_tell_progress(uint64_t done, uint64_t total) {
    static int64_t due;
    if (cp_rank != 0 || (base_now() < due && done != total))
        return;
    due = base_now() + 100 * MILLISECOND;
    struct cp_progress progress = {.done = (int64_t)done, .total = (int64_t)total};
    CP_TELL(.progress = &progress);
}

/* It waits to be ended, since the other ranks would otherwise report its going as their error. */
void cp_fail(const char *format, ...) {
    char why[4 * BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    base_format_list(why, sizeof why, format, arguments);
    va_end(arguments);
    CP_TELL(.error = why);
    base_sleep(10 * SECOND);
    _Exit(CLI_FAULT);
}
