/* `braid cp`. The command launches a job of `braid cp-rank`: rank 0 here, which sends, and one on
 * each node. The last may be relays, which only pass the broadcast on. They speak only through the
 * library's collectives, and tell the command how it goes in lines of JSON. A rank that meets an
 * error ends there, through cp_fail. */
#pragma once

#include <limits.h>
#include <sodium.h>
#include <sys/stat.h>

#include "cmd/map/map.h"
#include "launch/launch.h"

enum {
    CP_BLOCK = 4 << 20,
    CP_ALIGNMENT = 4096, /* of what goes round the page cache */
    CP_SUM = crypto_onetimeauth_BYTES,
    CP_TASKS = 16,
    CP_ENTRIES_MAX = 500000,
};

/* In DEST: the files that are still arriving. */
#define CP_PARTIAL ".braid-partial"

/* What the user has asked for. The command passes it on to each rank, as the same options. */
struct cp_request {
    const char *source, *destination;
    bool image, checksum, force, dry_run;
    struct texts excluded, included;
};

// clang-format off
#define CP_OPTIONS(request)                                                                        \
    {"--image", "Send a Docker image, in place of a folder", .flag = &(request)->image},           \
    {"-n --dry-run", "List what would be added, replaced and left, and change nothing",            \
     .flag = &(request)->dry_run},                                                                 \
    {"-f --force", "Also replace files that are newer, or came from another source",               \
     .flag = &(request)->force},                                                                   \
    {"--exclude=PATTERN", "Leave out what matches, such as '*.bin' or /logs/; may be repeated",    \
     .repeated = &(request)->excluded},                                                            \
    {"--include=PATTERN", "Send only what matches; may be repeated",                               \
     .repeated = &(request)->included},                                                            \
    {"--checksum", "Compare even the files whose size and time match",                             \
     .flag = &(request)->checksum}
// clang-format on

/* relays.c, for the command */

/* Gives the job its `nodes`: those of the map, which begin with this machine, and then any others
 * that their cables need. False if one of the former has failed. */
bool cp_choose_relays(struct map *map, struct launch_job *job);

/* messages.c */

SCHEMA(cp_progress, FLAG(comparing), /* and not yet sending */
       NUMBER(done), NUMBER(total));
/* Something that was not copied. `why` goes on from the path, as "is newer than the source's". */
SCHEMA(cp_left, TEXT(path), TEXT(why), TEXT(cure, OPTIONAL));
SCHEMA(cp_outcome, NUMBER(files), NUMBER(bytes), NUMBER(skipped_files),
       NUMBER(moved),         /* bytes sent or written */
       FLAG(changed),         /* anything was added or replaced */
       FLAG(refused),         /* the ranks have agreed to write nothing */
       TEXT(idle, OPTIONAL)); /* why the rank had nothing to write */
/* One field is set. */
SCHEMA(cp_message, POINTER(cp_progress, progress, OPTIONAL), POINTER(cp_outcome, outcome, OPTIONAL),
       TEXT(added, OPTIONAL), /* only in a dry run */
       TEXT(replaced, OPTIONAL), POINTER(cp_left, left, OPTIONAL), TEXT(remark, OPTIONAL),
       TEXT(error, OPTIONAL));

extern uint32_t cp_rank;
extern bool cp_is_relay;
extern struct cp_request cp_asked;
_Noreturn void cp_fail(const char *format, ...) PRINTF_LIKE(1, 2);
/* Any thread. */
void cp_tell(struct cp_message message);
#define CP_TELL(...) cp_tell((struct cp_message){__VA_ARGS__})
void cp_tell_progress(uint64_t done, uint64_t total);

/* report.c, for the command: what the ranks have told it */

struct cp_rank_report {
    const struct cp_outcome *outcome;
    struct texts added, replaced;
    struct ARRAY_OF(struct cp_left) left;
};

struct cp_report {
    const struct cp_request *request;
    const struct launch_job *job;
    uint32_t first_relay; /* the ranks before it are this machine and the hosts */
    bool json;

    bool failed, line_open;
    int64_t sending_since, sent_at, shown_at;
    struct cp_rank_report ranks[REMOTE_NODES_MAX];
};

/* Takes a line from a rank, as a job's `hear` does. */
int cp_report_hear(struct cp_report *report, uint32_t rank, bool is_error, const char *line,
                   size_t size);
/* Returns the command's exit status. */
int cp_report_print(struct cp_report *report, bool job_succeeded);

/* paths.c */

/* Either may be empty. */
const char *cp_path_join(const char *folder, const char *name);
/* "" where the path has no slash. */
const char *cp_path_folder(const char *path);
const char *cp_path_name(const char *path);
/* What follows the folder, which is "" for the folder itself; or NULL if the path is elsewhere. */
const char *cp_path_below(const char *path, const char *folder);
bool cp_path_is_at_home(const char *path);
/* With this node's home in place of "~". */
const char *cp_path_expand(const char *path);
/* Why this user may not use a path in or above the folder `root`, and the narrowest cure. */
struct cp_left cp_path_denied(const char *path, const char *root);

/* collectives.c */

void cp_join(const struct bootstrap_id *id, uint32_t size);
void cp_leave(void);
/* From rank 0. */
void cp_broadcast(void *bytes, size_t size);
/* Leaves every rank the least, or the greatest, of each number. */
void cp_agree(uint64_t *numbers, size_t count, bool greatest);
/* A checksum, under a key that is drawn for each copy. */
void cp_sum(const void *bytes, size_t size, uint8_t sum[CP_SUM]);

/* list.c: what is to be copied, with each folder before what it holds */

enum cp_action { CP_SAME, CP_ADD, CP_REPLACE, CP_LEAVE };

struct cp_entry {
    const char *path;   /* below the root; empty for the root itself, which comes first */
    const char *target; /* of a link; else empty */
    uint32_t parent;    /* the place of its folder in the list */
    uint32_t mode;
    uint64_t size;
    struct timespec modified;
    uint64_t target_version; /* of the file that a link leads to, or 0 */
    bool followed;           /* the sender reads it through a link */
    bool stray;              /* a link that leads to nothing in the source */

    /* A receiver's, from the survey. */
    enum cp_action action;
    bool in_doubt;       /* a file of its size is there, and the action holds only if they differ */
    bool foreign;        /* what is there came from another source */
    bool borrowed;       /* what is there is not DEST's to touch: it is behind a link, say */
    bool foreseen;       /* a dry run takes it to be in place */
    uint64_t seen;       /* the version of what is there, or 0 */
    uint64_t seen_inode; /* of that, or of what it leads to */
    uint64_t held;       /* how much of the start of the partial file is right */
    /* Why it is left; or, of a folder that has `missing`, why nothing can be written in it. */
    struct cp_left *left;
    struct cp_entry *barrier; /* the folder, maybe this one, that keeps a folder's entries out */
    uint32_t missing;         /* how many it has kept out */
};

enum { CP_LABEL_MAX = 44, CP_KIN_MAX = 64 };

/* What the receivers are told besides the entries. */
struct cp_source {
    char identity[BASE_TEXT_MAX];        /* tells the root from all other folders, anywhere */
    char name[BASE_TEXT_MAX + PATH_MAX]; /* HOST:PATH, with no link in the path */
    bool one_file;                       /* the root is only the folder that holds it */
    bool mirrored;                       /* the source is the sender's own DEST */
    char kin[CP_KIN_MAX][CP_LABEL_MAX];  /* and then, where its files came from */
    struct timespec now;
};

struct cp_list {
    struct ARRAY_OF(struct cp_entry) entries;
    struct cp_source source;
    int root; /* the sender's */
};

void cp_list_add(struct cp_list *list, struct cp_entry entry);
void cp_list_share(struct cp_list *list);
void cp_identify(const struct stat *folder, char identity[BASE_TEXT_MAX]);
/* Sums a size and a time of change. Never 0. */
uint64_t cp_version(const struct stat *status);
bool cp_is_same_file(const struct stat *a, const struct stat *b);

/* source.c and filter.c: the sender makes the list */

void cp_source_list(struct cp_list *list);

enum cp_choice { CP_EXCLUDED, CP_UNMATCHED, CP_CHOSEN };
void cp_filter_start(void);
/* What --exclude and --include make of a path, given what they made of its folder. */
enum cp_choice cp_filter_choose(const char *path, bool is_folder, enum cp_choice folder);
bool cp_filter_may_choose_below(const char *folder);
void cp_filter_warn_of_unused(void);

/* origin.c: each file in DEST records where it came from, in an extended attribute */

struct cp_origin {
    enum { CP_UNRECORDED, CP_RECORDED, CP_UNRECORDABLE, CP_UNREADABLE } state;
    bool foreign;    /* it is another source's */
    bool edited;     /* it has changed since it was copied */
    bool same_label; /* as this source would give it */
    char label[CP_LABEL_MAX];
};

/* The sender settles `mirrored` and `kin`, from the path that its own DEST gives the source. */
void cp_origin_describe(struct cp_list *list, const char *own_copy);
struct cp_origin cp_origin_read(const struct cp_list *list, const struct cp_entry *entry, int fd);
/* False with errno. */
bool cp_origin_write(const struct cp_list *list, const struct cp_entry *entry, int fd);

/* disk.c: reading and writing, by a few threads and round the page cache */

struct cp_file {
    struct cp_entry *entry;
    int fd;
    bool direct;
    atomic_uint users;
    /* Called by whoever lets go last, before it is closed; or NULL. */
    void (*finish)(const struct cp_file *file);
};

/* Takes the descriptor. The caller is the first user. */
struct cp_file *cp_file_make(struct cp_entry *entry, int fd);
void cp_file_drop(struct cp_file *file);

struct cp_task {
    void (*work)(struct cp_task *task);
    struct cp_file *file;
    uint64_t offset;
    size_t size;
    uint8_t *bytes; /* room for a block, and for a trailer after it */
    bool failed, done;
};

/* Tasks come back in the order that they were given. With one thread they also run so. */
void cp_tasks_start(uint32_t threads);
/* NULL while all are out. */
struct cp_task *cp_task_take(void);
void cp_task_give(struct cp_task *task);
/* Waits for the oldest, which is good until the next take. NULL if none is out. */
struct cp_task *cp_task_collect(void);
/* These two return false with errno, which is 0 for a file that ends early. */
bool cp_read(const struct cp_file *file, uint8_t *bytes, size_t size, uint64_t offset);
bool cp_write(const struct cp_file *file, const uint8_t *bytes, size_t size, uint64_t offset);

/* survey.c: what a receiver has, and what is to be done about each entry. It only reads. */

struct cp_place {
    struct cp_list *list;
    const char *path;
    int root;                     /* or -1 while there is none */
    int nearest;                  /* the root, or else the nearest folder above it */
    int partial;                  /* or -1 */
    mode_t mode;                  /* that DEST had, or 0 if it is new */
    struct cp_forecast *forecast; /* NULL until a dry run has begun to put entries in place */
};

/* Finds DEST, and judges the root's entry. Returns NULL, or why this rank has nothing to write. */
const char *cp_survey_root(struct cp_place *place);
/* Judges the other entries. */
void cp_survey(struct cp_place *place);
/* Opens the file that stands under the entry's name, or gives -1. */
int cp_survey_open(const struct cp_place *place, const struct cp_entry *entry);
/* Finds what a link of the source would lead to here. */
bool cp_survey_target(const struct cp_place *place, const struct cp_entry *link,
                      struct stat *status);
/* Once no entry is in doubt: leaves those that a barrier keeps out. */
void cp_survey_conclude(struct cp_place *place);
/* After the copy: leaves what matched through a link, and does so no longer. */
void cp_survey_recheck(struct cp_place *place);
/* Any thread. The cure may be NULL. */
void cp_leave_entry(const struct cp_place *place, struct cp_entry *entry, const char *why,
                    const char *cure);

/* forecast.c: DEST as it would be, if the entries that are `foreseen` were in place */

void cp_forecast_begin(struct cp_place *place);
/* Finds what a path leads to from DEST: on the disk, or else in the forecast, which gives a new
 * entry only its mode and an identity. False with errno. */
bool cp_follow(const struct cp_place *place, const char *path, struct stat *end);

/* compare.c. All ranks call these together. `place` is NULL in those that write nothing. */

/* Settles the entries that are in doubt, by their checksums. */
void cp_compare_files(struct cp_list *list, struct cp_place *place);
/* Sets `held`. Returns the room that partial files have taken already. */
uint64_t cp_compare_partials(struct cp_list *list, struct cp_place *place);
/* The sender's. Its `finish` fails the copy if the file has changed since it was listed. */
struct cp_file *cp_source_open(const struct cp_list *list, struct cp_entry *entry);
/* Gives a free task a block to read and sum. */
void cp_task_read(struct cp_task *task, struct cp_file *file, uint64_t offset);
size_t cp_block_size(const struct cp_entry *entry, uint64_t offset);
/* Whether this receiver is to get the entry's bytes. */
bool cp_is_wanted(const struct cp_entry *entry);

/* place.c: all that a receiver writes. No link is ever followed below DEST. */

/* Makes DEST if need be, and locks it. False if another node of this copy writes there. */
bool cp_place_open(struct cp_place *place);
/* Undoes that, for a copy that is not made. */
void cp_place_abandon(void);
void cp_place_check_room(uint64_t bytes);
void cp_place_make_folders(void);
/* Opens the entry's partial file, and with `make` fails only by ending the rank. */
int cp_place_open_partial(const struct cp_entry *entry, bool make);
/* For a partial file that is complete. A new one gets its real name. Any thread. */
void cp_place_finish_file(const struct cp_file *file);
/* Replaces the old files, makes the links, and gives everything its mode and time. */
void cp_place_close(void);
/* In place of all writing, for a dry run: leaves what the copy would leave only at its end. */
void cp_place_foresee(void);
_Noreturn void cp_place_fail(const char *doing, const struct cp_entry *entry);

/* files.c and image.c: what each rank does */
void cp_files(void);
void cp_image(void);
