#include "fabric/sysfs.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

const struct fabric_sysfs fabric_own_sysfs = {.root = "/sys"};

const char *sysfs_path(const struct fabric_sysfs *sysfs, char path[PATH_MAX], const char *format,
                       ...) {
    char below[BASE_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(below, sizeof below, format, arguments);
    va_end(arguments);
    if (sysfs->overlay) {
        base_format(path, PATH_MAX, "%s/%s", sysfs->overlay, below);
        if (access(path, F_OK) == 0)
            return path;
    }
    base_format(path, PATH_MAX, "%s/%s", sysfs->root, below);
    return path;
}
