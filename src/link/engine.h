/* Private to this layer. */
#pragma once

#include "base/base.h"

/* Starts listening, and the threads, unless that has been done. They stop when the process exits.
 */
result link_engine_start(void);
