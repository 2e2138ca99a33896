/* What only Braid offers. A program that may run under NCCL too should look these up with dlsym. */
#ifndef BRAID_H
#define BRAID_H

#include <stdint.h>

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Braid's own version, such as "0.2.0". ncclGetVersion gives the NCCL that it stands in for. */
const char *braidGetVersion(void);

/* Sets `*gpu` to 1 if this process's calls take GPU memory, and to 0 if they take host memory. */
ncclResult_t braidUsesGpu(int *gpu);

/* The step that follows an all-reduce in a transformer, in the same kernel. For each row:
 *
 *   residual += the sum of every rank's sendbuff
 *   recvbuff  = residual / sqrt(mean(residual^2) + epsilon) * weight
 *
 * The sum and the new residual are rounded to `datatype`, which is bfloat16, float16 or float32;
 * the rest is done in float32. `weight` has `width` elements, and the other buffers `rows` times
 * that. A row is a multiple of 16 bytes, at most 128 KiB, and all four buffers are aligned to 16.
 * `recvbuff` may be `sendbuff`. In all else it is like ncclAllReduce. */
ncclResult_t braidAllReduceRmsNorm(const void *sendbuff, void *recvbuff, void *residual,
                                   const void *weight, size_t rows, size_t width, float epsilon,
                                   ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);

/* How much of its data this rank has handed to a wire on `comm` so far, before packing and after.
 * Neither counts headers, resending, or what goes straight to a rank on the same host. */
ncclResult_t braidCommGetTraffic(ncclComm_t comm, uint64_t *payloadBytes, uint64_t *wireBytes);

/* The paths that now carry this rank's data to `peer`, in words for people, cut to fit `size`
 * bytes. The text is empty if there is none. */
ncclResult_t braidCommDescribePaths(ncclComm_t comm, int peer, char *text, size_t size);

#ifdef __cplusplus
}
#endif

#endif
