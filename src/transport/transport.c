#include "transport/transport.h"

#include <stdarg.h>
#include <stdio.h>

void transport_break(struct transport_path *path, const char *format, ...) {
    if (transport_is_broken(path))
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(path->fault, sizeof path->fault, format, arguments);
    va_end(arguments);
}
