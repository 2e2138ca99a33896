/* A float as its bits, and back. Both C and CUDA compile this. */
#pragma once

#include <string.h>

#include "link/slot.h"

BOTH_SIDES uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

BOTH_SIDES float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
