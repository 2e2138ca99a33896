#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* A daemon that has given up root may still have root's HOME. */
static bool is_own_home(const char *home) {
    return home && *home && (faccessat(AT_FDCWD, home, X_OK, AT_EACCESS) == 0 || errno != EACCES);
}

void base_home_path(char *path, size_t size, const char *name) {
    struct passwd entry;
    struct passwd *user = NULL;
    char storage[4096];
    const char *home = getenv("HOME");
    if (!is_own_home(home)) {
        (void)BASE_MAY_OPEN(getpwuid_r(geteuid(), &entry, storage, sizeof storage, &user));
        home = user && is_own_home(user->pw_dir) ? user->pw_dir : NULL;
    }
    path[0] = '\0';
    if (home)
        base_format(path, size, "%s/%s", home, name);
}

bool base_read_line(char *line, size_t size, const char *path_format, ...) {
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    (void)vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    line[0] = '\0';
    int fd = BASE_OPEN(open(path, O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        return false;
    ssize_t length = read(fd, line, size - 1);
    close(fd);
    if (length <= 0)
        return false;
    line[length] = '\0';
    line[strcspn(line, "\n")] = '\0';
    return true;
}

void base_make_folder(const char *path, unsigned mode) {
    struct stat made;
    if (mkdir(path, mode) == 0 && lstat(path, &made) == 0 && (made.st_mode & S_IRWXU) != S_IRWXU)
        (void)fchmodat(AT_FDCWD, path, (made.st_mode & ALLPERMS) | S_IRWXU, AT_SYMLINK_NOFOLLOW);
}

int base_create_file(const char *path, int flags) {
    const unsigned owners = S_IRUSR | S_IWUSR;
    struct stat made;
    int fd = BASE_OPEN(open(path, flags | O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
    if (fd >= 0 && fstat(fd, &made) == 0 && S_ISREG(made.st_mode) && !made.st_size &&
        (made.st_mode & owners) != owners)
        (void)fchmod(fd, (made.st_mode & ALLPERMS) | owners);
    return fd;
}
