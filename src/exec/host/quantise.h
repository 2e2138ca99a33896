/* A task whose slots have exec/quantise.h's format, in host memory. Any thread may call. */
#pragma once

#include "exec/host/combine.h"
#include "exec/quantise.h"

struct host_quantising {
    uint32_t slots;   /* a bit for each end that is a slot, of quant_length bytes */
    uint32_t sources; /* a bit for each buffer that is quantised as it is read */
    bool result;      /* without this, a task that writes a slot has another as its one source */
};

/* In place of host_combine, for a plain sum. */
void host_combine_quantised(const struct host_instructions *instructions,
                            const struct host_work *work, struct host_quantising quantising);
