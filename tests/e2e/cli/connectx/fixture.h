/* Two ends in one process, on a node whose two ports are cabled to each other. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "support/test.h"
#include "verbs_end.h"

#define DEVICE_A "rocep1s0f0"
#define DEVICE_B "rocep1s0f1"
#define WITH_ENDS(test) cmocka_unit_test_setup_teardown(test, open_ends, close_ends)
#define assert_ok(call) assert_int_equal(call, 0)
/* Of a call that makes an object. */
#define assert_refused(call, error) assert_int_equal((call) ? 0 : errno, error)
#define EVENTUALLY(condition)                                                                      \
    for (double deadline_ = end_seconds() + PATIENCE_SECONDS; !(condition); usleep(200))           \
    assert_true(end_seconds() < deadline_)

enum { MEMORY = 1 << 20, PATIENCE_SECONDS = 30, SIGNALED = IBV_SEND_SIGNALED };

extern struct end a, b;

/* Both are in INIT. The memory of `a` has a pattern without zeros, and that of `b` is zero. */
int open_ends(void **state);
int close_ends(void **state);
void connect_ends(void);
/* Gives the memory of `a` another such pattern. */
void repaint(void);

struct ibv_wc expect_completion(const struct end *end, enum ibv_wc_status status);
/* Waits a little first. */
void expect_no_completion(const struct end *end);
/* Passes over events of other types. The caller acknowledges it. */
struct ibv_async_event expect_event(struct ibv_context *context, enum ibv_event_type type);
/* Posts a signalled request from `a`, and waits for it. */
void transfer(enum ibv_wr_opcode opcode, uint32_t offset, uint32_t length,
              enum ibv_wc_status status);
enum ibv_qp_state state_of(const struct end *end);

void shell(const char *command);
/* The first line of a file under /sys/class/infiniband/DEVICE/ports/1, or "". */
const char *port_file(const char *device, const char *name);
uint64_t port_counter(const char *device, const char *name);
