/* The executor for GPU memory. Private to this folder. No thread of the library calls CUDA. */
#pragma once

#include "exec/backend.h"
#include "exec/cuda/driver.h"
#include "exec/cuda/kernel.h"

enum gpu_kernel {
    GPU_RUN_1K,
    GPU_RUN_4K,
    GPU_RUN_STORED,
    GPU_STORE,
    GPU_SMALL_FLOAT32,
    GPU_SMALL_FLOAT16,
    GPU_SMALL_BFLOAT16,
    GPU_SMALL_NORM_FLOAT32,
    GPU_SMALL_NORM_FLOAT16,
    GPU_SMALL_NORM_BFLOAT16,
    GPU_RUN_EXTRAS,
    GPU_RUN_EXTRAS_STORED,
    GPU_KERNELS
};

struct gpu_device {
    struct exec_device base;
    struct gpu_device *next;
    CUcontext context;
    unsigned long long id; /* a context's address is reused after a reset, and this is not */
    CUfunction kernels[GPU_KERNELS];
    bool starts_early; /* the kernels wait for the one before them on the stream */
    struct link_pool device_memory;
    struct link_pool ipc_pool; /* see ipc.c */
    uint32_t ipc_count;
};

/* The capture that a stream is in. All zero if none. */
struct gpu_capture {
    cuuint64_t id;
    CUgraph graph;
    CUgraphNode last; /* what the stream's next node will depend on, if that is one node */
};

struct gpu_exec {
    struct exec base;
    struct gpu_device *device;
    struct link_block *state;
    /* For large programs, and for packing. The largest is first, and graphs use the rest. */
    struct link_block *stores, *scratch;
    uint32_t token;
    CUstream stream; /* where the program that is being launched goes */
    bool captured;   /* into a graph */
    CUstream side;   /* for when that cannot be one of the user's */
    CUevent bridge;  /* from one stream to another, within a call */

    /* order.c */
    CUevent order;                /* follows the latest kernel, or graph, of this communicator */
    unsigned long long stream_id; /* of the latest eager kernel */
    CUstream captured_stream;     /* of the latest captured one */
    bool captured_ever;
    struct gpu_capture capture; /* the latest, with our latest kernel in it */
    CUgraphNode record;         /* of `order`, after that kernel */
    atomic_uint graphs;         /* that hold kernels of this communicator */
};

extern const struct exec_backend gpu_backend;

static inline uint8_t *gpu_pointer(CUdeviceptr address) {
    return (uint8_t *)address; /* NOLINT(performance-no-int-to-ptr): the driver deals in numbers */
}

/* ipc.c */
void gpu_ipc_init(struct gpu_device *device, bool integrated);

/* device.c */
result gpu_device_find(int ordinal, struct exec_device **found);
result gpu_allocate(size_t size, void **bytes);
result gpu_release(void *bytes);

/* Makes the device's context current, and lets this thread make calls that would otherwise spoil a
 * capture elsewhere. Fails, quietly, if the context has been destroyed. */
struct gpu_visit {
    bool pushed;
    CUstreamCaptureMode mode;
};
bool gpu_enter(const struct gpu_device *device, struct gpu_visit *visit);
void gpu_leave(struct gpu_visit *visit);
result gpu_context_lost(void);

/* order.c */
result gpu_capture_of(CUstream stream, struct gpu_capture *capture);
/* Around a launch on `gpu->stream`: they keep a communicator's kernels in the order of issue. */
result gpu_order_before(struct gpu_exec *gpu, const struct gpu_capture *capture);
result gpu_order_after(struct gpu_exec *gpu, const struct gpu_capture *capture);

/* launch.c */
result gpu_run(struct exec *list);
