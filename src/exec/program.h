/* A program is the schedules of one call or group, bound to buffers and rings. It is one block of
 * memory with no pointer into itself, so it can be a kernel's argument. Both C and CUDA compile
 * this.
 *
 * It holds no sequence number. Slots are counted from a communicator's counters, which advance when
 * the program has run, and so a captured program can run any number of times. */
#pragma once

#include "plan/schedule.h"

/* The values are those of ncclDataType_t. */
enum exec_type {
    EXEC_INT8,
    EXEC_UINT8,
    EXEC_INT32,
    EXEC_UINT32,
    EXEC_INT64,
    EXEC_UINT64,
    EXEC_FLOAT16,
    EXEC_FLOAT32,
    EXEC_FLOAT64,
    EXEC_BFLOAT16,
    EXEC_FLOAT8_E4M3,
    EXEC_FLOAT8_E5M2,
    EXEC_TYPES
};

/* The values are those of ncclRedOp_t. */
enum exec_reduce_op { EXEC_SUM, EXEC_PRODUCT, EXEC_MAX, EXEC_MIN, EXEC_REDUCE_OPS };

/* Floats narrower than 32 bits are reduced as fp32 within a step, and rounded at its end. */
struct exec_arithmetic {
    uint64_t scale;       /* an element, in the low bytes */
    const void *scale_at; /* if not NULL, the scale is read from here when the program runs */
    uint32_t divisor;     /* of a finished integer sum; 0 for none */
    uint8_t type, reduce_op;
    uint8_t scales; /* each input is multiplied by the scale, and rounded, before it is reduced */
};

BOTH_SIDES bool exec_sums_floats(const struct exec_arithmetic *arithmetic) {
    return arithmetic->reduce_op == EXEC_SUM &&
           (arithmetic->type == EXEC_FLOAT16 || arithmetic->type == EXEC_BFLOAT16 ||
            arithmetic->type == EXEC_FLOAT32);
}

/* What follows an all-reduce of rows; see braid.h. A row's squares are summed in order within each
 * 16 bytes, then in order over the segments for each place in a segment, and then by halves. */
enum { EXEC_NORM_SEGMENT = 512 };

struct exec_norm {
    uint8_t *residual;
    const uint8_t *weight;
    float epsilon;
    uint32_t row_bytes; /* 0 where there is none */
};

BOTH_SIDES float exec_norm_factor(const struct exec_norm *norm, float squares, uint32_t width) {
    return 1 / __builtin_sqrtf(squares / (float)width + norm->epsilon);
}

/* A signature's first word is the call's size in bytes. Its second has the type, and these flags.
 */
enum { EXEC_SIGNATURE_TYPE_AT = 8 };
#define EXEC_SIGNATURE_MOVES ((uint64_t)1 << 30)   /* it reduces nothing, so types may differ */
#define EXEC_SIGNATURE_MESSAGE ((uint64_t)1 << 31) /* a send or receive, which is not logged */

BOTH_SIDES uint8_t exec_signature_type(struct link_signature signature) {
    return (uint8_t)(signature.words[1] >> EXEC_SIGNATURE_TYPE_AT);
}

/* As much of the second word as the ranks must agree on. */
BOTH_SIDES uint64_t exec_signature_kind(struct link_signature signature) {
    uint64_t ignored = signature.words[1] & EXEC_SIGNATURE_MOVES ? UINT8_MAX : 0;
    return signature.words[1] & ~(ignored << EXEC_SIGNATURE_TYPE_AT);
}

BOTH_SIDES bool exec_signatures_match(struct link_signature one, struct link_signature other) {
    return one.words[0] == other.words[0] && exec_signature_kind(one) == exec_signature_kind(other);
}

struct exec_call {
    struct link_signature signature;
    const uint8_t *input;
    uint8_t *output;
    struct exec_arithmetic arithmetic;
    struct exec_norm norm;
    uint32_t earlier; /* collectives of its program; binding sets it */
};

enum { EXEC_NO_LANE = 0x7fffffff };

/* Lanes that must run one after another are chained into a track. */
struct exec_lane {
    struct plan_lane plan;
    uint32_t call, next;
};

struct exec_port {
    struct plan_port plan;
    uint8_t *ring;
    uint64_t skip,
        slots; /* that earlier calls of the program take of the ring, and that this does */
    /* An enum link_encoding. With LINK_PACKED, a slot that does not shrink is plain. */
    uint8_t packs;
    bool can_forward; /* see link_group_can_forward */
};

enum { EXEC_BULK_BLOCKS_MIN = 4 }; /* that a call on bulk rings takes, unless it packs */

/* One of a team of workers that share a track. The only part of a program that changes as it runs.
 */
struct exec_worker {
    struct plan_cursor cursor;
    uint32_t lane; /* EXEC_NO_LANE when it is done */
    uint16_t member, team_size;
};

/* The arrays follow, at these offsets from the start. */
struct exec_program {
    uint32_t bytes;
    uint32_t call_count, lane_count, worker_count, port_count;
    uint32_t scratch_slots;  /* slots' worth that a worker needs for packing; 0 if none packs */
    uint32_t packing_blocks; /* the most of a GPU's blocks that it needs; 0 if none packs */
    uint32_t normalises, collectives;
    uint32_t calls, lanes, steps, operands, ports, workers;
};

#define EXEC_ARRAY(program, type, name) ((struct type *)((uint8_t *)(program) + (program)->name))

/* A communicator has a counter for each ring: how many slots all finished programs have used. */
BOTH_SIDES uint32_t exec_counter_count(uint32_t ranks) {
    return ranks * LINK_CHANNELS * 2;
}

BOTH_SIDES uint32_t exec_counter_of(const struct plan_port *port) {
    return ((uint32_t)port->peer * LINK_CHANNELS + port->channel) * 2 + port->sends;
}

enum exec_fault_kind {
    EXEC_NO_FAULT,
    EXEC_PEER_GONE,
    EXEC_MISMATCH,  /* a slot belongs to another call */
    EXEC_BAD_SLOT,  /* it belongs to this call, and yet is not the one that was due */
    EXEC_OVERLAPPED /* two programs of one communicator ran at once */
};

struct exec_fault {
    struct link_signature own, other;
    uint32_t peer;
    uint32_t kind; /* published last */
};

/* These two are written as exec/call_log.h says. */
enum { EXEC_CALL_LOG_LENGTH = 1024, EXEC_WAITS = 32 };

struct exec_entry {
    struct link_signature signature;
    uint64_t digest;   /* of every collective up to this one */
    uint64_t checksum; /* in the high half; the low half is its program's number */
};

struct exec_wait {
    struct link_signature signature;
    uint64_t peer_plus_one; /* the host clears it, to see whether it comes back */
};

/* In host memory that the executor can reach. A `gone` word for each rank follows it. */
struct exec_status {
    /* The host writes this line. */
    uint32_t abort;
    uint8_t rest_of_line[LINK_LINE - sizeof(uint32_t)];
    /* The executor writes the rest. What a kernel writes as it starts is on different lines. */
    struct exec_entry call_log[EXEC_CALL_LOG_LENGTH]; /* the latest collectives, by number */
    uint64_t collectives;                             /* how many have started */
    struct exec_wait waits[EXEC_WAITS];
    struct exec_fault fault;    /* the first one */
    uint32_t started, finished; /* counts of programs */
};

BOTH_SIDES uint32_t *exec_gone(struct exec_status *status) {
    return (uint32_t *)(status + 1);
}
