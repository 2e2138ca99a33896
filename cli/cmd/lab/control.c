/* Requests from inside the lab, over a socket in its folder. The answer is an exit status in one
 * byte, and then the text to print. */
#include "cmd/lab/rdma.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

static const struct sockaddr_un address = {AF_UNIX, LAB_FOLDER "/control"};

int lab_control_listen(void) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    LAB_MUST(fd >= 0 && bind(fd, (const struct sockaddr *)&address, sizeof address) == 0 &&
                 listen(fd, LAB_RANKS_MAX) == 0,
             "cannot listen on %s: %m", address.sun_path);
    return fd;
}

/* A far end that is down takes the carrier away. One that only leaves its bridge does not. */
static void change(const struct lab *lab, struct lab_device *device, enum lab_verb verb) {
    struct netlink_state far;
    device->gains_carrier = netlink_query(lab->hub, device->far_index, &far) && !far.up;
    device->cut = verb != LAB_MEND;
    LAB_MUST(
        netlink_set(lab->hub, device->far_index, verb != LAB_CUT, device->cut ? 0 : device->bridge),
        "cannot cut or mend %s: %m", device->name);
}

/* A port that is cut or mended whole takes the far end of its cable along. */
static void change_ends(struct lab *lab, const struct lab_request *request, uint32_t slot) {
    struct lab_node *node = &lab->nodes[request->place.node];
    const struct lab_port *port = slot < LAB_MANAGEMENT ? &node->ports[slot / LAB_HALVES] : NULL;
    change(lab, &node->devices[slot], request->verb);
    if (port && port->leads == LAB_TO_NODE && request->place.half == LAB_ANY)
        change(lab, &lab->nodes[port->far].devices[port->far_port * LAB_HALVES + slot % LAB_HALVES],
               request->verb);
}

/* Only the halves at that end lose packets, and only those that come to them. */
static bool lose(struct lab *lab, int node, uint32_t slot, double share) {
    const struct lab_device *device = &lab->nodes[node].devices[slot];
    bool done = netlink_send_singly(lab->hub, device->far_index, share > 0) &&
                netlink_lose(lab->nodes[node].netlink, device->index, share);
    if (done && lab->rdma && slot < LAB_MANAGEMENT)
        lab->connectx->nodes[node].halves[slot].loss = (uint64_t)(share * (double)CX_CERTAIN);
    return done;
}

/* Returns the answer, which is empty for CLI_OK. */
static const char *obey(struct lab *lab, const struct lab_request *request) {
    int node = request->place.node;
    bool loses = request->verb == LAB_LOSE;
    bool found = false;
    if ((uint32_t)node >= lab->node_count)
        return cli_format("%cthere is no node %d: the nodes are 0 to %u", CLI_USAGE, node,
                          lab->node_count - 1);
    for (uint32_t slot = 0; slot < (loses ? LAB_WIFI : LAB_SLOTS); slot++) {
        const struct lab_device *device = &lab->nodes[node].devices[slot];
        if (!lab_place_covers(request->place, (uint32_t)node, slot) || !device->bridge)
            continue;
        found = true;
        if (!loses)
            change_ends(lab, request, slot);
        else if (!lose(lab, node, slot, request->share))
            return cli_format("%ccannot make %s lose packets: %m; the kernel must have the modules "
                              "sch_ingress and cls_bpf",
                              CLI_FAULT, device->name);
    }
    if (!loses)
        lab_network_await(lab);
    if (!loses && lab->rdma)
        lab_rdma_follow(lab);
    return found ? "" : cli_format("%cno cable is plugged in there", CLI_USAGE);
}

static void answer(struct lab *lab, const struct lab_request *request, FILE *reply) {
    const char *text = request->verb == LAB_REPORT ? "" : obey(lab, request);
    fwrite(text, 1, MAX(strlen(text), 1), reply);
    if (request->verb == LAB_REPORT)
        (void)cli_json_print(reply, lab_report(lab));
}

void lab_control_serve(struct lab *lab, int listener) {
    /* A caller that has been stopped must not hold up the supervisor for long. */
    static const struct timeval patience = {.tv_sec = 5};
    struct lab_request request;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
        return;
    FILE *reply = fdopen(fd, "w");
    LAB_MUST(reply, "out of host memory");
    if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
        recv(fd, &request, sizeof request, MSG_WAITALL) == sizeof request)
        answer(lab, &request, reply);
    (void)fclose(reply);
}

int lab_control_ask(struct lab_request request) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (const struct sockaddr *)&address, sizeof address) != 0)
        return CLI_FAIL(CLI_USAGE, "cut, mend, lose and report work only inside a lab (%s: %m)",
                        address.sun_path);
    /* All of it first, so that a slow reader of stdout does not hold up the supervisor. */
    size_t size = 0;
    const char *answer = send(fd, &request, sizeof request, MSG_NOSIGNAL) == sizeof request
                             ? cli_read_all(fd, 64 << 20, &size)
                             : NULL;
    if (!size)
        return CLI_FAIL(CLI_FAULT, "the lab did not answer");
    if (answer[0] != CLI_OK)
        return CLI_FAIL(answer[0], "%s", answer + 1);
    fputs(answer + 1, stdout);
    return cli_flush(stdout, "report");
}
