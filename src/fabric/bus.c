/* The port and the PCIe link behind a device. The two ports of a ConnectX are functions of one PCI
 * device, so on a GB10 the first halves of both ports share one link, and the second halves
 * another. */
#include "fabric/sysfs.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <unistd.h>

/* What the line code and the packets' headers leave of a lane's rate. */
#define PAYLOAD_SHARE 0.87

/* From "0002:01:00.1", a number for all but the function. */
static uint32_t number_of(const char *pci) {
    char *at;
    unsigned long domain = strtoul(pci, &at, 16);
    unsigned long bus = *at == ':' ? strtoul(at + 1, &at, 16) : ULONG_MAX;
    unsigned long device = *at == ':' ? strtoul(at + 1, &at, 16) : ULONG_MAX;
    return *at == '.' && bus < 256 && device < 32
               ? (uint32_t)(1 + (domain << 13 | bus << 5 | device))
               : 0;
}

/* The kernel calls a card's ports p0, p1 and so on, and udev ends a device's name with that. */
static uint8_t port_of(const struct fabric_device *device) {
    const char *name = device->nic.name;
    if (fnmatch("p[0-9]", device->port_name, 0) == 0)
        return (uint8_t)(1 + device->port_name[1] - '0');
    if (fnmatch("en*f[0-9]np[0-9]", name, 0) == 0)
        return (uint8_t)(1 + name[strlen(name) - 1] - '0');
    return 0;
}

void fabric_add_bus(struct fabric_device *device, const struct fabric_sysfs *sysfs) {
    struct fabric_nic *nic = &device->nic;
    char path[PATH_MAX];
    char target[PATH_MAX] = "";
    char speed[32];
    char width[32];
    SYSFS_READ(sysfs, device->port_name, SYSFS_NET "phys_port_name", nic->name);
    nic->port = port_of(device);
    sysfs_path(sysfs, path, SYSFS_NET "device", nic->name);
    if (readlink(path, target, sizeof target - 1) < 0)
        return;
    base_format(device->pci, sizeof device->pci, "%s", basename(target));
    nic->bus = number_of(device->pci);
    if (!nic->bus || !SYSFS_READ(sysfs, speed, SYSFS_NET "device/current_link_speed", nic->name) ||
        !SYSFS_READ(sysfs, width, SYSFS_NET "device/current_link_width", nic->name))
        return;
    /* Whole gigatransfers: strtod would go by the application's locale. */
    unsigned long gigabits = strtoul(speed, NULL, 10) * strtoul(width, NULL, 10);
    nic->bus_speed = (uint32_t)(1000 * PAYLOAD_SHARE * (double)MIN(gigabits, 100000));
}
