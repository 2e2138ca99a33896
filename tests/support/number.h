/* The element types, worked out from their definitions and apart from the library's own code. */
#pragma once

#include <stdbool.h>

#include "nccl.h"

size_t number_size(ncclDataType_t type);
bool number_is_float(ncclDataType_t type);
/* Exact, except for 64-bit integers of over 53 bits. */
double number_read(ncclDataType_t type, const void *element);
/* Floats round to nearest even, and the 8-bit ones saturate. Integers wrap. */
void number_write(ncclDataType_t type, void *element, double value);

/* The reduction of one element from each of `count` ranks, in order, as a single step makes it.
 * With `scales`, the operator is a sum and each element is first multiplied by its scale. */
void number_reduce(ncclDataType_t type, ncclRedOp_t op, const void *elements, const void *scales,
                   int count, void *total);
/* Equal bits, or both NaN. */
bool number_is_same(ncclDataType_t type, const void *left, const void *right);
