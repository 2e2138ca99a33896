/* Texts and JSON values that live until the command ends, so that nobody need free them; and whole
 * files. Any thread may keep memory; the rest is for one. */
#pragma once

#include <sys/types.h>

#include "cli.h"

/* Takes heap memory, and returns it. */
void *cli_keep(void *memory);
/* cli_allocate and cli_keep. */
void *cli_new(size_t count, size_t size);
void *cli_copy(const void *bytes, size_t size);
/* A pointer to a kept value. */
#define CLI_BOX(type, value) ((type *)cli_copy(&(type){value}, sizeof(type)))
/* For loops that run as long as a job: frees the texts, arrays and other memory, though not the
 * JSON values, that were kept after the mark. */
uint32_t cli_keep_mark(void);
void cli_keep_release(uint32_t mark);
json_t *cli_json_keep(json_t *value);
char *cli_format(const char *format, ...) PRINTF_LIKE(1, 2);
/* `list`, then `between` unless the list is NULL or empty, then `item`. */
const char *cli_join(const char *list, const char *between, const char *item);
/* For people: "512 B", "8 KiB", "1.5 GiB". */
const char *cli_size_text(uint64_t bytes);
/* One word for a POSIX shell, whatever the text holds. */
const char *cli_quote(const char *text);
/* With '?' for each control character, so that another's text cannot drive the terminal. */
const char *cli_printable(const char *text);
bool cli_starts_with(const char *text, const char *start);
bool cli_ends_with(const char *text, const char *end);
/* Cuts the blanks and line ends from the end, and skips the blanks at the start. */
char *cli_trim(char *text);
/* "" if it is not set. */
const char *cli_getenv(const char *name);
const char *cli_hostname(void);
/* The time of day, in milliseconds since 1970; and such a time as "2025-06-01T12:00:00Z". */
int64_t cli_time_ms(void);
const char *cli_time_text(int64_t milliseconds);
/* Makes `item` the first of a variable's list with colons, unless it is. */
void cli_put_first(const char *name, const char *item);

const char *cli_hex(const void *bytes, size_t size);
const char *base64_encode(const void *bytes, size_t size);
/* Ends in a zero that `size` does not count. NULL if the text is NULL, or not base64. */
const char *base64_decode(const char *text, size_t *size);

void cli_set_text(json_t *object, const char *key, const char *text);
/* Walks an array, which may be NULL. */
#define JSON_EACH(item, array)                                                                     \
    for (size_t item##_at = 0, item##_more = 1; item##_more; item##_more = 0)                      \
        for (json_t * item; (item = json_array_get(array, item##_at)); item##_at++)

/* The first line of a small file, such as one in sysfs; or "". */
const char *cli_file_line(const char *path);
#define CLI_READ(...) cli_file_line(cli_format(__VA_ARGS__))
/* "" if it is no link. */
const char *cli_link_target(const char *path);
/* What follows `key` on the first line that begins with it, or "". */
const char *cli_file_field(const char *path, const char *key);

/* These set errno when they fail. */

/* Ends in a zero that `size`, which may be NULL, does not count. EFBIG above `limit` bytes. */
char *cli_file_read(const char *path, size_t limit, size_t *size);
/* The same for a descriptor, which it closes. */
char *cli_read_all(int fd, size_t limit, size_t *size);
/* Replaces the file whole or not at all, and durably. Makes its folders. */
bool cli_file_write(const char *path, const void *bytes, size_t size, mode_t mode);
/* Writes in place, as the files of /proc need. */
bool cli_file_set(const char *path, const char *text);
bool cli_folder_make(const char *path, mode_t mode);
/* With all that it holds. It follows no link. */
void cli_folder_remove(const char *path);
/* A folder for the user's own state, which is made if missing; or NULL. */
const char *cli_state_folder(const char *name);

/* Asks on the terminal. NULL if there is none, or the user gives no line. */
char *cli_ask(const char *question, bool secret);
bool cli_has_terminal(void);
