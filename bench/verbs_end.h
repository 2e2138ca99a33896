/* One end of a reliable connection in plain verbs, for programs that know nothing of Braid. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

enum {
    END_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
    END_DEPTH = 64,
};

/* What the other end must be told. */
struct end_card {
    union ibv_gid gid;
    uint64_t address;
    uint32_t number, key;
};

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *memory;
    struct ibv_qp_attr attributes; /* for the moves. The caller may change them first */
    struct end_card peer;
};

/* These two end the program if they fail. */
struct ibv_context *end_open_device(const char *name);
/* Leaves the queue pair in INIT, with the GID at index 3: a ConnectX's RoCE v2 for IPv4. */
void end_open(struct end *end, const char *device, void *memory, size_t size);
void end_close(struct end *end);
struct end_card end_card(const struct end *end);

/* The rest return errno values. */

int end_move(struct end *end, enum ibv_qp_state state);
int end_connect(struct end *end, struct end_card peer);
/* From `offset` here to the same offset there. The offset is also the id and the immediate. */
int end_post(const struct end *end, enum ibv_wr_opcode opcode, uint32_t offset, uint32_t length,
             unsigned flags);
int end_receive(const struct end *end, uint32_t offset, uint32_t length);

/* Zeroed memory that all processes of a lab share under that name. */
void *end_share(const char *name, size_t size);
double end_seconds(void);
