/* What is known of a job, and the requests that ask a node's agent for it. */
#pragma once

#include "util/schema.h"

/* Why a start ended. */
SCHEMA(job_failure,
    TEXT(node, DEFAULTED), /* the one that went first, if that is known */
    TEXT(why), NUMBER(at_ms));

/* `braid status --json` prints these. */
SCHEMA(job_record,
    TEXT(name),
    /* "starting", "running", "ready", "restarting", "stopped", "exited" or "lost" */
    TEXT(state),
    TEXT(head, DEFAULTED),   /* the machine of its keeper or launcher */
    TEXTS(nodes, DEFAULTED), /* in the ranks' order */
    TEXT(url, DEFAULTED), TEXT(unit, DEFAULTED),
    FLAG(running), /* it has not ended; so also between two starts */
    FLAG(stopped), /* by a user */
    FLAG(service), FLAG(at_boot), FLAG(has_log),
    NUMBER_OR_NULL(exit),                 /* if it has an exit status */
    NUMBER(started_ms), NUMBER(since_ms), /* when it was made, and when `state` began */
    NUMBER(restarts),
    POINTER(job_failure, failure, DEFAULTED), /* the latest */
    TEXT(obstacle, DEFAULTED),                /* why a service cannot start again yet */
    /* The node that told of it. */
    FIELD(struct remote_node *, source, NULL));
SCHEMA_LIST(job_records, job_record);

/* What a keeper writes down. Each node that runs the job's ranks has a copy, as of their start. */
SCHEMA(job_ledger,
    STRUCT(job_record, record),
    TEXT(machine, OPTIONAL), /* that wrote it, since nodes may share a home folder */
    FLAG(kept),              /* the job has a keeper */
    NUMBER(tries), NUMBER(starts), /* launchers that were run; those whose ranks all ran */
    NUMBER(ready_seconds),   /* from the first start until it was ready; 0 if it never was */
    FLAG(shut_out),          /* the latest try could not log in to every node */
    FLAG(is_over),           /* a service must not start again */
    NUMBER(put_off, OPTIONAL), /* tries in a row that lacked the network or the devices */
    /* The rest are of the latest start. */
    TEXTS(weights, OPTIONAL),  /* each node's, as in job_facts */
    TEXTS(images, OPTIONAL),   /* the ids that its image has on the nodes */
    NUMBER(network, OPTIONAL), /* enum job_network */
    NUMBER(devices, OPTIONAL), /* the containers that got a GPU, plus those that got RDMA */
    TEXTS(boots)); /* each node's */

/* How to log in to a job's head. */
SCHEMA(job_contact, TEXT(host), NUMBER(port), TEXT(rsh, OPTIONAL));
SCHEMA_LIST(job_contacts, job_contact);

/* "job-keep" starts a keeper. `spec` is the text of service/spec.c. */
SCHEMA(keep_request, STRUCT(job_record, record), TEXT(spec));
SCHEMA(keep_reply, TEXTS(remarks));

/* "job-list" */
SCHEMA(list_reply, ARRAY(job_ledger, ledgers));

/* "job-log" gives what follows the cursor. */
SCHEMA(log_cursor,
    TEXT(name), NUMBER(file), NUMBER(offset), /* zeros are the start */
    FLAG(waits)); /* a moment for news, if there is none */
SCHEMA(log_reply,
    TEXT(bytes), /* in base64 */
    STRUCT(log_cursor, next),
    FLAG(at_end),                /* of all that had been written when `ledger` was read */
    STRUCT(job_ledger, ledger));

/* "job-stop" ends the job's keeper or, with `ranks`, the ranks that this node runs. Jobs in the
 * foreground may share a name, so the ranks must also be of the job that has that `started_ms`. */
SCHEMA(stop_request,
    TEXT(name), FLAG(ranks), NUMBER(started_ms),
    FLAG(leaves_word)); /* for a keeper that cannot be reached now */
SCHEMA(stop_reply, FLAG(was_running));
