/* Whether a link is made depends on what it leads to once the rest has been copied. So a dry run
 * follows paths itself, through the entries that would be new and what is on the disk. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <unistd.h>

enum { LINKS_MAX = 40 }; /* as for Linux */

struct cp_forecast {
    char root[PATH_MAX];       /* with no link in it */
    struct cp_entry **entries; /* by path */
    uint32_t count;
};

static int by_path(const void *a, const void *b) {
    return strcmp((*(struct cp_entry *const *)a)->path, (*(struct cp_entry *const *)b)->path);
}

void cp_forecast_begin(struct cp_place *place) {
    struct cp_forecast *forecast = cli_new(1, sizeof *forecast);
    if (!realpath(place->path, forecast->root))
        base_format(forecast->root, sizeof forecast->root, "%s", place->path);
    forecast->entries = cli_new(place->list->entries.count, sizeof(struct cp_entry *));
    ARRAY_EACH (entry, place->list->entries)
        forecast->entries[forecast->count++] = entry;
    qsort(forecast->entries, forecast->count, sizeof(struct cp_entry *), by_path);
    place->forecast = forecast;
}

static const struct cp_entry *find_new(const struct cp_forecast *forecast, const char *path) {
    const struct cp_entry *key = &(struct cp_entry){.path = cp_path_below(path, forecast->root)};
    struct cp_entry **found = key->path ? bsearch(&key, forecast->entries, forecast->count,
                                                  sizeof(struct cp_entry *), by_path)
                                        : NULL;
    return found && (*found)->foreseen ? *found : NULL;
}

/* As lstat and readlink, for a path that has no link before its last part. */
static bool look_at(const struct cp_place *place, const char *path, struct stat *status,
                    const char **target) {
    const struct cp_entry *entry = find_new(place->forecast, path);
    if (entry) {
        *status = (struct stat){.st_mode = entry->mode,
                                .st_dev = (dev_t)-1,
                                .st_ino = (ino_t)(place->list->entries.items - entry - 1)};
        *target = entry->target;
        return true;
    }
    /* A new folder is empty, whatever is behind the link that it replaces. */
    errno = ENOENT;
    if (find_new(place->forecast, cp_path_folder(path)) || lstat(path, status) != 0)
        return false;
    *target = S_ISLNK(status->st_mode) ? cli_link_target(path) : "";
    return true;
}

static bool follow_in_forecast(const struct cp_place *place, const char *path, struct stat *end) {
    const char *at = *path == '/' ? "/" : place->forecast->root;
    const char *target;
    char *rest = cli_format("%s", path);
    uint32_t links = 0;
    for (const char *part; (part = strsep(&rest, "/"));) {
        const char *next = strcmp(part, "..") == 0 ? cp_path_folder(at) : cp_path_join(at, part);
        if (!*part || strcmp(part, ".") == 0)
            continue;
        if (!look_at(place, next, end, &target))
            return false;
        bool is_link = S_ISLNK(end->st_mode);
        errno = is_link ? ELOOP : ENOTDIR;
        if (is_link ? ++links > LINKS_MAX : rest && !S_ISDIR(end->st_mode))
            return false;
        if (is_link)
            rest = rest ? cli_format("%s/%s", target, rest) : cli_format("%s", target);
        if (!is_link || *target == '/')
            at = is_link ? "/" : next;
    }
    return look_at(place, at, end, &target);
}

bool cp_follow(const struct cp_place *place, const char *path, struct stat *end) {
    return place->forecast ? follow_in_forecast(place, path, end)
                           : fstatat(place->root, path, end, 0) == 0;
}
