/* What is known of a job: `braid status --json` prints these. */
#pragma once

#include "util/schema.h"

/* Why a start ended. */
SCHEMA(job_failure,
    TEXT(node, DEFAULTED), /* the one that went first, if that is known */
    TEXT(why), NUMBER(at_ms));

SCHEMA(job_record,
    TEXT(name),
    /* "starting", "running", "ready", "restarting", "stopped", "exited" or "lost" */
    TEXT(state),
    TEXT(head, DEFAULTED), TEXTS(nodes, DEFAULTED), /* in the ranks' order */
    TEXT(url, DEFAULTED), TEXT(unit, DEFAULTED),
    FLAG(running),        /* it has not ended; so also between two starts */
    FLAG(stopped),        /* by a user */
    FLAG(service), FLAG(at_boot), FLAG(has_log),
    NUMBER_OR_NULL(exit), /* if it has an exit status */
    NUMBER(started_ms), NUMBER(since_ms), /* when it was made, and when `state` began */
    NUMBER(restarts), POINTER(job_failure, failure, DEFAULTED)); /* the latest */
SCHEMA_LIST(job_records, job_record);
