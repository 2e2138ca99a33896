/* From cables to the routes between ranks. Relayed data takes up to two shortest ways. */
#include "cmd/plan/study.h"

const char *const study_wire_names[PLAN_WIRES] = {
    [PLAN_OVER_RDMA] = "rdma", [PLAN_OVER_TCP] = "tcp", [PLAN_OVER_FAST_TCP] = "fast-tcp"};

static float bytes_a_microsecond(uint64_t bits_a_second) {
    return (float)((double)bits_a_second / 8e6);
}

static bool port_reaches(const struct lab_cabling *cables, uint32_t node, uint32_t port,
                         uint32_t other) {
    const struct lab_port *near = &cables->ports[node][port];
    for (uint32_t i = 0; near->leads != LAB_UNCABLED && i < LAB_PORTS; i++) {
        const struct lab_port *far = &cables->ports[other][i];
        if (far->leads != LAB_UNCABLED && far->segment == near->segment)
            return true;
    }
    return false;
}

static uint32_t ports_toward(const struct lab_cabling *cables, uint32_t node, uint32_t other) {
    uint32_t count = 0;
    for (uint32_t port = 0; port < LAB_PORTS; port++)
        count += port_reaches(cables, node, port, other);
    return count;
}

static struct study_route *route_of(const struct study *study, uint32_t from, uint32_t to) {
    return &study->routes[to * study->cables.node_count + from];
}

/* Each segment's ports as a list, in which a port is its place in the cabling plus one. */
struct segments {
    uint16_t first[STUDY_NODES_MAX + LAB_SWITCHES_MAX], next[STUDY_NODES_MAX * LAB_PORTS + 1];
};

static void offer_route(struct study *study, uint32_t far, uint16_t near, uint32_t to) {
    const struct study_route *onward = route_of(study, near, to);
    struct study_route *route = route_of(study, far, to);
    if (route->ports) {
        if (route->hops > onward->hops && route->next[0] != near)
            route->next[1] = near;
        return;
    }
    uint32_t ports = MIN(ports_toward(&study->cables, near, far), onward->ports);
    ports = MIN(ports, ports_toward(&study->cables, far, near));
    *route = (struct study_route){(uint16_t)(onward->hops + 1), {near, near}, (uint8_t)ports};
}

/* Breadth first. */
static void find_routes_to(struct study *study, const struct segments *segments, uint32_t to) {
    uint16_t queue[STUDY_NODES_MAX] = {(uint16_t)to};
    uint8_t offers[COUNT_OF(segments->first)] = {0};
    *route_of(study, to, to) = (struct study_route){.ports = LAB_PORTS};
    for (uint32_t i = 0, count = 1; i < count * LAB_PORTS; i++) {
        const struct lab_port *port = &study->cables.ports[queue[i / LAB_PORTS]][i % LAB_PORTS];
        if (port->leads == LAB_UNCABLED || offers[port->segment] == 2)
            continue;
        offers[port->segment]++;
        for (uint32_t at = segments->first[port->segment]; at; at = segments->next[at]) {
            uint32_t far = (at - 1) / LAB_PORTS;
            if (!route_of(study, far, to)->ports)
                queue[count++] = (uint16_t)far;
            offer_route(study, far, queue[i / LAB_PORTS], to);
        }
    }
}

static void find_routes(struct study *study) {
    struct segments segments = {0};
    uint32_t count = study->cables.node_count;
    for (uint32_t i = 0; i < count * LAB_PORTS; i++) {
        const struct lab_port *port = &study->cables.ports[i / LAB_PORTS][i % LAB_PORTS];
        if (port->leads == LAB_UNCABLED)
            continue;
        segments.next[i + 1] = segments.first[port->segment];
        segments.first[port->segment] = (uint16_t)(i + 1);
    }
    study->routes = cli_new((size_t)count * count, sizeof *study->routes);
    for (uint32_t to = 0; to < count; to++)
        find_routes_to(study, &segments, to);
}

static uint32_t leaf_of(const struct study *study, uint32_t node) {
    return study->cables.leaf_count ? study->cables.ports[node][0].far : 0;
}

/* Each half of a port goes through one of the node's PCIe links. */
static float rate_of_ports(const struct study *study, uint32_t ports) {
    return bytes_a_microsecond(LAB_HALVES * MIN(ports * study->rate, study->pcie_rate));
}

static struct plan_pair route_between(const struct study *study, uint32_t from, uint32_t to) {
    if (from == to)
        return (struct plan_pair){plan_wires[PLAN_IN_MEMORY].latency, PLAN_MEMORY_BANDWIDTH, 1,
                                  PLAN_IN_MEMORY};
    const struct study_route *route = route_of(study, to, from);
    return (struct plan_pair){(float)(route->hops * study->latency),
                              rate_of_ports(study, route->ports), route->hops, study->wire};
}

int study_connect(struct study *study) {
    uint32_t size = study->rank_count;
    uint64_t leaves[PLAN_RANKS_MAX];
    float bandwidths[PLAN_RANKS_MAX];
    find_routes(study);
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t node = study->nodes[rank];
        leaves[rank] = leaf_of(study, node);
        bandwidths[rank] = rate_of_ports(study, MAX(ports_toward(&study->cables, node, node), 1));
    }
    for (uint32_t rank = 1; rank < size; rank++)
        if (!route_of(study, study->nodes[rank], study->nodes[0])->ports)
            return CLI_FAIL(CLI_USAGE, "no cables lead from node %u to node %u", study->nodes[0],
                            study->nodes[rank]);
    struct plan_pair *pairs = cli_allocate((size_t)size * size, sizeof *pairs);
    for (uint32_t a = 0; a < size; a++)
        for (uint32_t b = a + 1; b < size; b++)
            pairs[a * size + b] = route_between(study, study->nodes[a], study->nodes[b]);
    struct plan_cluster cluster = {.size = size,
                                   .pairs = pairs,
                                   .leaves = study->leaves_unknown ? NULL : leaves,
                                   .bandwidths = bandwidths,
                                   .deterministic = study->deterministic};
    result outcome = plan_topology_create(&cluster, &study->topology);
    free(pairs);
    return outcome == OK ? CLI_OK : CLI_FAULT;
}

/* Ports that lead to the same node take equal stripes. */
static void add_stripes(const struct lab_cabling *cables, uint32_t node, uint32_t other,
                        uint64_t bytes, bool relayed, struct study_flow flows[LAB_PORTS]) {
    for (uint32_t port = 0; port < LAB_PORTS; port++) {
        if (!port_reaches(cables, node, port, other))
            continue;
        uint64_t stripe =
            ports_toward(cables, node, other) == 1 ? bytes : (bytes + port) / LAB_PORTS;
        flows[port].bytes += stripe;
        flows[port].relayed += relayed ? stripe : 0;
    }
}

static void carry(struct study *study, uint32_t from, uint32_t to, uint64_t bytes) {
    uint32_t first = study->nodes[from], last = study->nodes[to];
    study->within_nodes += first == last ? bytes : 0;
    if (leaf_of(study, first) != leaf_of(study, last)) {
        study->up[leaf_of(study, first)].bytes += bytes;
        study->down[leaf_of(study, last)].bytes += bytes;
    }
    for (uint32_t way = 0; way < 2; way++) {
        uint64_t half = (bytes + way) / 2;
        for (uint32_t node = first, next; node != last; node = next) {
            next = route_of(study, node, last)->next[way];
            add_stripes(&study->cables, node, next, half, node != first, study->sent[node]);
            add_stripes(&study->cables, next, node, half, node != first, study->received[next]);
        }
    }
}

void study_carry(struct study *study, uint32_t rank) {
    const struct plan_schedule *schedule = &study->schedules[rank];
    uint64_t sent[PLAN_RANKS_MAX] = {0};
    for (uint32_t s = 0; s < schedule->step_count; s++) {
        const struct plan_step *step = &schedule->steps[s];
        const struct plan_operand *to = &schedule->operands[step->first_operand + step->sources];
        for (uint32_t i = 0; i < step->destinations; i++)
            if (to[i].place == PLAN_PORT)
                sent[schedule->ports[to[i].port].peer] += step->bytes;
    }
    for (uint32_t peer = 0; peer < study->rank_count; peer++)
        if (sent[peer])
            carry(study, rank, peer, sent[peer]);
}

struct study_links study_cables(const struct study *study) {
    struct study_links links = {0};
    for (uint32_t i = 0; i < study->cables.node_count * LAB_PORTS; i++) {
        uint32_t node = i / LAB_PORTS, number = i % LAB_PORTS;
        const struct lab_port *port = &study->cables.ports[node][number];
        const char *near = cli_format("%u.%u", node, number), *far = lab_far_end(port);
        if (far)
            *ARRAY_ADD(links) = (struct study_link){near, far, study->sent[node][number]};
        if (port->leads == LAB_TO_SWITCH)
            *ARRAY_ADD(links) = (struct study_link){far, near, study->received[node][number]};
    }
    return links;
}

struct study_links study_uplinks(const struct study *study) {
    struct study_links links = {0};
    for (uint32_t leaf = 0; leaf < study->cables.leaf_count; leaf++) {
        const char *name = cli_format("s%u", leaf);
        *ARRAY_ADD(links) = (struct study_link){name, "spine", study->up[leaf]};
        *ARRAY_ADD(links) = (struct study_link){"spine", name, study->down[leaf]};
    }
    return links;
}
