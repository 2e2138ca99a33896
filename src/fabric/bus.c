/* The port and the PCIe link behind a device. The two ports of a ConnectX are functions of one PCI
 * device, so on a GB10 the first halves of both ports share one link, and the second halves
 * another. */
#include "fabric/fabric.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

/* What the line code and the packets' headers leave of a lane's rate. */
#define PAYLOAD_SHARE 0.87

/* From "../../0002:01:00.1", a number for all but the function. */
static uint32_t number_of(const char *target) {
    const char *name = strrchr(target, '/');
    char *at;
    unsigned long domain = strtoul(name ? name + 1 : target, &at, 16);
    unsigned long bus = *at == ':' ? strtoul(at + 1, &at, 16) : ULONG_MAX;
    unsigned long device = *at == ':' ? strtoul(at + 1, &at, 16) : ULONG_MAX;
    return *at == '.' && bus < 256 && device < 32
               ? (uint32_t)(1 + (domain << 13 | bus << 5 | device))
               : 0;
}

/* The kernel calls a card's ports p0, p1 and so on. */
static uint8_t port_of(const struct fabric_nic *nic, const char *sysfs) {
    char name[16];
    if (!base_read_line(name, sizeof name, "%s/class/net/%s/phys_port_name", sysfs, nic->name))
        return 0;
    return name[0] == 'p' && isdigit((unsigned char)name[1]) && !name[2]
               ? (uint8_t)(1 + name[1] - '0')
               : 0;
}

void fabric_add_bus(struct fabric_nic *nic, const char *sysfs) {
    char folder[PATH_MAX];
    char target[PATH_MAX] = "";
    char speed[32];
    char width[32];
    nic->port = port_of(nic, sysfs);
    base_format(folder, sizeof folder, "%s/class/net/%s/device", sysfs, nic->name);
    if (readlink(folder, target, sizeof target - 1) < 0 || !(nic->bus = number_of(target)) ||
        !base_read_line(speed, sizeof speed, "%s/current_link_speed", folder) ||
        !base_read_line(width, sizeof width, "%s/current_link_width", folder))
        return;
    /* Whole gigatransfers: strtod would go by the application's locale. */
    unsigned long gigabits = strtoul(speed, NULL, 10) * strtoul(width, NULL, 10);
    nic->bus_speed = (uint32_t)(1000 * PAYLOAD_SHARE * (double)MIN(gigabits, 100000));
}
