/* Private to src/fabric. Each format gives a path below the tree's root. */
#pragma once

#include <limits.h>

#include "fabric/device.h"

const char *sysfs_path(const struct fabric_sysfs *sysfs, char path[PATH_MAX], const char *format,
                       ...) PRINTF_LIKE(3, 4);
/* Reads a file's first line into an array, which is left empty on failure. */
#define SYSFS_READ(sysfs, line, ...)                                                               \
    base_read_line(line, sizeof(line), "%s", sysfs_path(sysfs, (char[PATH_MAX]){0}, __VA_ARGS__))

#define SYSFS_NET "class/net/%s/"
#define SYSFS_RDMA "class/infiniband/%s/"
#define SYSFS_PORT SYSFS_RDMA "ports/%u/"
