/* Where a rank's buffers are: on a GPU, with one stream, or in host memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "nccl.h"

struct device_identity {
    char name[27];
    bool has_mps;
    uint8_t uuid[16];
};

struct device {
    bool is_gpu;
    bool uses_host_memory; /* also true of a GPU that has none of its own, as in a GB10 */
    bool has_watchdog;     /* the driver ends a kernel that runs for long */
    uint32_t gpu_count;
    int multiprocessors; /* that this process may use, which MPS can limit */
    struct device_identity identity;
    cudaStream_t stream;
    struct CUfunc_st *spin; /* loaded at its first use */
    uint8_t *stage;         /* what the CPU reads and writes in place of GPU memory */
};

struct device_graph {
    struct CUgraph_st *graph;
    struct CUgraphExec_st *instance;
};

/* Takes the GPU whose turn it is, if there is one and BRAID_DEVICE is not cpu. */
void device_open(uint32_t local_rank, struct device *device);
/* `size` is the most that is edited or read at once. */
void device_make_stage(struct device *device, size_t size);
uint8_t *device_allocate(const struct device *device, size_t size);
void device_free(const struct device *device, uint8_t *bytes);

/* These need an idle stream. To write: fill what device_edit gives, then call device_commit. */

uint8_t *device_edit(const struct device *device, uint8_t *bytes);
void device_commit(const struct device *device, uint8_t *bytes, size_t size);
/* What it gives lasts until the next edit or read. */
const uint8_t *device_read(const struct device *device, const uint8_t *bytes, size_t size);
void device_set(const struct device *device, uint8_t *bytes, uint8_t value, size_t size);

bool device_is_idle(const struct device *device);
/* Keeps the stream busy for so long, or without a GPU the calling thread. The first call must not
 * be captured. */
void device_spin(struct device *device, uint32_t microseconds);

/* On a GPU only. */

/* A kernel of a fatbin or of PTX text, which stays loaded. */
struct CUfunc_st *device_load(const void *fatbin, const char *name);
/* These two only add to the stream. `arguments` point to the kernel's arguments. */
void device_launch(const struct device *device, struct CUfunc_st *kernel, uint32_t blocks,
                   uint32_t threads, void **arguments);
void device_copy(const struct device *device, uint8_t *to, const uint8_t *from, size_t size);

void device_begin_capture(const struct device *device);
struct device_graph device_end_capture(const struct device *device);
void device_replay(const struct device *device, struct device_graph graph);
/* It may be all zeros. */
void device_forget(struct device_graph graph);
