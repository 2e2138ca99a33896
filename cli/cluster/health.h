/* What a node reports beyond its inventory: its set-up, its health and its counters. */
#pragma once

#include "cluster/messages.h"

struct xid_list ARRAY_OF(int64_t);

/* Only root sees all of it. It holds no file's text, and so no secret. */
struct setup {
    bool root;
    const char *manager;  /* "netplan", "NetworkManager" or "" */
    const char *firewall; /* "ufw", "firewalld" or "" */
    struct net_profiles profiles;
    struct net_plan *plan;                         /* of the last `braid up`, or NULL */
    const char *profile_trouble, *journal_trouble; /* why those two are unknown, or NULL */
    bool pending;                                  /* a `braid up` is under way, or was cut short */
    struct texts edited;   /* the files that have changed since `braid up` wrote them */
    struct texts jobs;     /* such as "python (pid 7)" */
    struct xid_list *xids; /* the GPU's faults since boot; NULL if the kernel's log is closed */
};

/* A setting that chooses devices. */
struct health_pin {
    const char *name, *value, *where;
};

struct health_image {
    const char *tag;
    const char *layers; /* a digest */
    bool cuda;          /* it is built for GPUs */
};
struct health_images ARRAY_OF(struct health_image);

/* A figure that the GPU does not report is NULL. */
struct health_gpu {
    const int64_t *clock, *max_clock; /* MHz */
    const int64_t *celsius, *replays, *busy /* per cent */, *throttling /* NVML's reasons */;
};

/* As the user who will run the jobs finds the node. */
struct health {
    int64_t memory_total, memory_available, cma_total, cma_free; /* bytes */
    int64_t memlock;                                             /* bytes, or -1 for no limit */
    bool verbs_files, verbs_library;
    bool removes_ipc;      /* logind removes the user's shared memory at the last logout */
    const char *installed; /* the build of the `braid` on the PATH, or "" */
    struct ARRAY_OF(struct health_pin) pins;
    struct health_images images;
    struct ARRAY_OF(struct health_gpu) gpus;
    int64_t nvml_error;
    struct pairs failures; /* the last state of failed jobs, by file */
};

struct loss_counter {
    const char *device, *name;
    int64_t value;
};

/* Of lost and damaged packets, on each half. */
struct loss_counters {
    struct ARRAY_OF(struct loss_counter) counters;
};

struct nccl_location {
    const char *path; /* NULL if it is not installed */
};

extern const struct schema nccl_location_schema, setup_schema, health_schema, loss_counters_schema;
