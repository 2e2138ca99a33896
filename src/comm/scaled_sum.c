/* A communicator's PreMulSum operators. */
#include "comm/private.h"

result comm_scaled_sum_create(struct comm *comm, const struct exec_arithmetic *arithmetic,
                              uint32_t *index) {
    for (*index = 0; comm_scaled_sum_find(comm, *index);)
        ++*index;
    if (!RESERVE(comm->scaled_sums, comm->scaled_sum_capacity, *index + 1))
        return FAIL_MEMORY();
    comm->scaled_sums[*index] = *arithmetic;
    comm->scaled_sum_count = MAX(comm->scaled_sum_count, *index + 1);
    return OK;
}

const struct exec_arithmetic *comm_scaled_sum_find(const struct comm *comm, uint32_t index) {
    if (index >= comm->scaled_sum_count || !comm->scaled_sums[index].scales)
        return NULL;
    return &comm->scaled_sums[index];
}

bool comm_scaled_sum_destroy(struct comm *comm, uint32_t index) {
    if (!comm_scaled_sum_find(comm, index))
        return false;
    comm->scaled_sums[index].scales = false;
    return true;
}
