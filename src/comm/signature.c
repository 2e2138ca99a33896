/* A call's signature spells the call out, so that a mismatch can show both sides. */
#include "comm/private.h"
#include "exec/call_log.h"

#include <inttypes.h>

_Static_assert((uint64_t)PLAN_ROW_MAX << 32 >> EXEC_STAMP_AT == 0,
               "a stamp has its bits to itself");

struct link_signature comm_signature_of(const struct comm_call *call) {
    bool message = call->operation >= PLAN_SEND;
    uint64_t operation = message ? PLAN_SEND | EXEC_SIGNATURE_MESSAGE : call->operation;
    operation |= call->is_unlogged ? EXEC_SIGNATURE_MESSAGE : 0;
    uint64_t root = message ? 0 : call->root | call->norm.row_bytes;
    uint64_t moves = plan_operation_reduces(call->operation) ? 0 : EXEC_SIGNATURE_MOVES;
    uint64_t type = (uint64_t)call->arithmetic.type << EXEC_SIGNATURE_TYPE_AT;
    return (struct link_signature){{comm_call_bytes(call), operation | type |
                                                               (uint64_t)call->reduction << 16 |
                                                               moves | root << 32}};
}

void comm_signature_describe(struct link_signature signature, char *text, size_t size) {
    static const char *const operators[COMM_OPERATORS] = {
        "sum", "prod", "max", "min", "avg", "premulsum", "sum and RMSNorm"};
    enum plan_operation operation = (uint8_t)signature.words[1];
    uint8_t reduction = (uint8_t)(signature.words[1] >> 16);
    enum exec_type type = exec_signature_type(signature);
    uint64_t count = signature.words[0] / (type < EXEC_TYPES ? exec_type_size(type) : 1);
    base_format(text, size, "%s(count %" PRIu64 ", %s",
                operation == PLAN_SEND ? "Send/Recv" : plan_operation_name(operation), count,
                exec_type_name(type));
    if (operation < PLAN_OPERATIONS && plan_operation_reduces(operation))
        base_append(text, size, ", %s", reduction < COMM_OPERATORS ? operators[reduction] : "?");
    if (operation == PLAN_BROADCAST || operation == PLAN_REDUCE || operation == PLAN_GATHER ||
        operation == PLAN_SCATTER)
        base_append(text, size, ", root %u", (uint32_t)(signature.words[1] >> 32));
    if (reduction == COMM_NORMED_SUM)
        base_append(text, size, " of %u-byte rows", (uint32_t)(signature.words[1] >> 32));
    base_append(text, size, ")");
}

bool comm_signature_needs_all(struct link_signature signature) {
    enum plan_operation operation = (uint8_t)signature.words[1];
    return !plan_operation_has_root(operation);
}
