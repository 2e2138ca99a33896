/* `braid cp`. The command launches a job of `braid cp-rank`: rank 0 here, which sends, and one on
 * each node. The last may be relays, which only pass the broadcast on. They speak only through the
 * library's collectives, and tell the command how it goes in lines of JSON. A rank that meets an
 * error ends there, through cp_fail. */
#pragma once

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
    CP_LIST_MAX = 48 << 20, /* bytes */
};

/* In DEST: the files that are still arriving. */
#define CP_PARTIAL ".braid-partial"

/* relays.c, for the command */

/* Gives the job its `nodes`: those of the map, which begin with this machine, and then any others
 * that their cables need. False if one of the former has failed. */
bool cp_choose_relays(struct map *map, struct launch_job *job);

/* messages.c */

SCHEMA(cp_progress, FLAG(comparing), /* and not yet sending */
       NUMBER(done), NUMBER(total));
SCHEMA(cp_outcome, NUMBER(files), NUMBER(bytes), NUMBER(skipped_files),
       NUMBER(moved),         /* bytes sent or written */
       TEXT(idle, OPTIONAL)); /* why the rank had nothing to write */
/* One of the three is set. */
SCHEMA(cp_message, POINTER(cp_progress, progress, OPTIONAL), POINTER(cp_outcome, outcome, OPTIONAL),
       TEXT(error, OPTIONAL));

extern uint32_t cp_rank;
extern bool cp_is_relay;
_Noreturn void cp_fail(const char *format, ...) PRINTF_LIKE(1, 2);
/* Any thread. */
void cp_tell(struct cp_message message);
void cp_tell_progress(uint64_t done, uint64_t total);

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

struct cp_entry {
    const char *path;   /* below the root; empty for the root itself */
    const char *target; /* of a link; else empty */
    uint32_t mode;
    uint64_t size;
    struct timespec modified;
    bool followed; /* the sender reads it through a link */

    /* A receiver's. */
    bool whole;    /* it is there already */
    uint64_t held; /* how much of the start of the partial file is right */
};

struct cp_list {
    struct ARRAY_OF(struct cp_entry) entries;
    int root; /* the sender's */
    /* Tells the source folder from all others, on any machine. */
    char identity[BASE_TEXT_MAX];
};

void cp_list_make(struct cp_list *list, const char *source);
void cp_list_share(struct cp_list *list);
void cp_identify(const struct stat *folder, char identity[BASE_TEXT_MAX]);

/* disk.c: reading and writing, by a few threads and round the page cache */

struct cp_file {
    const struct cp_entry *entry;
    int fd;
    bool direct;
    atomic_uint users;
    /* Called by whoever lets go last, before it is closed; or NULL. */
    void (*finish)(const struct cp_file *file);
};

/* Takes the descriptor. The caller is the first user. */
struct cp_file *cp_file_make(const struct cp_entry *entry, int fd);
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

/* place.c: all that a receiver does in DEST. No link is ever followed below it. */

/* Returns NULL, or why this rank has nothing to write. */
const char *cp_place_open(const char *path, const struct cp_list *list);
void cp_place_make_folders(const struct cp_list *list);
/* Opens what stands under the entry's real name, if that is a file of its size; or gives -1. */
int cp_place_open_whole(const struct cp_entry *entry, struct stat *status);
/* Opens the entry's partial file, and with `make` fails only by ending the rank. */
int cp_place_open_partial(const struct cp_entry *entry, bool make);
void cp_place_check_room(uint64_t bytes);
/* Gives a file its mode and time. */
void cp_place_stamp(const struct cp_entry *entry, int fd);
/* Puts a complete partial file under its real name. Any thread. */
void cp_place_commit(const struct cp_file *file);
/* Makes the links, and gives the folders their modes. */
void cp_place_close(const struct cp_list *list);
_Noreturn void cp_place_fail(const char *doing, const struct cp_entry *entry);

/* files.c and image.c: what each rank does */
void cp_files(const char *path, bool compare_all);
void cp_image(const char *image);
