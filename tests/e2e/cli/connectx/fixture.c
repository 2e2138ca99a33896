#include "fixture.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

struct end a, b;

void repaint(void) {
    static uint32_t coat;
    coat++;
    for (uint32_t i = 0; i < MEMORY; i++)
        a.memory[i] = (uint8_t)(1 + (i + coat) % 251);
}

int open_ends(void **state) {
    static _Alignas(1 << 16) uint8_t memory[2][MEMORY];
    (void)state;
    end_open(&a, DEVICE_A, memory[0], MEMORY);
    end_open(&b, DEVICE_B, memory[1], MEMORY);
    repaint();
    memset(b.memory, 0, MEMORY);
    return 0;
}

int close_ends(void **state) {
    (void)state;
    end_close(&a);
    end_close(&b);
    return 0;
}

void connect_ends(void) {
    assert_ok(end_connect(&a, end_card(&b)));
    assert_ok(end_connect(&b, end_card(&a)));
}

struct ibv_wc expect_completion(const struct end *end, enum ibv_wc_status status) {
    struct ibv_wc completion;
    EVENTUALLY(ibv_poll_cq(end->cq, 1, &completion) == 1);
    assert_string_equal(ibv_wc_status_str(completion.status), ibv_wc_status_str(status));
    assert_int_equal(completion.qp_num, end->qp->qp_num);
    return completion;
}

void expect_no_completion(const struct end *end) {
    struct ibv_wc completion;
    usleep(50000);
    assert_int_equal(ibv_poll_cq(end->cq, 1, &completion), 0);
}

struct ibv_async_event expect_event(struct ibv_context *context, enum ibv_event_type type) {
    struct pollfd readable = {.fd = context->async_fd, .events = POLLIN};
    for (struct ibv_async_event event;; ibv_ack_async_event(&event)) {
        assert_int_equal(poll(&readable, 1, 1000 * PATIENCE_SECONDS), 1);
        assert_ok(ibv_get_async_event(context, &event));
        if (event.event_type == type)
            return event;
    }
}

void transfer(enum ibv_wr_opcode opcode, uint32_t offset, uint32_t length,
              enum ibv_wc_status status) {
    assert_ok(end_post(&a, opcode, offset, length, SIGNALED));
    assert_int_equal(expect_completion(&a, status).wr_id, offset);
}

enum ibv_qp_state state_of(const struct end *end) {
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr shape;
    assert_ok(ibv_query_qp(end->qp, &attributes, IBV_QP_STATE, &shape));
    return attributes.qp_state;
}

void shell(const char *command) {
    assert_ok(system(command)); // NOLINT(cert-env33-c)
}

const char *port_file(const char *device, const char *name) {
    static char line[64];
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/1/%s", device, name);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        (void)fclose(file);
    line[strcspn(line, "\n")] = '\0';
    return line;
}

uint64_t port_counter(const char *device, const char *name) {
    return strtoull(port_file(device, name), NULL, 10);
}
