/* The failure record. Private to this folder. */
#pragma once

#include "telemetry/telemetry.h"

/* Starts the thread that writes it. */
result telemetry_failure_start(void);
/* Queues `why` and the page as text, for the rank's file. One thread at a time may call. */
void telemetry_failure_queue(const struct telemetry_page *page, uint32_t rank, const char *why);
