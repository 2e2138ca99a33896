/* From a topology's text to cables, and from cables to names and addresses. */
#include "cmd/lab/lab.h"

#include <ctype.h>
#include <string.h>

#include "util/options.h"

#define ADDRESS(a, b, c, d) ((uint32_t)(a) << 24 | (uint32_t)(b) << 16 | (uint32_t)(c) << 8 | (d))

const char *const lab_kinds[LAB_SLOTS] = {"half",       "half", "half",   "half",
                                          "management", "wifi", "docker", "vpn"};

struct cabling {
    struct lab_cabling *made;
    uint32_t nodes_max;
    struct {
        uint32_t segment, seats;
    } switches[LAB_SWITCHES_MAX];
};

struct end {
    bool is_switch;
    uint32_t number, port;
};

/* Moves past a number below `limit`. */
static bool take_number(const char **at, uint32_t limit, uint32_t *number) {
    const char *start = *at;
    for (*number = 0; isdigit((unsigned char)**at) && *number < limit; ++*at)
        *number = *number * 10 + (uint32_t)(**at - '0');
    return *at > start && *number < limit;
}

static bool take_word(const char **at, const char *word) {
    bool found = strncmp(*at, word, strlen(word)) == 0;
    *at += found ? strlen(word) : 0;
    return found;
}

static bool take_end(const char **at, uint32_t nodes_max, struct end *end) {
    *end = (struct end){.is_switch = take_word(at, "s")};
    if (end->is_switch)
        return take_number(at, LAB_SWITCHES_MAX, &end->number);
    return take_number(at, nodes_max, &end->number) && take_word(at, ".") &&
           take_number(at, LAB_PORTS, &end->port);
}

static void plug(struct cabling *cabling, struct end near, struct end far, uint32_t segment,
                 uint32_t seat) {
    struct lab_port *port = &cabling->made->ports[near.number][near.port];
    if (port->leads != LAB_UNCABLED)
        cli_refuse("port %u.%u has two cables", near.number, near.port);
    *port = (struct lab_port){far.is_switch ? LAB_TO_SWITCH : LAB_TO_NODE, far.number, far.port,
                              segment, seat};
    cabling->made->node_count = MAX(cabling->made->node_count, near.number + 1);
}

static void add_cable(struct cabling *cabling, struct end a, struct end b) {
    if (a.is_switch && b.is_switch)
        cli_refuse("a cable cannot join two switches; use one for both");
    if (!a.is_switch && !b.is_switch) {
        uint32_t segment = cabling->made->segment_count++;
        plug(cabling, a, b, segment, 0);
        plug(cabling, b, a, segment, 1);
        return;
    }
    struct end node = a.is_switch ? b : a;
    struct end box = a.is_switch ? a : b;
    if (!cabling->switches[box.number].seats)
        cabling->switches[box.number].segment = cabling->made->segment_count++;
    plug(cabling, node, box, cabling->switches[box.number].segment,
         cabling->switches[box.number].seats++);
}

static void parse_list(struct cabling *cabling, const char *text) {
    static const char separators[] = ", ";
    for (const char *at = text; *(at += strspn(at, separators));) {
        const char *start = at;
        struct end a;
        struct end b;
        if (!take_end(&at, cabling->nodes_max, &a) || !take_word(&at, "-") ||
            !take_end(&at, cabling->nodes_max, &b) || !strchr(separators, *at))
            cli_refuse(
                "'%.*s' is not pair, ring:N, chain:N, switch:N, leaves:LxN, or a cable such as "
                "0.0-1.1 or 0.0-s0 (nodes 0 to %u, ports 0 and 1, switches s0 to s%d)",
                (int)MIN(strcspn(start, separators), 40), start, cabling->nodes_max - 1,
                LAB_SWITCHES_MAX - 1);
        add_cable(cabling, a, b);
    }
    if (!cabling->made->node_count)
        cli_refuse("the list of cables is empty");
}

static void parse_leaves(struct cabling *cabling, const char *text, const char *at) {
    uint32_t most = cabling->nodes_max, leaves, each;
    if (!take_number(&at, most + 1, &leaves) || !take_word(&at, "x") ||
        !take_number(&at, most + 1, &each) || *at || leaves < 2 || !each || leaves * each > most)
        cli_refuse("'%.40s' must be as in leaves:2x4, with 2 or more leaf switches and at most "
                   "%u nodes in all",
                   text, most);
    cabling->made->segment_count = 1;
    cabling->made->leaf_count = leaves;
    for (uint32_t node = 0; node < leaves * each; node++)
        plug(cabling, (struct end){false, node, 0}, (struct end){true, node / each, 0}, 0, node);
}

static uint32_t parse_count(const struct cabling *cabling, const char *text, const char *at) {
    uint32_t count;
    if (!take_number(&at, cabling->nodes_max + 1, &count) || *at || count < 2)
        cli_refuse("the number of nodes in '%.40s' must be from 2 to %u", text, cabling->nodes_max);
    return count;
}

void lab_cabling_parse(const char *text, uint32_t nodes_max, struct lab_cabling *made) {
    struct cabling cabling = {.made = made, .nodes_max = nodes_max};
    const char *at = text;
    if (take_word(&at, "leaves:")) {
        parse_leaves(&cabling, text, at);
    } else if (take_word(&at, "switch:")) {
        for (uint32_t node = 0, count = parse_count(&cabling, text, at); node < count; node++)
            add_cable(&cabling, (struct end){.number = node}, (struct end){.is_switch = true});
    } else if (take_word(&at, "ring:") || take_word(&at, "chain:")) {
        uint32_t count = parse_count(&cabling, text, at);
        uint32_t cables = cli_starts_with(text, "ring:") ? count : count - 1;
        for (uint32_t node = 0; node < cables; node++)
            add_cable(&cabling, (struct end){false, node, 0},
                      (struct end){false, (node + 1) % count, 1});
    } else {
        parse_list(&cabling, strcmp(text, "pair") == 0 ? "0.0-1.0" : text);
    }
}

void lab_topology_parse(const char *text, struct lab *lab) {
    struct lab_cabling cabling = {0};
    lab_cabling_parse(text, LAB_NODES_MAX, &cabling);
    lab->node_count = cabling.node_count;
    lab->segment_count = cabling.segment_count;
    lab->leaf_count = cabling.leaf_count;
    for (uint32_t i = 0; i < cabling.node_count * LAB_PORTS; i++) {
        struct lab_port port = cabling.ports[i / LAB_PORTS][i % LAB_PORTS];
        lab->nodes[i / LAB_PORTS].ports[i % LAB_PORTS] = port;
        lab->is_switch[port.segment] |= port.leads == LAB_TO_SWITCH;
    }
}

const char *lab_far_end(const struct lab_port *port) {
    if (port->leads == LAB_TO_SWITCH)
        return cli_format("s%u", port->far);
    return port->leads == LAB_TO_NODE ? cli_format("%u.%u", port->far, port->far_port) : NULL;
}

bool lab_place_parse(const char *text, size_t length, struct lab_place *place) {
    const uint32_t limits[] = {LAB_NODES_MAX, LAB_PORTS, LAB_HALVES};
    int *parts[] = {&place->node, &place->port, &place->half};
    const char *at = text;
    *place = (struct lab_place){LAB_ANY, LAB_ANY, LAB_ANY, false};
    for (size_t i = 0; i < COUNT_OF(parts) && (i == 0 || take_word(&at, ".")); i++) {
        uint32_t number;
        if (i == 1 && take_word(&at, lab_kinds[LAB_MANAGEMENT])) {
            place->management = true;
            break;
        }
        if (!take_number(&at, limits[i], &number))
            return false;
        *parts[i] = (int)number;
    }
    return at == text + length;
}

bool lab_place_covers(struct lab_place place, uint32_t node, uint32_t slot) {
    if (place.node != LAB_ANY && place.node != (int)node)
        return false;
    if (place.management)
        return slot == LAB_MANAGEMENT;
    return (place.port == LAB_ANY || place.port == (int)slot / LAB_HALVES) &&
           (place.half == LAB_ANY || place.half == (int)slot % LAB_HALVES);
}

static struct subnet address_of_half(const struct lab *lab, uint32_t node, uint32_t slot) {
    const struct lab_port *port = &lab->nodes[node].ports[slot / LAB_HALVES];
    uint32_t plane = 100 + slot % LAB_HALVES;
    if (port->leads == LAB_UNCABLED || lab->addressing == LAB_NO_ADDRESS)
        return (struct subnet){0};
    if (lab->addressing == LAB_LINK_LOCAL)
        return (struct subnet){ADDRESS(169, 254, 1 + node, 1 + slot), 16};
    if (lab->addressing == LAB_PLANES)
        return (struct subnet){ADDRESS(10, plane, 0, 1 + LAB_PORTS * node + slot / LAB_HALVES), 24};
    bool is_narrow = lab->addressing == LAB_SUBNET_30 && port->leads == LAB_TO_NODE;
    return (struct subnet){ADDRESS(10, plane, port->segment, 1 + port->seat), is_narrow ? 30 : 24};
}

void lab_topology_settle(struct lab *lab, uint32_t node) {
    const struct lab_device usual[LAB_SLOTS] = {
        {.name = "enp1s0f0np0"},
        {.name = "enP2p1s0f0np0"},
        {.name = "enp1s0f1np1"},
        {.name = "enP2p1s0f1np1"},
        {"enP7s7", 1500, lab->management_rate, .ipv4 = {ADDRESS(192, 168, 0, 10 + node), 24}},
        {"wlP9s9", 1500, 50000000, .ipv4 = {ADDRESS(192, 168, 50, 10 + node), 24}},
        {"docker0", 1500, 0, .ipv4 = {ADDRESS(172, 17, 0, 1), 16}},
        {"tailscale0", 1280, 0, .ipv4 = {ADDRESS(100, 64, 0, 10 + node), 10}},
    };
    struct lab_device *devices = lab->nodes[node].devices;
    bool renamed = lab->mixed_names && node % 2;
    for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++) {
        memcpy(devices[slot].name, usual[slot].name, IF_NAMESIZE);
        if (renamed)
            base_format(devices[slot].name, IF_NAMESIZE, "eth%u",
                        (slot + 1 + node / 2) % LAB_MANAGEMENT);
        devices[slot].ipv4 = address_of_half(lab, node, slot);
    }
    for (uint32_t slot = LAB_MANAGEMENT; slot < LAB_SLOTS; slot++)
        if (lab->has[slot])
            devices[slot] = usual[slot];
    if (renamed && lab->has[LAB_MANAGEMENT])
        base_format(devices[LAB_MANAGEMENT].name, IF_NAMESIZE, "eno1");
}
