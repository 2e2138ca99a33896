/* What the links show to `braid top`. */
#pragma once

#include <stdint.h>

/* At each tick, with the lock. Writes the page when that is due. */
void link_telemetry_update(int64_t now);
