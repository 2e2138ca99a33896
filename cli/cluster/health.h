/* What a node reports beyond its inventory: its set-up, its health and its counters. */
#pragma once

#include "cluster/messages.h"
#include "util/nvml.h"

struct xid_list ARRAY_OF(int64_t);

/* Only root sees all of it. It holds no file's text, and so no secret. */
SCHEMA(setup,
    FLAG(root),
    TEXT(manager),  /* "netplan", "NetworkManager" or "" */
    STRUCT(net_profiles, profiles),
    POINTER(net_plan, plan, OPTIONAL),                                /* of the last `braid up` */
    POINTER(extras, extras, OPTIONAL),
    TEXT(profile_trouble, OPTIONAL), TEXT(journal_trouble, OPTIONAL), /* why those are unknown */
    FLAG(pending), /* a `braid up` is under way, or was cut short */
    TEXTS(edited), /* the files that have changed since `braid up` wrote them */
    TEXTS(jobs),   /* such as "python (pid 7)" */
    /* The GPU's faults since boot; NULL if the kernel's log is closed. */
    FIELD(struct xid_list *, xids, SCHEMA_POINTER(SCHEMA_ARRAY(&number_schema)), OPTIONAL));

/* What can drop the packets that come in, or pass through. */
SCHEMA(firewall,
    TEXT(kind),    /* "ufw", "firewalld", "nftables", "iptables"; or "" if none was seen */
    FLAG(unread),  /* the kernel's rules could not be listed */
    TEXTS(chains), /* nft's, such as "inet filter input" */
    TEXTS(tools),  /* "iptables" and "ip6tables", where their INPUT drops */
    /* The same two for what is forwarded, whatever the `kind`. */
    TEXTS(forward_chains), FLAG(forward_by_iptables),
    PAIRS(zones), TEXT(default_zone, OPTIONAL)); /* firewalld's, by device */

/* A setting that chooses devices. */
SCHEMA(health_pin, KEY(name), TEXT(value), TEXT(where));

/* `layers` is a digest, and `cuda` marks an image that is built for GPUs. */
SCHEMA(health_image, KEY(tag), TEXT(layers), FLAG(cuda));

SCHEMA(health_request, TEXT(user));
/* The node as that user, who will run the jobs, finds it. */
SCHEMA(health,
    /* In bytes. The report has these under their names in /proc/meminfo. */
    NUMBER(memory_total, NAMED("MemTotal")), NUMBER(memory_available, NAMED("MemAvailable")),
    NUMBER(cma_total, NAMED("CmaTotal")), NUMBER(cma_free, NAMED("CmaFree")),
    NUMBER(memlock), /* bytes, or -1 for no limit */
    FLAG(verbs_files), FLAG(verbs_library),
    FLAG(removes_ipc), /* logind removes the user's shared memory at the last logout */
    TEXT(installed),   /* the build of the `braid` on the PATH, or "" */
    MAP(health_pin, pins), MAP(health_image, images), STRUCT(nvml_gpus, gpus), NUMBER(nvml_error),
    /* The last state of failed jobs, by file. */
    PAIRS(failures));

/* Of lost and damaged packets, on each half. */
SCHEMA(loss_counter, TEXT(device), TEXT(name), NUMBER(value));
SCHEMA(loss_counters, ARRAY(loss_counter, counters));

/* NULL if it is not installed. */
SCHEMA(nccl_location, TEXT(path, DEFAULTED));
