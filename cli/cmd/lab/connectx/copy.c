/* The one copy between two processes' memory.
 *
 * Applications poll the data itself, and trust a NIC to write it in order. The kernel's copy keeps
 * no order within one piece. So a short message is placed from here, a word at a time, and the last
 * word of a long one is a piece of its own. */
#include "nic.h"

enum { SHORT_MAX = 1024, WORD = sizeof(uint64_t) };

struct slice {
    unsigned long count;
    struct iovec pieces[CX_PIECES_MAX + 1];
};

static void cut(const struct cx_span *span, size_t offset, size_t length, struct slice *slice) {
    slice->count = 0;
    for (uint32_t i = 0; i < span->count && length; i++) {
        const struct iovec *piece = &span->pieces[i];
        size_t skipped = MIN(offset, piece->iov_len);
        size_t taken = MIN(length, piece->iov_len - skipped);
        if (taken)
            slice->pieces[slice->count++] =
                (struct iovec){(uint8_t *)piece->iov_base + skipped, taken};
        offset -= skipped;
        length -= taken;
    }
}

static void part_last_word(struct slice *slice) {
    if (!slice->count || slice->pieces[slice->count - 1].iov_len <= WORD)
        return;
    struct iovec *last = &slice->pieces[slice->count - 1];
    last->iov_len -= WORD;
    slice->pieces[slice->count++] = (struct iovec){(uint8_t *)last->iov_base + last->iov_len, WORD};
}

static void place_in_order(const struct slice *slice, const uint8_t *from) {
    for (unsigned long i = 0; i < slice->count; i++) {
        uint8_t *to = slice->pieces[i].iov_base;
        for (const uint8_t *end = to + slice->pieces[i].iov_len; to < end;) {
            uint64_t word;
            if ((uintptr_t)to % WORD || end - to < WORD) {
                __atomic_store_n(to++, *from++, __ATOMIC_RELEASE);
                continue;
            }
            memcpy(&word, from, WORD);
            __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
            to += WORD;
            from += WORD;
        }
    }
}

/* Not through libc, where a sanitizer in the application would take DMA for a data race. */
static int cross(const struct cx_transfer *transfer, const struct slice *here,
                 const struct slice *there, uint32_t length) {
    atomic_thread_fence(memory_order_release);
    long copied =
        syscall(transfer->outward ? SYS_process_vm_writev : SYS_process_vm_readv, transfer->pid,
                here->pieces, here->count, there->pieces, there->count, 0UL);
    if (copied < 0)
        return errno;
    return copied == length ? 0 : EFAULT;
}

int cx_copy(const struct cx_transfer *transfer, uint32_t offset, uint32_t length) {
    struct slice here;
    struct slice there;
    if (!length)
        return 0;
    cut(&transfer->here, offset, length, &here);
    if (transfer->held) {
        place_in_order(&here, transfer->held + offset);
        return 0;
    }
    cut(&transfer->there, offset, length, &there);
    if (transfer->outward || length > SHORT_MAX) {
        part_last_word(&here);
        return cross(transfer, &here, &there, length);
    }
    uint8_t bytes[SHORT_MAX];
    struct slice staging;
    staging.count = 1;
    staging.pieces[0] = (struct iovec){bytes, length};
    int error = cross(transfer, &staging, &there, length);
    if (!error)
        place_in_order(&here, bytes);
    return error;
}
