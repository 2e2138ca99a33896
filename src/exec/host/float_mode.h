/* An application may have its threads flush denormals, round otherwise or trap, and new threads
 * inherit that. A sum must have the GPU's bits all the same. <fenv.h> would need libm. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
enum { FLOAT_MODE_DEFAULT = 0x1f80, FLOAT_MODE_FLAGS = 0x3f };

static inline uint64_t float_mode_get(void) {
    return __builtin_ia32_stmxcsr();
}

static inline void float_mode_set(uint64_t mode) {
    __builtin_ia32_ldmxcsr((uint32_t)mode);
}
#else
enum { FLOAT_MODE_DEFAULT = 0, FLOAT_MODE_FLAGS = 0 };

static inline uint64_t float_mode_get(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void float_mode_set(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#endif

/* Sets IEEE 754's default mode, and returns what float_mode_leave needs to undo that. */
static inline uint64_t float_mode_enter(void) {
    uint64_t mode = float_mode_get();
    if ((mode & ~(uint64_t)FLOAT_MODE_FLAGS) == FLOAT_MODE_DEFAULT)
        return FLOAT_MODE_DEFAULT;
    float_mode_set(FLOAT_MODE_DEFAULT);
    return mode;
}

static inline void float_mode_leave(uint64_t mode) {
    if (mode != FLOAT_MODE_DEFAULT)
        float_mode_set(mode);
}
