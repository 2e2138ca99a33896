/* The one piece of a program that the links' threads run. See link/forward.c. */
#include "exec/exec.h"
#include "exec/host/combine.h"
#include "exec/host/float_mode.h"
#include "exec/task.h"

bool exec_merge(struct link_header *slot, const struct link_header *source) {
    const struct link_header due = {
        .signature = slot->signature, .sequence = slot->source_sequence, .length = slot->length};
    if (exec_header_check(&due, LINK_PLAIN, source) != EXEC_NO_FAULT)
        return false;
    const struct exec_arithmetic sum = {.type = exec_signature_type(slot->signature),
                                        .reduce_op = EXEC_SUM};
    const struct host_work work = {
        .arithmetic = &sum,
        .bytes = slot->length,
        .source_count = slot->encoding == LINK_TO_ADD ? 2 : 1,
        .destination_count = 1,
        .data = {(uint8_t *)(source + 1), (uint8_t *)(slot + 1), (uint8_t *)(slot + 1)}};
    uint64_t mode = float_mode_enter();
    host_combine(host_instructions(0), &work);
    float_mode_leave(mode);
    return true;
}
