/* Runs schedules, on the GPU or in host memory. A communicator has one executor, which one thread
 * at a time uses; functions that any thread may call say so. */
#pragma once

#include "exec/program.h"
#include "link/link.h"
#include "plan/plan.h"

/* A GPU's context, or the host. It lasts as long as the process. */
struct exec_device {
    const struct exec_backend *backend;
    int ordinal;
    bool is_asynchronous; /* programs run on after exec_run, and cannot drive the links */
    uint32_t workers_max; /* that can usefully share a program */
    struct link_memory memory;
    struct link_pool local_pool;   /* memory that both sides reach, and that no NIC does */
    struct link_pool *buffer_pool; /* memory like that of users' buffers */
};

/* Calls of 512 KiB, 2 MiB and 8 MiB and up each have their own verdict on packing. */
enum { EXEC_PACK_SIZES = 3 };

static inline uint64_t exec_pack_size(uint32_t index) {
    return (uint64_t)1 << (19 + 2 * index);
}

/* Which calls are packed, on the bulk rings to `peers`. Both ends of a ring must have the same. */
struct exec_packing {
    bool *peers; /* by rank */
    bool always; /* every call of floats, on all the blocks. Otherwise only bf16, by this: */
    uint8_t blocks[EXEC_PACK_SIZES]; /* a GPU's, for a call of that size; 0 leaves it plain */
};

struct exec {
    struct exec_device *device;
    uint32_t size;
    struct link_group *links; /* the owner sets this once it has joined */
    struct exec_status *status;
    struct link_block *status_block;
    struct link_block *spares; /* the largest is first, and graphs use the rest */
    struct exec_binder *binder;
    struct exec_packing packing; /* the owner sets it */
    uint32_t speed;      /* of the fastest way to a peer, nominal, in Mbit/s; the owner sets it */
    uint32_t blocks_max; /* that a kernel may take; the owner may lower it */
    void *own_stream;    /* for work that is Braid's own */
    atomic_bool is_overdue; /* any thread may set it, and exec_run stops waiting in host memory */

    /* What exec_bind has made, for exec_run. */
    struct exec_program *program;
    void **streams;
    uint32_t stream_count;
    struct exec *next; /* in the list that exec_run takes */
};

/* One call, as exec_bind takes it. */
struct exec_request {
    struct exec_call call;
    uint32_t lane_count; /* its lanes follow those of the request before */
    bool is_message;     /* its signature has EXEC_SIGNATURE_MESSAGE */
    bool is_quantised;   /* by plan_quantise */
    void *stream;
};

/* Whether this process's buffers are GPU memory. Fails if it can use neither kind. */
result exec_uses_gpu(bool *gpu);
enum { EXEC_CURRENT_DEVICE = -1 };
result exec_device_find(int ordinal, struct exec_device **device);
/* Memory for users' buffers, on the current device. */
result exec_allocate(size_t size, void **bytes);
result exec_release(void *bytes);

result exec_open(struct exec_device *device, uint32_t size, struct exec **opened);
/* Makes `exec->program`, and any ring that it is the first to use. */
result exec_bind(struct exec *exec, const struct exec_request *requests, uint32_t count,
                 const struct plan_schedule *schedule);
/* Memory for a program's buffers, which lasts until exec_close. Later calls may give the same. */
result exec_spare_memory(struct exec *exec, size_t size, uint8_t **bytes);
/* Runs the programs of a list of executors, all at once. On the GPU it only enqueues them. In host
 * memory it returns when each has finished, recorded a fault, or been aborted. */
result exec_run(struct exec *list);
/* Records a CUDA event on a stream. In host memory there are neither, and it does nothing. */
result exec_record(struct exec *exec, void *event, void *stream);
/* Whether all that was enqueued has finished. */
result exec_is_idle(struct exec *exec, bool *idle);
/* Any thread. Releases programs that wait, now or later. Nothing more may be run. */
void exec_abort(struct exec *exec);
/* After exec_abort. False while kernels or graphs may still use the rings. */
bool exec_is_released(struct exec *exec);
void exec_close(struct exec *exec);

/* A link request's `merge`. A sum is of 16-bit floats, and has the bits that a kernel's would. */
bool exec_merge(struct link_header *slot, const struct link_header *source);

size_t exec_type_size(enum exec_type type);
const char *exec_type_name(enum exec_type type);
/* NCCL's average: floats are scaled by 1/n before the sum, and integers divided after it. */
struct exec_arithmetic exec_average(enum exec_type type, uint32_t ranks);
