/* The choice of executor, and what its two kinds have in common. */
#include "exec/backend.h"

#include <stdlib.h>

static result choose(const struct exec_backend **backend) {
    TRY(setting_check(SETTING_DEVICE));
    bool gpu = setting_is(SETTING_DEVICE, "gpu");
    if (!setting_is(SETTING_DEVICE, "cpu"))
        TRY((result)BASE_MAY_OPEN(exec_cuda_load(backend)));
    if (!*backend && gpu)
        return FAIL(ERR_CUDA, "BRAID_DEVICE=gpu is set, and CUDA finds no GPU; see nvidia-smi");
    if (!*backend)
        *backend = &exec_host_backend;
    return OK;
}

static result get_backend(const struct exec_backend **backend) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const struct exec_backend *chosen;
    base_lock(&lock);
    result outcome = chosen ? OK : choose(&chosen);
    *backend = chosen;
    base_unlock(&lock);
    return outcome;
}

result exec_uses_gpu(bool *gpu) {
    const struct exec_backend *backend;
    TRY(get_backend(&backend));
    *gpu = backend != &exec_host_backend;
    return OK;
}

result exec_device_find(int ordinal, struct exec_device **device) {
    const struct exec_backend *backend;
    TRY(get_backend(&backend));
    return (result)BASE_MAY_OPEN(backend->find(ordinal, device));
}

result exec_allocate(size_t size, void **bytes) {
    const struct exec_backend *backend;
    *bytes = NULL;
    TRY(get_backend(&backend));
    return size ? backend->allocate(size, bytes) : OK;
}

result exec_release(void *bytes) {
    const struct exec_backend *backend;
    if (!bytes)
        return OK;
    TRY(get_backend(&backend));
    return backend->release(bytes);
}

static result prepare(struct exec *exec) {
    size_t size = sizeof *exec->status + exec->size * sizeof(uint32_t);
    exec->binder = exec_binder_make(exec->size);
    exec->packing.peers = calloc(exec->size, sizeof *exec->packing.peers);
    if (!exec->binder || !exec->packing.peers)
        return FAIL_MEMORY();
    TRY(link_pool_take(&exec->device->local_pool, size, &exec->status_block));
    exec->status = memset(exec->status_block->bytes, 0, size);
    return exec->device->backend->open(exec);
}

result exec_open(struct exec_device *device, uint32_t size, struct exec **opened) {
    struct exec *exec = calloc(1, device->backend->exec_size);
    if (!exec)
        return FAIL_MEMORY();
    exec->device = device;
    exec->size = size;
    exec->blocks_max = device->workers_max;
    result outcome = prepare(exec);
    if (outcome == OK)
        *opened = exec;
    else
        exec_close(exec);
    return outcome;
}

result exec_grow(struct exec *exec, struct link_block **list, size_t size) {
    struct link_block *block;
    if (!size || (*list && (*list)->size >= size))
        return OK;
    TRY(link_pool_take(exec->device->buffer_pool, size, &block));
    block->next = *list;
    *list = block;
    return OK;
}

void exec_give_all(struct link_block *list) {
    while (list) {
        struct link_block *block = list;
        list = block->next;
        link_pool_give(block);
    }
}

/* In powers of two, so that the smaller ones together are less than the largest. */
result exec_spare_memory(struct exec *exec, size_t size, uint8_t **bytes) {
    TRY(exec_grow(exec, &exec->spares, (size_t)2 << (63 - __builtin_clzll(MAX(size, 2) - 1))));
    *bytes = exec->spares->bytes;
    return OK;
}

result exec_run(struct exec *list) {
    return list ? list->device->backend->run(list) : OK;
}

result exec_record(struct exec *exec, void *event, void *stream) {
    return exec->device->backend->record ? exec->device->backend->record(exec, event, stream) : OK;
}

result exec_is_idle(struct exec *exec, bool *idle) {
    *idle = true;
    return exec->device->backend->is_idle ? exec->device->backend->is_idle(exec, idle) : OK;
}

void exec_abort(struct exec *exec) {
    word_publish(&exec->status->abort, 1);
    if (exec->device->backend->abort)
        exec->device->backend->abort(exec);
}

bool exec_is_released(struct exec *exec) {
    return !exec->device->backend->is_released || exec->device->backend->is_released(exec);
}

void exec_close(struct exec *exec) {
    exec->device->backend->close(exec);
    link_pool_give(exec->status_block);
    exec_give_all(exec->spares);
    exec_binder_free(exec->binder);
    free(exec->packing.peers);
    free(exec);
}
