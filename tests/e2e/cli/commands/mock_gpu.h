/* What the shim needs of mock_gpu.c. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Set in the mock's pointers, so that the CPU faults if it touches "GPU memory". */
#define MOCK_GPU_MARK ((uintptr_t)1 << 55)

/* Copies the argument, and runs the function when the stream, or a graph, gets to it. */
void mock_gpu_enqueue(void (*run)(const void *argument), const void *argument, size_t size);
/* The host memory behind a pointer of the mock's. */
void *mock_gpu_memory(unsigned long long pointer);
