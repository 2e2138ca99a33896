/* NCCL's configuration files. Their values stay here: the environment is the application's. */
#include "base/base.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { FILE_MAX = 64 << 10 };

static char *values[SETTING_COUNT];

static char *trim(char *text) {
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        text[--length] = '\0';
    return text + strspn(text, " \t");
}

typedef void visitor(const char *path, const char *name, const char *value, void *context);

/* A comment's name begins with #, and so matches no setting. */
static void read_line(const char *path, char *line, visitor *visit, void *context) {
    const char *name = trim(strsep(&line, "="));
    if (line)
        visit(path, name, trim(line), context);
}

static void read_file(const char *path, bool expected, visitor *visit, void *context) {
    int fd = BASE_OPEN(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (fd < 0 && !expected)
        return;
    char *text = fd < 0 ? NULL : malloc(FILE_MAX + 1);
    ssize_t length = text ? read(fd, text, FILE_MAX + 1) : -1;
    if (length < 0) {
        base_warn("the settings in %s are ignored: %m", path);
    } else if (length > FILE_MAX) {
        base_warn("the settings in %s are ignored: it is longer than %d KiB", path, FILE_MAX >> 10);
    } else {
        text[length] = '\0';
        for (char *rest = text; rest;)
            read_line(path, strsep(&rest, "\n"), visit, context);
    }
    free(text);
    if (fd >= 0)
        close(fd);
}

/* In order of precedence: the first value for a name wins. */
static void read_files(const char *root, visitor *visit, void *context) {
    int saved = errno;
    char path[PATH_MAX];
    const char *named = getenv(setting_name(SETTING_CONF_FILE));
    bool is_named = named && *named;
    base_home_path(path, sizeof path, ".nccl.conf");
    read_file(is_named ? named : path, is_named, visit, context);
    base_format(path, sizeof path, "%s/etc/nccl.conf", root);
    read_file(path, false, visit, context);
    errno = saved;
}

static void keep_value(const char *path, const char *name, const char *value, void *context) {
    (void)path, (void)context;
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        if (!values[setting] && strcmp(name, setting_name(setting)) == 0)
            values[setting] = strdup(value);
}

static void load_values(void) {
    read_files("", keep_value, NULL);
}

const char *setting_in_files(enum setting setting) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_values);
    return values[setting];
}

struct search {
    const char *name;
    char *value, *path;
    size_t path_size;
};

static void match_name(const char *path, const char *name, const char *value, void *context) {
    struct search *search = context;
    if (search->value || strcmp(name, search->name) != 0)
        return;
    search->value = strdup(value);
    base_format(search->path, search->path_size, "%s", path);
}

// NOLINTNEXTLINE(readability-non-const-parameter): match_name writes `path`
char *setting_find_in_files(const char *root, const char *name, char *path, size_t size) {
    struct search search = {.name = name, .path = path, .path_size = size};
    read_files(root, match_name, &search);
    return search.value;
}
