/* Putting a node's files and devices back as they were. */
#include "agent/change.h"

#include <unistd.h>

static void keep_first(const char **first, const char *why) {
    if (!*first)
        *first = why;
}

const char *node_snapshot_restore(const struct snapshot *snapshot) {
    const char *first = NULL;
    bool control = false;
    ARRAY_EACH (file, snapshot->files)
        control |= node_control_owns(file->path);
    if (control)
        keep_first(&first, node_control_stop());
    ARRAY_EACH (file, snapshot->files)
        keep_first(&first, node_file_restore(file->path, file->state));
    for (uint32_t i = snapshot->folders.count; i > 0; i--)
        (void)rmdir(snapshot->folders.items[i - 1]);
    if (snapshot->manager) {
        bool running = node_manager_is_running(snapshot->manager);
        const char *why = node_manager_reload(snapshot->manager, running, snapshot->devices, false);
        keep_first(&first, why);
        /* A manager leaves alone a device that someone else has given an address. */
        if (running && !why)
            (void)node_manager_await(snapshot->devices, 10 * SECOND);
    }
    ARRAY_EACH (device, snapshot->devices)
        keep_first(&first, node_device_set(device, true));
    ARRAY_EACH (setting, snapshot->settings)
        keep_first(&first, node_setting_set(*setting));
    if (control)
        keep_first(&first, node_control_start(true));
    return first;
}
