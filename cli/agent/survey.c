/* What a node is: its system, its devices, and which of those are halves of a fabric port. */
#include "agent/node.h"

#include <fnmatch.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "fabric/fabric.h"

enum { DATA_SPEED = 25000, GIDS_MAX = 256 };

static int64_t number_in(const char *text) {
    return strtoll(text, NULL, 10);
}

static void ask_ethtool(const char *name, void *data) {
    struct ifreq request = {.ifr_data = data};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    base_format(request.ifr_name, sizeof request.ifr_name, "%s", name);
    (void)ioctl(fd, SIOCETHTOOL, &request);
    close(fd);
}

static void describe_hardware(json_t *device) {
    const char *name = cli_text_at(device, "name");
    const char *folder = cli_format("/sys/class/net/%s", name);
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    ask_ethtool(name, &driver);
    cli_set_text(device, "driver", cli_format("%.32s", driver.driver));
    cli_set_text(device, "firmware", cli_format("%.32s", driver.fw_version));
    cli_set_number(device, "speed", MAX(number_in(node_read("%s/speed", folder)), 0));
    cli_set_text(device, "port_name", node_read("%s/phys_port_name", folder));
    cli_set_text(device, "pci", node_link(cli_format("%s/device", folder)));
    json_object_set(
        device, "wireless",
        json_boolean(node_has(cli_format("%s/wireless", folder)) || cli_starts_with(name, "wl")));
}

static void describe_slot(json_t *device) {
    const char *name = cli_text_at(device, "name");
    const char *folder = cli_format("/sys/class/net/%s/device", name);
    static const char *const figures[] = {"current_link_width", "max_link_width",
                                          "current_link_speed", "max_link_speed"};
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        cli_set_number(device, figures[i], number_in(node_read("%s/%s", folder, figures[i])));
    cli_set_number(
        device, "pcie_errors",
        number_in(node_field(cli_format("%s/aer_dev_fatal", folder), "TOTAL_ERR_FATAL")) +
            number_in(node_field(cli_format("%s/aer_dev_nonfatal", folder), "TOTAL_ERR_NONFATAL")));
    cli_set_number(
        device, "pcie_corrected",
        number_in(node_field(cli_format("%s/aer_dev_correctable", folder), "TOTAL_ERR_COR")));
    JSON_EACH (sensor, node_list(cli_format("%s/hwmon", folder))) {
        const char *path = cli_format("%s/hwmon/%s/temp1", folder, json_string_value(sensor));
        cli_set_number(device, "celsius", number_in(node_read("%s_input", path)) / 1000);
        cli_set_number(device, "celsius_limit", number_in(node_read("%s_crit", path)) / 1000);
    }
    cli_set_number(device, "arp_ignore",
                   MAX(number_in(node_read("/proc/sys/net/ipv4/conf/all/arp_ignore")),
                       number_in(node_read("/proc/sys/net/ipv4/conf/%s/arp_ignore", name))));
    cli_set_number(device, "forwarding",
                   number_in(node_read("/proc/sys/net/ipv4/conf/%s/forwarding", name)));
}

static json_t *rdma_of(json_t *device, const char *rdma) {
    if (device && !json_object_get(device, "rdma")) {
        cli_set_text(device, "rdma", rdma);
        cli_set_text(device, "rdma_state",
                     node_read("/sys/class/infiniband/%s/ports/1/state", rdma));
        json_object_set_new(device, "gids", json_array());
        if (*node_read("/sys/class/infiniband/%s/fw_ver", rdma))
            cli_set_text(device, "firmware", node_read("/sys/class/infiniband/%s/fw_ver", rdma));
    }
    return json_object_get(device, "gids");
}

/* A port that is down has no GIDs, and Soft-RoCE has no PCI device; so both are looked at. */
static void describe_rdma(json_t *devices, const char *rdma) {
    const char *port = cli_format("/sys/class/infiniband/%s/ports/1", rdma);
    if (strcmp(node_read("%s/link_layer", port), "InfiniBand") == 0)
        return;
    JSON_EACH (name, node_list(cli_format("/sys/class/infiniband/%s/device/net", rdma)))
        rdma_of(node_named(devices, json_string_value(name)), rdma);
    rdma_of(node_named(devices, node_read("/sys/class/infiniband/%s/parent", rdma)), rdma);
    for (int index = 0, empty = 0; index < GIDS_MAX && empty < 32; index++) {
        json_t *device = node_named(devices, node_read("%s/gid_attrs/ndevs/%d", port, index));
        empty = device ? 0 : empty + 1;
        if (device)
            json_array_append_new(
                rdma_of(device, rdma),
                json_pack("{si ss sb}", "index", index, "gid", node_read("%s/gids/%d", port, index),
                          "v2",
                          !strcmp(node_read("%s/gid_attrs/types/%d", port, index), "RoCE v2")));
    }
}

/* From "p1", or from a name such as enp1s0f1np1; otherwise -1. */
static int64_t port_of(const json_t *device) {
    const char *name = cli_text_at(device, "name");
    const char *label = cli_text_at(device, "port_name");
    if (fnmatch("p[0-9]", label, 0) == 0)
        return label[1] - '0';
    return fnmatch("en*f[0-9]np[0-9]", name, 0) == 0 ? name[strlen(name) - 1] - '0' : -1;
}

static bool is_wired(const json_t *device) {
    const char *kind = cli_text_at(device, "kind");
    return *cli_text_at(device, "mac") && (!*kind || strcmp(kind, "veth") == 0) &&
           !cli_flag_at(device, "wireless");
}

static bool is_fast(const json_t *device) {
    return is_wired(device) && (port_of(device) >= 0 || json_object_get(device, "rdma") ||
                                cli_number_at(device, "speed") >= DATA_SPEED);
}

/* Whether `upper` is the device, or a bond, bridge or VLAN on top of it. */
static bool is_under(const json_t *device, const char *upper, const json_t *devices) {
    json_t *stack = cli_json_keep(json_pack("[s]", cli_text_at(device, "name")));
    for (size_t i = 0; i < json_array_size(stack); i++) {
        const char *name = json_string_value(json_array_get(stack, i));
        const char *master = cli_text_at(node_named(devices, name), "master");
        JSON_EACH (other, devices) {
            const char *own = cli_text_at(other, "name");
            if ((!strcmp(own, master) || !strcmp(cli_text_at(other, "parent"), name)) &&
                !cli_json_lists(stack, own))
                json_array_append(stack, json_object_get(other, "name"));
        }
    }
    return cli_json_lists(stack, upper);
}

static bool has_default_route(const json_t *device, const json_t *devices, const json_t *routes) {
    JSON_EACH (route, routes)
        if (!subnet_is_claim(subnet_parse(cli_text_at(route, "to"))) &&
            is_under(device, cli_text_at(route, "device"), devices))
            return true;
    return false;
}

static bool holds_address(const json_t *device, const char *address) {
    JSON_EACH (own, json_object_get(device, "addresses"))
        if (cli_starts_with(json_string_value(own), cli_format("%s/", address)))
            return true;
    return cli_json_lists(json_object_get(device, "addresses6"), address);
}

/* Word 2 is the address at which this session came in, and word 3 its port. */
static const char *session_word(int word) {
    char *rest = cli_format("%s", getenv("SSH_CONNECTION") ? getenv("SSH_CONNECTION") : "");
    const char *found = NULL;
    while (word-- >= 0)
        found = strsep(&rest, " ");
    return found ? cli_format("%.*s", (int)strcspn(found, "%"), found) : "";
}

static bool carries_session(const json_t *device, const json_t *devices) {
    JSON_EACH (other, devices)
        if (holds_address(other, session_word(2)) &&
            is_under(device, cli_text_at(other, "name"), devices))
            return true;
    return false;
}

static bool has_address(const json_t *device) {
    JSON_EACH (address, json_object_get(device, "addresses6"))
        if (!cli_starts_with(json_string_value(address), "fe80:"))
            return true;
    return json_array_size(json_object_get(device, "addresses"));
}

/* A fast port with the default route is a mistake, unless it is how the node is reached. A slow one
 * counts only where there is no fast one, and nothing suggests that it is for logging in. */
static bool is_half(const json_t *device, const json_t *devices, const json_t *routes) {
    const char *name = cli_text_at(device, "name");
    bool routed = has_default_route(device, devices, routes);
    bool session = carries_session(device, devices);
    bool any_fast = false;
    bool other_way_in = false;
    JSON_EACH (other, devices) {
        any_fast |= is_fast(other);
        other_way_in |= !is_fast(other) && (is_wired(other) || cli_flag_at(other, "wireless")) &&
                        cli_flag_at(other, "carrier") && has_address(other);
    }
    if (any_fast)
        return is_fast(device) && !(routed && (session || !other_way_in));
    return is_wired(device) && !routed && !session && !*cli_text_at(device, "master") &&
           strcmp(name, "enP7s7") != 0 && !strstr(name, "mgmt") && !cli_starts_with(name, "veth");
}

static bool comes_before(const json_t *a, const json_t *b) {
    const char *names[] = {cli_text_at(a, "name"), cli_text_at(b, "name")};
    int order = strverscmp(cli_text_at(a, "pci"), cli_text_at(b, "pci"));
    if (!order && strlen(names[0]) != strlen(names[1]))
        return strlen(names[0]) < strlen(names[1]);
    return (order ? order : strcmp(names[0], names[1])) < 0;
}

json_t *node_survey_devices(void) {
    json_t *devices = node_devices();
    json_t *routes = node_routes();
    JSON_EACH (device, devices)
        if (*cli_text_at(device, "mac"))
            describe_hardware(device);
    JSON_EACH (rdma, node_list("/sys/class/infiniband"))
        describe_rdma(devices, json_string_value(rdma));
    JSON_EACH (device, devices)
        if (is_half(device, devices, routes))
            cli_set_number(device, "port", port_of(device));
    JSON_EACH (device, devices) {
        int64_t before = 0;
        if (!json_object_get(device, "port"))
            continue;
        JSON_EACH (other, devices)
            before += json_equal(json_object_get(other, "port"), json_object_get(device, "port")) &&
                      comes_before(other, device);
        /* The second half is that even when the first is missing. */
        cli_set_number(device, "half",
                       MAX(before, cli_starts_with(cli_text_at(device, "name"), "enP2p")));
        /* The kernel's own link-local address outlives any plan. */
        if (carries_session(device, devices) && !cli_starts_with(session_word(2), "fe80:"))
            cli_set_text(device, "reached_at", session_word(2));
        describe_slot(device);
    }
    return devices;
}

/* The address by which other nodes can best log in here. */
static const char *management_address(const json_t *devices, const json_t *routes) {
    const char *best = "";
    int best_score = 0;
    JSON_EACH (device, devices) {
        const char *address =
            json_string_value(json_array_get(json_object_get(device, "addresses"), 0));
        int score = 4 * has_default_route(device, devices, routes) + 2 * is_wired(device) +
                    cli_flag_at(device, "wireless");
        if (address && score > best_score && cli_flag_at(device, "carrier") &&
            !json_object_get(device, "port")) {
            best = subnet_address_text(subnet_parse(address));
            best_score = score;
        }
    }
    return best;
}

static const char *gpu_driver(void) {
    const char *line = node_read("/proc/driver/nvidia/version");
    for (char *rest = cli_format("%s", line), *word; (word = strsep(&rest, " "));)
        if (fnmatch("[0-9]*.[0-9]*", word, 0) == 0)
            return word;
    return "";
}

const char *node_survey(const json_t *request, json_t *reply) {
    struct utsname system = {0};
    json_t *devices = node_survey_devices();
    json_t *routes = node_routes();
    (void)request;
    (void)uname(&system);
    json_object_set(reply, "devices", devices);
    json_object_set(reply, "routes", routes);
    cli_set_text(reply, "hostname", cli_printable(system.nodename));
    cli_set_text(reply, "identity", cli_format("%jx", (uintmax_t)fabric_namespace()));
    cli_set_text(reply, "kernel", system.release);
    cli_set_text(reply, "os", cli_printable(node_field("/etc/os-release", "PRETTY_NAME=")));
    cli_set_text(reply, "product", node_read("/sys/class/dmi/id/product_name"));
    cli_set_text(reply, "gpu_driver", gpu_driver());
    cli_set_text(reply, "management", management_address(devices, routes));
    cli_set_text(reply, "session", session_word(2));
    cli_set_number(reply, "ssh_port", number_in(session_word(3)));
    json_object_set(reply, "container",
                    json_boolean(node_has("/.dockerenv") || node_has("/run/.containerenv") ||
                                 getenv("KUBERNETES_SERVICE_HOST")));
    json_object_set(reply, "rdma_devices", node_list("/sys/class/infiniband"));
    return NULL;
}

/* Counters of lost and damaged packets, for each half. */
const char *node_counters(const json_t *request, json_t *reply) {
    static const char *const roce[] = {"packet_seq_err", "out_of_sequence",
                                       "local_ack_timeout_err"};
    static const char *const ethernet[] = {"rx_crc_errors", "rx_missed_errors"};
    (void)request;
    JSON_EACH (device, node_survey_devices()) {
        const char *name = cli_text_at(device, "name");
        if (!json_object_get(device, "port"))
            continue;
        json_t *counters = json_object();
        for (size_t i = 0; i < COUNT_OF(roce); i++)
            cli_set_number(counters, roce[i],
                           number_in(node_read("/sys/class/infiniband/%s/ports/1/hw_counters/%s",
                                               cli_text_at(device, "rdma"), roce[i])));
        for (size_t i = 0; i < COUNT_OF(ethernet); i++)
            cli_set_number(
                counters, ethernet[i],
                number_in(node_read("/sys/class/net/%s/statistics/%s", name, ethernet[i])));
        json_object_set_new(reply, cli_format("/%s", name), counters);
    }
    return NULL;
}
