/* Protection domains, and registered memory. */
#include "nic.h"

#include <sys/mman.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum {
    KEY_SHIFT = 8, /* the low byte of a key changes each time that its entry is used */
    NEEDS_LOCAL_WRITE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    ACCESS_KNOWN = IBV_ACCESS_LOCAL_WRITE | NEEDS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                   IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE,
};

struct cx_mr {
    struct ibv_mr verbs;
    struct cx_resource resource;
};

static void destroy_pd(void *pd) {
    ibv_dealloc_pd(pd);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct cx_pd *pd = cx_allocate(sizeof *pd);
    if (!pd)
        return NULL;
    pd->verbs = (struct ibv_pd){context, ++cx_lab->domains_made};
    cx_adopt(context, &pd->resource, pd, destroy_pd);
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    struct cx_pd *own = (struct cx_pd *)pd;
    if (own->users)
        return errno = EBUSY;
    cx_disown(pd->context, &own->resource);
    free(own);
    return 0;
}

static struct cx_key *entry_of(uint32_t key) {
    return &cx_lab->keys[(key >> KEY_SHIFT) % CX_KEYS];
}

/* Returns 0 if all are in use. */
static uint32_t take_key(void) {
    for (uint32_t tries = 0; tries < CX_KEYS; tries++) {
        uint32_t count = cx_lab->keys_made++;
        uint32_t key = count % CX_KEYS << KEY_SHIFT | (1 + count % 255);
        uint32_t nobody = 0;
        if (atomic_compare_exchange_strong(&entry_of(key)->owner, &nobody, cx_owner()))
            return key;
    }
    return 0;
}

/* Pinning brings every page in, and fails on one that is not mapped for that use. */
static bool bring_in(void *address, size_t length, bool writes) {
    uint8_t *first = (uint8_t *)address - (uintptr_t)address % (size_t)getpagesize();
    size_t size = cx_pages((uintptr_t)address, length);
    int advice = writes ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (madvise(first, 0, advice) != 0) /* before Linux 5.14 */
        return msync(first, size, MS_ASYNC) == 0;
    return madvise(first, size, advice) == 0;
}

static void destroy_mr(void *mr) {
    ibv_dereg_mr(mr);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access) {
    bool writes = access & IBV_ACCESS_LOCAL_WRITE;
    if (access & IBV_ACCESS_ON_DEMAND)
        return CX_REFUSE(EOPNOTSUPP);
    if (!length || length > INT64_MAX / 2 || access & ~(unsigned)ACCESS_KNOWN ||
        (access & NEEDS_LOCAL_WRITE && !writes))
        return CX_REFUSE(EINVAL);
    size_t pinned = cx_pages((uintptr_t)addr, length);
    if (!cx_pin(pinned))
        return CX_REFUSE(ENOMEM);
    bool is_mapped = bring_in(addr, length, writes);
    struct cx_mr *mr = is_mapped ? cx_allocate(sizeof *mr) : NULL;
    uint32_t key = mr ? take_key() : 0;
    if (!key) {
        free(mr);
        cx_unpin(pinned);
        return CX_REFUSE(is_mapped ? ENOMEM : EFAULT);
    }
    struct cx_key *entry = entry_of(key);
    entry->domain = pd->handle;
    entry->access = access;
    entry->iova = iova;
    entry->address = (uintptr_t)addr;
    entry->length = length;
    entry->value = key;
    mr->verbs = (struct ibv_mr){pd->context, pd, addr, length, key, key, key};
    ((struct cx_pd *)pd)->users++;
    cx_adopt(pd->context, &mr->resource, mr, destroy_mr);
    return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                               int access) {
    return ibv_reg_mr_iova2(pd, addr, length, iova, (unsigned)access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    struct cx_engine *engine = ((struct cx_context *)mr->context)->device->engine;
    struct cx_key *entry = entry_of(mr->handle);
    struct cx_qp *qp;
    cx_engine_lock(engine);
    entry->value = 0;
    LIST_FOREACH (qp, &engine->queue_pairs, in_engine)
        if (qp->verbs.pd == mr->pd)
            cx_await_responder(qp);
    cx_engine_unlock(engine);
    cx_unpin(cx_pages(entry->address, entry->length));
    entry->owner = 0;
    ((struct cx_pd *)mr->pd)->users--;
    cx_disown(mr->context, &((struct cx_mr *)mr)->resource);
    free(mr);
    return 0;
}

uint64_t cx_translate(uint32_t domain, struct ibv_sge piece, uint32_t access) {
    const struct cx_key *entry = entry_of(piece.lkey);
    if (!piece.lkey || entry->value != piece.lkey || entry->domain != domain ||
        (entry->access & access) != access)
        return 0;
    uint64_t offset = piece.addr - entry->iova;
    bool is_inside = offset <= entry->length && piece.length <= entry->length - offset;
    return is_inside ? entry->address + offset : 0;
}
