#include "base/cause.h"

#include <errno.h>

/* Carries FAIL's text up the stack beside its code, as far as a base_catch. */
static _Thread_local char unwinding[BASE_MESSAGE_MAX];

void base_fail(const char *format, ...) {
    int saved = errno;
    va_list arguments;
    va_start(arguments, format);
    base_format_list(unwinding, sizeof unwinding, format, arguments);
    va_end(arguments);
    base_error("%s", unwinding);
    errno = saved;
}

result base_catch(result outcome, struct base_cause *cause) {
    cause->code = outcome;
    base_format(cause->text, sizeof cause->text, "%s", outcome == OK ? "" : unwinding);
    return outcome;
}
