/* `braid doctor` runs its checks in order, from the cables up. To add one, write its function and
 * give it a row in doctor.c. A check that finds a half unusable marks it `faulted`, and later
 * checks pass it over, so that a cause is reported once. */
#pragma once

#include "cmd/doctor/results.h"
#include "cmd/map/map.h"

enum doctor_level { DOCTOR_FAULT, DOCTOR_ADVICE, DOCTOR_NOTE };

/* A half and its partner. */
struct doctor_path {
    struct map_half *ends[2];
    struct probe *opened[2];       /* each end's queue pair; NULL over TCP */
    struct probe *joins[2], *flow; /* the latest */
    uint32_t turn;                 /* in the check under way, from 1; or 0 if it is left out */
    double gbps[2], together, round_trip; /* gbps[i] is towards ends[i] */
    bool suspect[2], failed;
};

struct doctor {
    bool json, force, passive, deep;
    const char *report; /* as given to --report, or NULL */
    struct map map;
    const struct health *health; /* of each node */
    struct results results;
    const char *check;   /* the check under way */
    const char *summary; /* what it saw, or NULL */
    const char *skipped; /* why it could not look, or NULL */
    bool no_rdma[REMOTE_NODES_MAX], walled[REMOTE_NODES_MAX];
    bool deaf[REMOTE_NODES_MAX]; /* it has been named already, for not answering ping */
    bool broken; /* a fault has been named that a collective would only meet again */
    struct ARRAY_OF(
        struct doctor_path) paths; /* after doctor_bandwidth, one for each measurement */

    /* For --deep */
    uint32_t soak_seconds;
    const char *nccl;                         /* as given to --nccl, or NULL */
    json_t *logs;                             /* of the ranks that failed or warned */
    struct result_gpu gpus[REMOTE_NODES_MAX]; /* each one's best; no model if it was not timed */
    bool bad_gpu[REMOTE_NODES_MAX]; /* it has been named, and a soak would only meet it again */
};

struct finding {
    const char *code; /* as docs/troubleshooting.md lists them */
    enum doctor_level level;
    const char *key; /* findings of one code and key have one cause, and are merged; or NULL */
    const struct map_node *node;
    struct map_half *half, *other; /* in place of `node` */
    bool breaks;                   /* the halves, or the collective */
    const char *seen, *mend, *confirm, *at_switch;
};

/* findings.c */

void doctor_find(struct doctor *doctor, struct finding finding);
#define FIND(doctor, ...) doctor_find(doctor, (struct finding){__VA_ARGS__})
uint32_t doctor_count(const struct doctor *doctor, enum doctor_level level, const char *check);
void doctor_print_findings(const struct doctor *doctor, FILE *file);
/* "on spark1: COMMAND" */
#define ON(node, ...) cli_format("on %s: %s", (node)->name, cli_format(__VA_ARGS__))
/* "spark1 enp1s0f0np0" */
const char *doctor_name(const struct map_half *half);
/* Whether it is on a segment, and nothing has been found against it. */
bool doctor_is_sound(const struct map_half *half);

/* addresses.c */

/* Whether its twin may answer ARP for it. */
bool doctor_shares_arp(const struct map_half *half);
#define DOCTOR_MEND_ARP                                                                            \
    "braid up; or on each: sudo sysctl net.ipv4.conf.all.arp_ignore=1 "                            \
    "net.ipv4.conf.all.arp_announce=2 && sudo ip neigh flush all"
/* How the library goes round that, and so the probes too. By the twin, only TCP gets through. */
enum doctor_detour { DOCTOR_DIRECT, DOCTOR_BY_IPV6, DOCTOR_BY_ROCE_V1, DOCTOR_BY_TWIN };
enum doctor_detour doctor_detour(const struct map_half *half, const struct map_half *partner);
struct probe *doctor_aim_tcp(const struct map_half *from, const struct map_half *to);
/* The address to which `partner` sends its probes for the half; or NULL. */
const char *doctor_address(const struct map_half *half, const struct map_half *partner);

/* packets.c */

/* The half's next partner, if there is nothing against either, and an address to probe; or NULL. */
struct map_half *doctor_partner(struct map *map, const struct map_half *half);

/* bandwidth.c */

/* A probe of that end's queue pair. */
struct probe *doctor_probe_end(const struct doctor_path *path, int end);

/* jobs.c */

/* A node's part in a job. Jobs with no node in common may run at once. */
struct doctor_rank {
    const char *arguments;        /* of `braid`, for the shell; NULL if the node has no part */
    const char *settings;         /* NAME=VALUE words for the shell, or NULL */
    const struct map_node *first; /* the node of its job's rank 0 */
    uint32_t rank, ranks;
    struct remote_node *remote; /* doctor_run sets this and the rest */
    bool started, ended;        /* it has ended if its node was lost */
    bool overdue;               /* it was stopped for taking too long */
    struct rank_ending ending;  /* all zeros unless it ran to an end */

    /* In rank 0, for the whole job. */
    const char *id; /* once that rank has made one */
    int64_t deadline;
    bool has_failed; /* the deadline is only for the aftermath */
};

/* What every job's arguments have, after those that choose its program. */
#define DOCTOR_JOB_FLAGS "--json-lines --id-file id -T 30"

/* Makes one job of all nodes, in `order` unless that is NULL. */
void doctor_enlist_all(struct doctor *doctor, struct doctor_rank *ranks, struct map_node **order,
                       const char *arguments);
/* Runs ranks[i] on node i. `seconds` is how long their work is meant to last, or 0 if that is not
 * set. Ranks that overstay, or outlive another's failure, are stopped. */
void doctor_run(struct doctor *doctor, struct doctor_rank *ranks, const char *doing,
                double seconds);
/* Why the rank failed; NULL if it did not, or only because another did. */
const char *doctor_complaint(const struct doctor_rank *rank);
/* Whether that is wrong data, which this rank saw in the library's test at init or in a result. */
bool doctor_saw_wrong(const struct doctor_rank *rank);
/* What follows `mark` in the first line of its log that has it; or "". */
const char *doctor_log_after(const struct doctor_rank *rank, const char *mark);
/* Unpacks a line of the output of a rank. Without that line, it gives false and all zeros. */
bool doctor_line(struct doctor *doctor, const struct doctor_rank *rank, uint32_t index,
                 const struct schema *schema, void *line);
/* Says what comes next, where no terminal shows the progress. */
void doctor_announce(const char *doing);
#define DOCTOR_TELL_US "attach the report of `braid doctor --deep` to a bug report"
#define DOCTOR_POWER_CYCLE "sudo poweroff, and unplug its power supply for a minute"

/* report.c */

/* What --json prints. */
json_t *doctor_describe(struct doctor *doctor);
/* Returns an exit status, and says why. `path` is NULL for a new name in the working folder. */
int doctor_report_check(const char *path);
/* Returns the file's name, or NULL with a message. */
const char *doctor_report_write(struct doctor *doctor, const char *path);

/* tables.c */

void doctor_print_tables(const struct doctor *doctor, FILE *file);

typedef void doctor_check(struct doctor *doctor);
doctor_check doctor_logins, doctor_links, doctor_pcie;              /* links.c */
doctor_check doctor_addresses;                                      /* addresses.c */
doctor_check doctor_packets;                                        /* packets.c */
doctor_check doctor_firewall;                                       /* firewall.c */
doctor_check doctor_bandwidth;                                      /* bandwidth.c */
doctor_check doctor_rdma;                                           /* rdma.c */
doctor_check doctor_versions, doctor_settings;                      /* software.c */
doctor_check doctor_reboot, doctor_drift;                           /* history.c */
doctor_check doctor_gpus;                                           /* gpu.c */
doctor_check doctor_gpu_speed;                                      /* gpu_speed.c */
doctor_check doctor_writes, doctor_soak_paths, doctor_soak_cluster; /* soak.c */
doctor_check doctor_collective, doctor_timings, doctor_nccl;        /* collectives.c */
