#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <poll.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include "telemetry/telemetry.h"

static void **kept;
static uint32_t kept_count, kept_capacity;

void *cli_keep(void *memory) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!memory || !RESERVE(kept, kept_capacity, kept_count + 1))
        exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
    kept[kept_count++] = memory;
    pthread_mutex_unlock(&lock);
    return memory;
}

void *cli_new(size_t count, size_t size) {
    return cli_keep(cli_allocate(count, size));
}

void *cli_copy(const void *bytes, size_t size) {
    return memcpy(cli_new(1, size), bytes, size);
}

uint32_t cli_keep_mark(void) {
    return kept_count;
}

void cli_keep_release(uint32_t mark) {
    while (kept_count > mark)
        free(kept[--kept_count]);
}

json_t *cli_json_keep(json_t *value) {
    static json_t *values;
    if (!values)
        values = json_array();
    if (value && json_array_append_new(values, value) != 0)
        exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
    return value;
}

char *cli_format(const char *format, ...) {
    char *text;
    int error = errno;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    text = cli_keep(length < 0 ? NULL : text);
    errno = error;
    return text;
}

const char *cli_join(const char *list, const char *between, const char *item) {
    return list && *list ? cli_format("%s%s%s", list, between, item) : item;
}

const char *cli_size_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    double amount = (double)bytes;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    return cli_format("%.4g %s", amount, units[unit]);
}

const char *cli_quote(const char *text) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                "0123456789_-+./:,@";
    if (*text && !text[strspn(text, plain)])
        return text;
    char *quoted = cli_new(4 * strlen(text) + 3, 1);
    char *at = stpcpy(quoted, "'");
    for (; *text; text++) {
        /* A backslash stands outside the quotes too, since fish would take it for an escape. */
        if (*text == '\'' || *text == '\\')
            at = stpcpy(at, *text == '\'' ? "'\\''" : "'\\\\'");
        else
            *at++ = *text;
    }
    *at = '\'';
    return quoted;
}

const char *cli_printable(const char *text) {
    char *copy = cli_format("%s", text);
    for (char *at = copy; *at; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            *at = '?';
    return copy;
}

bool cli_starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

bool cli_ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

char *cli_trim(char *text) {
    for (size_t length = strlen(text); length && strchr(" \t\r\n", text[length - 1]);)
        text[--length] = '\0';
    return text + strspn(text, " \t");
}

const char *cli_getenv(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

const char *cli_hostname(void) {
    struct utsname names;
    return cli_printable(uname(&names) == 0 ? names.nodename : "localhost");
}

int64_t cli_time_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000 + now.tv_nsec / MILLISECOND;
}

const char *cli_time_text(int64_t milliseconds) {
    char text[32];
    struct tm parts;
    strftime(text, sizeof text, "%FT%TZ", gmtime_r(&(time_t){milliseconds / 1000}, &parts));
    return cli_format("%s", text);
}

void cli_put_first(const char *name, const char *item) {
    const char *before = getenv(name);
    if (!before || !*before)
        setenv(name, item, 1);
    else if (!cli_starts_with(cli_format("%s:", before), cli_format("%s:", item)))
        setenv(name, cli_format("%s:%s", item, before), 1);
}

const char *cli_hex(const void *bytes, size_t size) {
    return sodium_bin2hex(cli_new(2 * size + 1, 1), 2 * size + 1, bytes, size);
}

enum { BASE64 = sodium_base64_VARIANT_ORIGINAL };

const char *base64_encode(const void *bytes, size_t size) {
    size_t room = sodium_base64_encoded_len(size, BASE64);
    return sodium_bin2base64(cli_new(room, 1), room, bytes, size, BASE64);
}

const char *base64_decode(const char *text, size_t *size) {
    size_t length = text ? strlen(text) : 0;
    uint8_t *bytes = cli_new(length + 1, 1);
    if (!text || sodium_base642bin(bytes, length, text, length, NULL, size, NULL, BASE64) != 0)
        return NULL;
    return (char *)bytes;
}

void cli_set_text(json_t *object, const char *key, const char *text) {
    json_object_set_new(object, key, text ? cli_json_text(text) : json_null());
}

char *cli_read_all(int fd, size_t limit, size_t *size) {
    char *bytes = NULL;
    uint32_t capacity = 0;
    size_t used = 0;
    ssize_t got = 1;
    while (got > 0 && used <= limit) {
        got = RESERVE(bytes, capacity, used + 4096) ? read(fd, bytes + used, capacity - used - 1)
                                                    : -1;
        used += (size_t)MAX(got, 0);
    }
    int error = got < 0 ? errno : EFBIG;
    close(fd);
    if (got != 0) {
        free(bytes);
        errno = error;
        return NULL;
    }
    bytes[used] = '\0';
    if (size)
        *size = used;
    return cli_keep(bytes);
}

char *cli_file_read(const char *path, size_t limit, size_t *size) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? NULL : cli_read_all(fd, limit, size);
}

const char *cli_file_line(const char *path) {
    char line[BASE_TEXT_MAX];
    return base_read_line(line, sizeof line, "%s", path) ? cli_format("%s", line) : "";
}

const char *cli_link_target(const char *path) {
    char target[PATH_MAX];
    ssize_t length = readlink(path, target, sizeof target);
    return cli_format("%.*s", (int)MAX(length, 0), target);
}

const char *cli_file_field(const char *path, const char *key) {
    char *rest = cli_file_read(path, 1 << 20, NULL);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        if (!cli_starts_with(line, key))
            continue;
        line += strlen(key) + strspn(line + strlen(key), " \t\"'");
        return cli_format("%.*s", (int)strcspn(line, "\"'\r"), line);
    }
    return "";
}

bool cli_file_set(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    if (fd < 0)
        return false;
    bool written = write(fd, text, strlen(text)) == (ssize_t)strlen(text);
    return close(fd) == 0 && written;
}

bool cli_folder_make(const char *path, mode_t mode) {
    char *copy = cli_format("%s", path);
    for (char *slash = copy; *copy && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        (void)mkdir(copy, 0755);
        *slash = '/';
    }
    return mkdir(path, mode) == 0 || errno == EEXIST;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    (void)remove(path);
    return 0;
}

void cli_folder_remove(const char *path) {
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

const char *cli_state_folder(const char *name) {
    char path[PATH_MAX];
    telemetry_state_path(path, sizeof path, name);
    errno = ENOENT;
    return path[0] && cli_folder_make(path, 0700) ? cli_format("%s", path) : NULL;
}

bool cli_file_write(const char *path, const void *bytes, size_t size, mode_t mode) {
    const char *slash = strrchr(path, '/');
    const char *folder = slash ? cli_format("%.*s", (int)(slash + 1 - path), path) : "./";
    char *draft = cli_format("%s.braid-XXXXXX", folder);
    int fd = cli_folder_make(folder, 0755) ? mkostemp(draft, O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    errno = ENOSPC; /* what a short write means */
    bool done = write(fd, bytes, size) == (ssize_t)size && fchmod(fd, mode) == 0 &&
                fsync(fd) == 0 && rename(draft, path) == 0;
    int error = errno;
    close(fd);
    if (!done)
        unlink(draft);
    if ((fd = open(folder, O_RDONLY | O_CLOEXEC)) >= 0) {
        (void)fsync(fd);
        close(fd);
    }
    errno = error;
    return done;
}

bool cli_has_terminal(void) {
    int fd = open("/dev/tty", O_RDWR | O_CLOEXEC);
    return fd >= 0 && close(fd) == 0;
}

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number) {
    interrupted = number;
}

/* An interrupt is put off until the terminal echoes again, even where the caller blocks it. */
static ssize_t read_answer(int fd, char *line, size_t size) {
    struct sigaction usual;
    sigset_t none;
    sigemptyset(&none);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, &usual);
    bool ready = ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, NULL, &none) > 0;
    sigaction(SIGINT, &usual, NULL);
    return ready ? read(fd, line, size) : -1;
}

char *cli_ask(const char *question, bool secret) {
    enum { ANSWER_MAX = 1024 };
    struct termios usual;
    int fd = open("/dev/tty", O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    secret = secret && tcgetattr(fd, &usual) == 0;
    if (secret) {
        struct termios quiet = usual;
        quiet.c_lflag = (quiet.c_lflag & ~(tcflag_t)ECHO) | ECHONL;
        tcsetattr(fd, TCSANOW, &quiet);
    }
    dprintf(fd, "%s", question);
    char *line = cli_new(ANSWER_MAX + 1, 1);
    ssize_t length = read_answer(fd, line, ANSWER_MAX);
    if (secret)
        tcsetattr(fd, TCSANOW, &usual);
    close(fd);
    if (interrupted) {
        interrupted = 0;
        raise(SIGINT);
    }
    line[strcspn(line, "\n")] = '\0';
    return length > 0 ? line : NULL;
}
