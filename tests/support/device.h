/* Streams, copies and graphs for a rank, so that one test serves host memory and the GPU. In host
 * memory a stream is NULL and everything is complete at once. */
#pragma once

#include <stdbool.h>

#include "nccl.h"

/* For the test's own process, which must not ask CUDA: whether BRAID_DEVICE is gpu. */
bool device_is_gpu(void);
#define SKIP_WITHOUT_GPU()                                                                         \
    do {                                                                                           \
        if (!device_is_gpu()) {                                                                    \
            print_message("this needs a GPU, and runs from `make test-gpu`\n");                    \
            skip();                                                                                \
        }                                                                                          \
    } while (0)

/* Makes the first GPU current on this thread. */
void device_start(void);
cudaStream_t device_stream(void);
void *device_allocate(size_t size);
/* Ordered on the stream. A put has taken its bytes when it returns, and a get waits for them. */
void device_put(void *to, const void *from, size_t size, cudaStream_t stream);
void device_get(void *to, const void *from, size_t size, cudaStream_t stream);
void device_wait(cudaStream_t stream);
/* CUDA's code for the stream: 0 when idle, DEVICE_BUSY, or an error. */
enum { DEVICE_BUSY = 600 };
int device_query(cudaStream_t stream);

/* On the GPU only. Capture is in global mode, the strictest. */
struct device_graph {
    void *graph, *instance;
};
void device_capture(cudaStream_t stream);
struct device_graph device_end_capture(cudaStream_t stream);
void device_replay(struct device_graph graph, cudaStream_t stream);
void device_forget(struct device_graph graph);
/* Of the graph's only kernel. */
struct device_grid {
    unsigned blocks, threads;
    int registers;
};
struct device_grid device_grid_of(struct device_graph graph);
/* Holds up the stream for a tenth of a second, as other work would. */
void device_dawdle(cudaStream_t stream);
void *device_event(void);
/* CUDA's code for the event, as for a stream. */
int device_query_event(void *event);
/* Leaves this thread with no context, and tells whether it has one. */
void device_drop_context(void);
bool device_has_context(void);
/* What cudaDeviceReset does. */
void device_reset(void);
/* Streams of a green context that has few multiprocessors. No two parts share any. */
void device_green_streams(unsigned processors, unsigned part, cudaStream_t *streams, size_t count);
/* A kernel that copies a word as soon as the kernel before it lets it start. */
void *device_early_reader(void);
void device_read_early(void *reader, void *to, const void *from, cudaStream_t stream);
