/* NCCL's configuration files. Their values stay here: the environment is the application's. */
#include "base/conf.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { FILE_MAX = 64 << 10 };

static struct conf_entry entries[SETTING_COUNT];

static char *trim(char *text) {
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        text[--length] = '\0';
    return text + strspn(text, " \t");
}

/* A line with no = has no value. */
typedef void visitor(const char *name, struct conf_entry entry, void *context);

/* As a shell would read it, since such lines are copied from scripts. */
static const char *bare_value(char *value) {
    if (isblank((unsigned char)*value) && value[strspn(value, " \t")] == '#')
        return "";
    value = trim(value);
    char *closing = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    for (char *at = closing ? closing : value; *at; at++)
        if (isblank((unsigned char)at[0]) && at[1] == '#')
            at[1] = '\0';
    trim(value);
    if (!closing || closing[1])
        return value;
    *closing = '\0';
    return value + 1;
}

static void read_lines(const char *path, char *text, visitor *visit, void *context) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    static const char export[] = "export";
    for (struct conf_entry entry = {.path = path, .line = 1}; text; entry.line++) {
        char *line = strsep(&text, "\n");
        if (strncmp(line, byte_order_mark, strlen(byte_order_mark)) == 0)
            line += strlen(byte_order_mark);
        char *name = trim(strsep(&line, "="));
        if (strncmp(name, export, strlen(export)) == 0 &&
            isblank((unsigned char)name[strlen(export)]))
            name = trim(name + strlen(export));
        entry.value = line ? bare_value(line) : NULL;
        if (*name && *name != '#')
            visit(name, entry, context);
    }
}

/* Some editors end a line with a carriage return alone. */
static void end_lines_alike(char *text) {
    for (char *at = strchr(text, '\r'); at; at = strchr(at + 1, '\r'))
        if (at[strspn(at, "\r")] != '\n')
            *at = '\n';
}

static void read_file(const char *path, bool expected, visitor *visit, void *context) {
    int fd = BASE_OPEN(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (fd < 0 && !expected && access(path, F_OK) != 0)
        return;
    char *text = fd < 0 ? NULL : malloc(FILE_MAX + 1);
    ssize_t length = text ? read(fd, text, FILE_MAX + 1) : -1;
    if (length < 0) {
        base_warn("the settings in %s are ignored: %m", path);
    } else if (length > FILE_MAX) {
        base_warn("the settings in %s are ignored: it is longer than %d KiB", path, FILE_MAX >> 10);
    } else if (memchr(text, '\0', (size_t)length)) {
        base_warn("the settings in %s are ignored: it is not plain text; save it as UTF-8", path);
    } else {
        text[length] = '\0';
        end_lines_alike(text);
        read_lines(path, text, visit, context);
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

static bool mentions_a_setting(const char *text) {
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        if (strcasestr(text, setting_name(setting)))
            return true;
    return strcasestr(text, "BRAID_");
}

/* NCCL's other variables are none of Braid's business. */
static void warn_of_line(const char *name, struct conf_entry entry, enum setting meant) {
    bool is_name = entry.value && !name[strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_")];
    if (entry.value && meant != SETTING_COUNT)
        base_warn("%s:%u: %s is not a setting; did you mean %s?", entry.path, entry.line, name,
                  setting_name(meant));
    else if (is_name && strncmp(name, "BRAID_", strlen("BRAID_")) == 0)
        base_warn("%s:%u: %.100s is not a setting", entry.path, entry.line, name);
    else if (!is_name && mentions_a_setting(name))
        base_warn("%s:%u: the line is ignored, because it is not NAME=value", entry.path,
                  entry.line);
}

static void keep_value(const char *name, struct conf_entry entry, void *context) {
    (void)context;
    enum setting setting = setting_nearest(name);
    if (!entry.value || setting == SETTING_COUNT || strcmp(name, setting_name(setting)) != 0)
        warn_of_line(name, entry, setting);
    else if (!entries[setting].value && (entries[setting].path = strdup(entry.path)))
        entries[setting] =
            (struct conf_entry){strdup(entry.value), entries[setting].path, entry.line};
}

static void load_values(void) {
    read_files("", keep_value, NULL);
}

const struct conf_entry *conf_entry_of(enum setting setting) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_values);
    return &entries[setting];
}

struct search {
    const char *name;
    char *value, *path;
    size_t path_size;
};

static void match_name(const char *name, struct conf_entry entry, void *context) {
    struct search *search = context;
    if (search->value || !entry.value || strcmp(name, search->name) != 0)
        return;
    search->value = strdup(entry.value);
    base_format(search->path, search->path_size, "%s", entry.path);
}

// NOLINTNEXTLINE(readability-non-const-parameter): match_name writes `path`
char *setting_find_in_files(const char *root, const char *name, char *path, size_t size) {
    struct search search = {.name = name, .path = path, .path_size = size};
    read_files(root, match_name, &search);
    return search.value;
}
