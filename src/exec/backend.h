/* What an executor's two kinds implement. Private to this folder. */
#pragma once

#include "exec/exec.h"

/* Each is described beside the function of exec.h that calls it. */
struct exec_backend {
    size_t exec_size; /* of a struct that begins with a struct exec */
    result (*find)(int ordinal, struct exec_device **device);
    result (*allocate)(size_t size, void **bytes);
    result (*release)(void *bytes);
    result (*open)(struct exec *exec);
    result (*run)(struct exec *list);
    void (*close)(struct exec *exec); /* also after an `open` that failed */
    /* NULL where nothing goes on after `run` has returned. */
    result (*record)(struct exec *exec, void *event, void *stream);
    result (*is_idle)(struct exec *exec, bool *idle);
    void (*abort)(struct exec *exec);
    bool (*is_released)(struct exec *exec);
};

extern const struct exec_backend exec_host_backend;
/* Sets `backend` to NULL on a machine with no GPU. Fails if there is one that cannot be used. */
result exec_cuda_load(const struct exec_backend **backend);

enum { EXEC_RING_SLAB = 2 << 20, EXEC_LOCAL_SLAB = 256 << 10 };

/* bind.c. This many bytes after a program may be read. */
enum { EXEC_PROGRAM_SLACK = 4096 };
struct exec_binder *exec_binder_make(uint32_t size);
void exec_binder_free(struct exec_binder *binder);

/* Puts a block of the buffer pool first in a list, unless the first is large enough. */
result exec_grow(struct exec *exec, struct link_block **list, size_t size);
void exec_give_all(struct link_block *list);
