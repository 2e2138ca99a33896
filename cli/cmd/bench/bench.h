/* `braid bench`. The command forks this host's ranks and watches them (launch.c). Each rank joins
 * the others through each library (rank.c), and times and checks one row after another: of an
 * operation (measure.c), or of a model's step (step_measure.c).
 * A rank that meets an error ends there, through bench_fail, so few functions return a status. */
#pragma once

#include "cmd/bench/device.h"
#include "cmd/bench/library.h"
#include "cmd/bench/model.h"
#include "cmd/bench/operation.h"
#include "cmd/bench/pattern.h"
#include "launch/launch.h"

enum { BENCH_RANKS_MAX = 256, BENCH_LIBRARIES_MAX = 4, BENCH_ALL = -1, BENCH_UNSET = -2 };
enum { BENCH_SIZES_MAX = 64, BENCH_SECTIONS_MAX = 16 };
enum bench_place { BENCH_OUT_OF_PLACE, BENCH_IN_PLACE, BENCH_PLACES };
enum bench_average { BENCH_RANK_ZERO, BENCH_MEAN, BENCH_FASTEST, BENCH_SLOWEST };

struct bench_rank;
/* A rank's whole life. Returns its exit status. */
typedef int bench_program(struct bench_rank *self);

/* One section of a run. Those after --then have the first's libraries, ranks and form of report. */
struct bench_options {
    bench_program *program;
    const struct bench_options *next;
    const char *names; /* of the operations or steps, with commas */
    const struct operation *operations[OPERATION_COUNT];
    uint32_t operation_count;
    struct model_options model; /* a section has either operations or a model's steps */
    uint64_t least_bytes, most_bytes, step_bytes;
    uint32_t step_factor; /* used unless there is a step in bytes, or a list */
    uint32_t size_count;
    uint64_t sizes[BENCH_SIZES_MAX];
    int type, reduction, root; /* or BENCH_ALL */
    uint32_t iterations, warmups, grouped, replays, rounds, checks;
    uint64_t batch_bytes; /* 0 for no limit */
    uint32_t pause_ms, gap_us;
    uint32_t error_percent; /* 0 where sums must be as exact as their type allows */
    uint32_t average;       /* enum bench_average */
    bool out_of_place_only, host_time;
    const char *data; /* as given to --data; or NULL */

    /* From here on they are the whole run's. */
    bool json, json_lines, separate_hosts;
    uint32_t timeout;
    uint32_t library_count;
    struct library_choice libraries[BENCH_LIBRARIES_MAX];

    uint32_t ranks;
    uint32_t first_rank, own_ranks; /* those that this command starts */
    uint32_t first_local, locals;   /* their place among those of this host */
    uint32_t memory_sharers;        /* more than `locals` on an emulated cluster */
    const char *id_file;            /* only when another launcher starts the ranks */
    bool meets;                     /* likewise, with no file */
    const char *place;              /* for that, HOST:PORT; or NULL under Braid's own launcher */
};

/* In memory that the command shares with the ranks that it forks. */
struct bench_shared {
    atomic_bool ids_ready, id_file_made;
    ncclUniqueId ids[BENCH_LIBRARIES_MAX];
    atomic_int failure;   /* the exit status of the first rank that said why it failed */
    atomic_uint progress; /* grows while the ranks get on */
    atomic_uint library;  /* the one that a rank last turned to */
    atomic_ullong awake;  /* counts the ranks at the end of each pause */
};

struct bench_rank {
    const struct bench_options *options; /* of the present section */
    const char *doing;                   /* the name of an operation, or of a step */
    struct bench_shared *shared;
    uint32_t rank;
    struct device device;
    struct library libraries[BENCH_LIBRARIES_MAX];
    uint8_t *send, *receive;  /* each as large as any section needs */
    uint8_t *exchange_buffer; /* for bench_exchange */
    uint64_t exchanges, fills, pauses;
    bool saw_wrong;
    bool hosts_separated; /* by the option, or because a library needs it */
};

struct bench_figure {
    double microseconds;      /* for one call */
    double host_microseconds; /* to issue it */
    double quiet_cpu;         /* cores that the process used in the latter half of a pause */
    uint64_t wrong;           /* elements, on all ranks */
    /* What a rank hands to transports for one call, before packing and after. */
    double payload_bytes, wire_bytes;
    bool has_traffic;
    double algorithm_bandwidth, bus_bandwidth; /* in GB/s; the report works them out */
};

struct bench_row {
    const struct operation *operation;
    struct operation_call call; /* but for what trial_call adds */
    enum reduction reduction;
    uint64_t bytes;
    uint32_t iterations; /* timed; bench_measure sets it */
    bool has_in_place;
    struct bench_figure figures[BENCH_LIBRARIES_MAX][BENCH_PLACES];
    const struct step *step; /* with one, the row has only `iterations` and figures out of place */

    /* The report works these out, if there are other libraries. */
    struct bench_figure rivals[BENCH_PLACES]; /* the fastest, with the wrong elements of them all */
    double ratios[BENCH_PLACES];              /* above 1 where the first library is the faster */
};

static inline bool bench_row_has(const struct bench_row *row, enum bench_place place) {
    return place == BENCH_OUT_OF_PLACE || row->has_in_place;
}

/* options.c */

/* `braid bench`, with ranks that run `program`. */
int bench_command(int argc, char **argv, bench_program *program);

/* launch.c */

int bench_launch(const struct bench_options *options);

/* failure.c */

/* For a rank to end once it has been told to. */
enum { BENCH_GRACE_SECONDS = 3 };
/* Names the rank that this process is. */
void bench_fail_as(struct bench_rank *rank);
/* Ends the calling rank. Only the first to fail says why, since the rest follow from it. */
_Noreturn void bench_fail_for(int status, const char *message);
#define bench_fail(status, ...) bench_fail_for(status, cli_format(__VA_ARGS__))
/* From now on, a signal to end takes effect at bench_notice_signals. */
void bench_defer_signals(void);
void bench_notice_signals(void);

/* launchers.c */

/* Sets RANK and its like from what mpirun and Slurm call them. */
void bench_launchers_adopt(void);
/* Whether this process is one rank of those that a launcher has started. */
bool bench_is_launched(void);
/* Works out which ranks this command starts, and how they meet the rest. */
void bench_launchers_settle(struct remote *remote, struct bench_options *options);
int bench_launch_on_hosts(struct remote *remote, const struct bench_options *section,
                          struct texts arguments);

/* ids.c: rank 0 makes an id with each library, and every rank finds them in `shared`. */

void bench_ids_share(struct bench_rank *self);
void bench_ids_remove_file(const struct bench_options *options, struct bench_shared *shared);

/* rank.c */

bench_program bench_rank_run;
/* How a program that uses the libraries begins and ends. The first gives the file for its report.
 */
FILE *bench_rank_join(struct bench_rank *self);
void bench_rank_leave(struct bench_rank *self);

/* exchange.c */

/* Notes whose calls come next, for the report of a stall. */
void bench_turn_to(struct bench_rank *self, const struct library *library);
/* Waits for the calls that were issued. */
void bench_wait(struct bench_rank *self, const struct library *library);
enum { BENCH_RECORD_MAX = 112 };
/* Records travel through a library that is on trial, so each is sealed. */
struct bench_sealed {
    _Alignas(16) uint64_t seal;
    uint8_t record[BENCH_RECORD_MAX];
};
/* Gives every rank each rank's record. With no record, it is a barrier. */
void bench_exchange(struct bench_rank *self, const struct library *library, const void *own,
                    size_t size, void *all);

/* data.c */

enum { BENCH_DATA_MAX = 32 << 20 }; /* bytes that are taken from a file */
bool bench_data_is_pattern(const struct bench_options *options);
void bench_data_make(const struct bench_options *options, ncclDataType_t type,
                     enum reduction reduction, struct pattern *pattern);

/* pause.c */

/* Keeps quiet for the pause, and returns on all ranks together. Gives the figure's `quiet_cpu`. */
double bench_pause(struct bench_rank *self, const struct library *library);

/* figure.c */

struct bench_figure figure_median(const struct bench_figure *figures, uint32_t count);
/* The rest are for all ranks to call together. */
/* Times one round of one library, on this rank. */
typedef struct bench_figure figure_timer(void *context, size_t library);
/* The libraries take turns. Each gets the median of its rounds, for all ranks. */
void figure_by_turns(struct bench_rank *self, figure_timer *timer, void *context,
                     struct bench_row *row, enum bench_place place);
uint64_t figure_sum_wrong(struct bench_rank *self, uint64_t own);

/* measure.c */

/* The iterations that --batch-bytes leaves: no fewer than `least`, unless fewer were asked for. */
uint32_t bench_within_batch_bytes(const struct bench_options *options, uint64_t bytes,
                                  uint32_t asked, uint32_t least);
uint64_t bench_buffer_size(const struct bench_options *options);
/* Fills in the row's figures. All ranks call it together. */
void bench_measure(struct bench_rank *self, const struct pattern *pattern, struct bench_row *row);
