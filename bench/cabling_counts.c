/* Counts what a process asks of its RDMA devices, and prints the totals as it exits. Preload it. */
#include <stdatomic.h>
#include <stdio.h>

#include "verbs_tap.h"

/* Inline data and the send queue's doorbells are counted for writes alone. */
static atomic_ulong writes, notes, credits, inlined, send_doorbells, send_completions;
static atomic_ulong receives, receive_doorbells, receive_completions;

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    unsigned long before = writes;
    for (const struct ibv_send_wr *request = first; request; request = request->next) {
        ++*(request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? &writes
            : request->num_sge                            ? &notes
                                                          : &credits);
        inlined +=
            request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && request->send_flags & IBV_SEND_INLINE;
    }
    send_doorbells += writes != before;
    return tap_real.post_send(pair, first, bad);
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    receive_doorbells++;
    for (const struct ibv_recv_wr *request = first; request; request = request->next)
        receives++;
    return tap_real.post_recv(pair, first, bad);
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *completions) {
    int count = tap_real.poll_cq(queue, most, completions);
    for (int i = 0; i < count; i++)
        ++*(completions[i].opcode & IBV_WC_RECV ? &receive_completions : &send_completions);
    return count;
}

void tap_wrap(struct ibv_context_ops *ops) {
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->poll_cq = poll_cq;
}

__attribute__((destructor)) static void print_totals(void) {
    if (tap_real.post_send)
        (void)fprintf(stderr, "counts %lu %lu %lu %lu %lu %lu %lu %lu %lu\n", writes, notes,
                      credits, inlined, send_doorbells, send_completions, receives,
                      receive_doorbells, receive_completions);
}
