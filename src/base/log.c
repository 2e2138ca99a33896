#include "base/signals.h"
#include "base/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* A failed call may wait a second for the log, and a framework may read the last error only at its
 * watchdog's next look. The fault often sets off the links' warnings meanwhile. */
#define ERROR_STANDS_FOR (2 * SECOND)

enum severity { WARNING, ERROR };

/* A record of the spool. Its size says where the text ends. */
struct line {
    int fd;
    char text[BASE_MESSAGE_MAX + 128];
};

/* Not the fork lock, which fork() holds while it waits for the locks of stdio. */
static pthread_mutex_t last_error_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    char message[BASE_MESSAGE_MAX]; /* an error or a warning */
    char error[BASE_MESSAGE_MAX];
    int64_t error_stands_until;
} last;
static atomic_bool verbose;
static atomic_int file = -1;

static void host_name(char *name, size_t size) {
    if (gethostname(name, size) != 0)
        name[0] = '\0';
    name[size - 1] = '\0';
}

/* Returns the size of the record. */
static size_t make_line(int fd, const char *level, const char *message, struct line *line) {
    char host[64];
    host_name(host, sizeof host);
    line->fd = fd;
    base_format(line->text, sizeof line->text, "%s:%d braid %s: %s\n", host, (int)getpid(), level,
                message);
    return offsetof(struct line, text) + strlen(line->text);
}

/* One write for each line, so that the lines of several ranks never mix. */
static void write_line(const uint8_t *record, size_t size) {
    int fd;
    memcpy(&fd, record, sizeof fd);
    for (size_t done = offsetof(struct line, text); done < size;) {
        ssize_t count = base_write_quietly(fd, record + done, size - done);
        if (count > 0)
            done += (size_t)count;
        else if (count < 0 && errno == EAGAIN)
            (void)poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (count == 0 || errno != EINTR)
            return;
    }
}

static void report_drops(uint64_t count) {
    char message[BASE_TEXT_MAX];
    struct line line;
    base_format(message, sizeof message,
                "%" PRIu64 " lines of the log were dropped here, because its output was blocked",
                count);
    write_line((const uint8_t *)&line, make_line(STDERR_FILENO, "warning", message, &line));
    if (file >= 0)
        write_line((const uint8_t *)&line, make_line(file, "warning", message, &line));
}

static struct base_spool spool = {
    .thread_name = "braid-log", .write = write_line, .report_drops = report_drops};

static void put_line(int fd, const char *level, const char *message) {
    struct line line;
    base_spool_add(&spool, &line, make_line(fd, level, message, &line));
}

/* The child may find half of a message, but the last byte is always 0. */
static void after_fork_in_child(void) {
    last_error_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void add_fork_handler(void) {
    (void)pthread_atfork(NULL, NULL, after_fork_in_child);
}

static void prepare_for_fork(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_fork_handler);
}

static sigset_t lock_last_error(void) {
    prepare_for_fork();
    return base_lock_masked(&last_error_lock);
}

result base_log_start(void) {
    prepare_for_fork();
    return base_spool_start(&spool);
}

static void remember(enum severity severity, const char *message) {
    sigset_t mask = lock_last_error();
    memcpy(last.message, message, strlen(message) + 1);
    if (severity == ERROR) {
        memcpy(last.error, message, strlen(message) + 1);
        last.error_stands_until = base_now() + ERROR_STANDS_FOR;
    } else if (base_may_block()) {
        last.error_stands_until = 0;
    }
    base_unlock_masked(&last_error_lock, &mask);
}

PRINTF_LIKE(2, 0)
static void complain(enum severity severity, const char *format, va_list arguments) {
    int saved = errno;
    const char *level = severity == ERROR ? "error" : "warning";
    char message[BASE_MESSAGE_MAX];
    base_format_list(message, sizeof message, format, arguments);
    remember(severity, message);
    /* The file first, since it is the less likely to block. */
    if (file >= 0)
        put_line(file, level, message);
    put_line(STDERR_FILENO, level, message);
    base_spool_flush(&spool);
    errno = saved;
}

void base_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    complain(ERROR, format, arguments);
    va_end(arguments);
}

void base_warn(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    complain(WARNING, format, arguments);
    va_end(arguments);
}

void base_fatal(const char *format, ...) {
    static atomic_flag called = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&called))
        return;
    va_list arguments;
    va_start(arguments, format);
    complain(ERROR, format, arguments);
    va_end(arguments);
    base_spool_exit(EXIT_FAILURE);
}

void base_assert_failed(const char *source, int line, const char *condition) {
    (void)dprintf(STDERR_FILENO, "%s:%d: assertion failed: %s\n", source, line, condition);
    abort();
}

static void inform(const char *message) {
    put_line(file >= 0 ? file : STDOUT_FILENO, "INFO", message);
    base_spool_flush(&spool);
}

void base_info(const char *format, ...) {
    if (!verbose)
        return;
    char message[BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    inform(message);
}

static void open_file(const char *pattern) {
    char host[64];
    char path[4096] = "";
    host_name(host, sizeof host);
    for (const char *at = pattern; *at; at++) {
        if (at[0] == '%' && at[1] == 'h') {
            base_append(path, sizeof path, "%s", host);
            at++;
        } else if (at[0] == '%' && at[1] == 'p') {
            base_append(path, sizeof path, "%d", (int)getpid());
            at++;
        } else {
            base_append(path, sizeof path, "%c", *at);
        }
    }
    file = base_create_file(path, O_APPEND);
    if (file < 0)
        base_warn("NCCL_DEBUG_FILE: cannot open %s: %m; logging to stdout", path);
}

void base_log_refresh(void) {
    static atomic_flag opened = ATOMIC_FLAG_INIT;
    static atomic_flag announced = ATOMIC_FLAG_INIT;
    const char *level = setting_text(SETTING_DEBUG);
    const char *pattern = setting_text(SETTING_DEBUG_FILE);
    verbose = level && (strcasecmp(level, "INFO") == 0 || strcasecmp(level, "TRACE") == 0);
    if (!level || strcasecmp(level, "NONE") == 0)
        return;
    if (pattern && !atomic_flag_test_and_set(&opened))
        open_file(pattern);
    if (!atomic_flag_test_and_set(&announced))
        inform("Braid " BRAID_VERSION " stands in for NCCL in this process");
}

void base_outdate_error(void) {
    sigset_t mask = lock_last_error();
    last.error_stands_until = 0;
    base_unlock_masked(&last_error_lock, &mask);
}

const char *base_last_error(void) {
    static _Thread_local char copy[BASE_MESSAGE_MAX];
    sigset_t mask = lock_last_error();
    memcpy(copy, base_now() < last.error_stands_until ? last.error : last.message, sizeof copy);
    base_unlock_masked(&last_error_lock, &mask);
    return copy;
}
