#include "base/base.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void base_format_list(char *text, size_t size, const char *format, va_list arguments) {
    int error = errno;
    size_t used = (size_t)vsnprintf(text, size, format, arguments);
    if (used >= size || !strstr(format, "%m"))
        return;
    if (error == EFBIG)
        (void)snprintf(text + used, size - used, "; see `ulimit -f`");
    else if (error == ENFILE)
        (void)snprintf(text + used, size - used, "; raise the host's limit, `sysctl fs.file-max`");
    else if (error == EMFILE)
        (void)snprintf(text + used, size - used,
                       "; the limit is %" PRIu64 " descriptors: raise `ulimit -n`, or a "
                       "container's `--ulimit nofile`",
                       base_descriptor_limit());
}

void base_format(char *text, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    base_format_list(text, size, format, arguments);
    va_end(arguments);
}

void base_append(char *text, size_t size, const char *format, ...) {
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    base_format_list(text + used, size - used, format, arguments);
    va_end(arguments);
}
