/* What every layer needs: results, the log, settings, the clock, threads and bounded encoding.
 * Any thread may call anything here. */
#pragma once

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/codec.h"
#include "base/settings.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

/* Walks a singly linked list whose nodes have a `next` field. */
#define LIST_EACH(node, head) for (__typeof__(&*(head)) node = (head); node; node = node->next)

/* The values are those of ncclResult_t, so that the entry points pass them on unchanged. */
typedef enum {
    OK = 0,
    ERR_CUDA = 1,
    ERR_SYSTEM = 2,
    ERR_INTERNAL = 3,
    ERR_ARGUMENT = 4,
    ERR_USAGE = 5,
    ERR_REMOTE = 6,
} result;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        result tried_ = (call);                                                                    \
        if (tried_ != OK)                                                                          \
            return tried_;                                                                         \
    } while (0)

/* An error is logged once, where it is found; callers pass the code on and add nothing. */
#define FAIL(code, ...) ((result)(base_fail(__VA_ARGS__), (code)))
#define FAIL_MEMORY() FAIL(ERR_SYSTEM, "out of host memory")
void base_fail(const char *format, ...) PRINTF_LIKE(1, 2); /* for FAIL; see base/cause.h */

/* Fail on a value that is not understood: of one setting, and of any of Braid's own. */
result setting_check(enum setting setting);
result settings_check(void);

enum { BASE_TEXT_MAX = 256, BASE_MESSAGE_MAX = 1024 };

/* Only builds with the tests check these: a release never aborts somebody else's process. */
#ifndef BRAID_ASSERTS
#define BRAID_ASSERTS 0
#endif
#define BASE_ASSERT(condition)                                                                     \
    (BRAID_ASSERTS && !(condition) ? base_assert_failed(__FILE__, __LINE__, #condition) : (void)0)
_Noreturn void base_assert_failed(const char *source, int line, const char *condition);

/* Between these two, which nest, the calling thread must not wait for output: it moves data, or
 * holds a lock that such a thread needs. Its log lines are only queued. */
void base_nonblocking_begin(void);
void base_nonblocking_end(void);
bool base_may_block(void);

/* Errors and warnings always reach stderr, and become the process's last error. A thread that may
 * block waits for its line as base_flush does. */
void base_error(const char *format, ...) PRINTF_LIKE(1, 2);
void base_warn(const char *format, ...) PRINTF_LIKE(1, 2);
void base_info(const char *format, ...) PRINTF_LIKE(1, 2);
/* Logs an error, flushes, and ends the process with status 1 and no exit handlers. It returns to a
 * thread that must not block, and the process ends a moment later. Only the first call counts. */
void base_fatal(const char *format, ...) PRINTF_LIKE(1, 2);
/* From here on a thread of its own writes the log. Comes before any thread that moves data. */
result base_log_start(void);
/* Waits until the lines and failure records so far are written, for a second at most each. It does
 * not wait again for output that is still blocked, nor in a non-blocking section. */
void base_flush(void);
/* Reads NCCL_DEBUG and NCCL_DEBUG_FILE again. Prints the banner the first time it is asked for. */
void base_log_refresh(void);
/* For ncclGetLastError: the latest error or warning of any thread, in storage that belongs to the
 * calling thread. A warning from a non-blocking section takes an error's place only when that is
 * 2 s old. The text need not be the cause of a failure; base_catch gives that. */
const char *base_last_error(void);
/* Ends those 2 s, for a failure whose only text is such a warning. */
void base_outdate_error(void);

/* snprintf for messages: cuts the text short where it does not fit. Here and in the log, where %m
 * says that a limit on files has been met, that is named after the text. */
void base_format_list(char *text, size_t size, const char *format, va_list arguments)
    PRINTF_LIKE(3, 0);
void base_format(char *text, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);
void base_append(char *text, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);
/* A path under the user's home folder; empty if there is none. */
void base_home_path(char *path, size_t size, const char *name);
/* Reads the first line of a small file, such as one in sysfs. */
bool base_read_line(char *line, size_t size, const char *path_format, ...) PRINTF_LIKE(3, 4);
/* Whatever the umask, the owner can use what these two make. The second opens it for writing. */
void base_make_folder(const char *path, unsigned mode);
int base_create_file(const char *path, int flags);

/* Times are nanoseconds on the monotonic clock. */
#define MICROSECOND ((int64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
int64_t base_now(void);
int64_t base_thread_cpu_time(void);
void base_sleep(int64_t duration);
/* How many are ready. It may return 0 early, and works under a limit that has been lowered. */
int base_poll(struct pollfd *fds, size_t count, int64_t timeout);

/* Starts a thread that takes none of the application's signals. */
result base_thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread);
/* Its two halves, for a caller that cannot log yet. The first gives 0, or an errno value. */
int base_thread_try(const char *name, void *(*run)(void *), void *argument, pthread_t *thread);
result base_thread_fail(const char *name, int error);

/* A signal handler may call exit(), and an exit handler then call Braid, on a thread that was in
 * the middle of something. A critical section, which nests, marks what such a call must not meet.
 */
void base_critical_begin(void);
void base_critical_end(void);
bool base_is_in_critical_section(void);
/* A mutex, as a critical section. */
void base_lock(pthread_mutex_t *lock);
void base_unlock(pthread_mutex_t *lock);

/* Between these two, which nest, no new descriptor gets 0, 1 or 2, unless the application closes
 * one meanwhile. The second returns `value`, and both keep errno. */
void base_stdio_hold(void);
int base_stdio_release(int value);
/* Moves a descriptor off 0, 1 or 2. Returns the number that it then has, or -1. */
int base_stdio_vacate(int fd);
/* Wraps every call that returns a new descriptor. */
#define BASE_OPEN(call) (base_stdio_hold(), base_stdio_release(base_stdio_vacate(call)))
/* Wraps every other call that makes descriptors, a library's too. It must give an int. */
#define BASE_MAY_OPEN(call) (base_stdio_hold(), base_stdio_release((int)(call)))

/* A recursive lock that fork() takes too, so that a child finds whatever it guards whole. Hold it
 * briefly, and take no other lock meanwhile. */
void base_fork_hold(void);
void base_fork_allow(void);
/* BASE_OPEN for a socket or a memfd, from a call that does not block. Forked children do not keep
 * it. */
#define BASE_OWN(call) (base_fork_hold(), base_own_and_allow(BASE_OPEN(call)))
/* The same for a descriptor that another library has made. It keeps its number. */
#define BASE_OWN_MADE(fd) (base_fork_hold(), (void)base_own_and_allow(fd))
int base_own_and_allow(int fd);
/* Comes before the process takes anything that a child cannot use: threads, devices, their locks.
 * Fails in every child that is forked from then on. */
result base_fork_claim(void);
/* Whether this is such a child. It must leave all that it has inherited alone. */
bool base_fork_has_inherited(void);

/* What bounds the memory that this process can pin, with the figures, for a message. */
void base_describe_memory(char *text, size_t size);
/* `ulimit -n`. */
uint64_t base_descriptor_limit(void);
/* `ulimit -f`, in bytes. Going beyond it raises SIGXFSZ, with a memfd too. */
uint64_t base_file_size_limit(void);

/* The cores that this process may run on. */
uint32_t base_core_count(void);
/* Where cores differ, as a GB10's do, keeps the calling thread to the fast ones that it may use. */
void base_prefer_fast_cores(void);
/* The step of that which narrows a set, by the capacities in a sysfs tree. */
void base_keep_fast_cores(const char *sysfs, cpu_set_t *cores);

/* The state of one thread's busy wait. Zero it once. */
struct base_spinner {
    int64_t crowded_until, yielded_at;
};
/* One idle turn of a busy wait that has found nothing to do for `idle`. It keeps the core while
 * that is cheap, and gives it up on every turn while other threads are seen to want it. */
void base_spin(struct base_spinner *spinner, int64_t now, int64_t idle);

/* Makes room for `count` items in a heap array, doubling it. On failure the array is unchanged. */
bool base_reserve(void *array, uint32_t *capacity, size_t count, size_t item_size);
#define RESERVE(array, capacity, count)                                                            \
    ((count) <= (capacity) ||                                                                      \
     base_reserve(&(array), &(capacity), (count), sizeof(__typeof__(*(array)))))
