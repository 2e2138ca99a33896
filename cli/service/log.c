/* A job's log is `log`, and before it `log.1`. A reader names a file by its inode, and so keeps its
 * place when the one becomes the other. */
#include "service/private.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FILE_BYTES = 8 << 20, PIECE_BYTES = 1 << 18 };

static int open_to_append(const char *name) {
    return open(store_path(name, "log"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

void log_begin_anew(const char *name) {
    unlink(store_path(name, "log.1"));
    (void)rename(store_path(name, "log"), store_path(name, "log.old"));
    int fd = open_to_append(name);
    if (fd >= 0)
        close(fd);
}

void log_append(const char *name, const void *bytes, size_t size) {
    static int fd = -1;
    struct stat status;
    uint32_t mark = cli_keep_mark();
    if (fd < 0)
        fd = open_to_append(name);
    if (fd >= 0 && fstat(fd, &status) == 0 && status.st_size + (off_t)size > FILE_BYTES) {
        /* The line that is under way stays in one file. */
        const char *newline = memchr(bytes, '\n', size);
        size_t rest_of_line = newline ? (size_t)(newline + 1 - (const char *)bytes) : 0;
        (void)!write(fd, bytes, rest_of_line);
        bytes = (const char *)bytes + rest_of_line;
        size -= rest_of_line;
        close(fd);
        (void)rename(store_path(name, "log"), store_path(name, "log.1"));
        fd = open_to_append(name);
    }
    if (fd >= 0)
        (void)!write(fd, bytes, size);
    cli_keep_release(mark);
}

struct log_file {
    int fd;
    int64_t inode, size;
};

static struct log_file open_to_read(const char *name, const char *file) {
    struct stat status;
    int fd = open(store_path(name, file), O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) != 0)
        return (struct log_file){.fd = fd};
    return (struct log_file){fd, (int64_t)(status.st_ino & INT64_MAX), status.st_size};
}

/* The newer is opened first. If it is renamed meanwhile, the two are one, and nothing is skipped.
 */
void log_read(const struct log_cursor *cursor, struct log_reply *reply) {
    static char piece[PIECE_BYTES];
    struct log_file newer = open_to_read(cursor->name, "log");
    struct log_file older = open_to_read(cursor->name, "log.1");
    bool is_past_older = cursor->file == older.inode && cursor->offset >= older.size;
    bool takes_newer = older.fd < 0 || cursor->file == newer.inode || is_past_older;
    const struct log_file *file = takes_newer && newer.fd >= 0 ? &newer : &older;
    int64_t offset =
        cursor->file == file->inode && cursor->offset <= file->size ? cursor->offset : 0;
    ssize_t size = file->fd < 0 ? 0 : pread(file->fd, piece, sizeof piece, offset);
    size = MAX(size, 0);
    reply->bytes = base64_encode(piece, (size_t)size);
    reply->next =
        (struct log_cursor){.name = cursor->name, .file = file->inode, .offset = offset + size};
    reply->at_end = takes_newer && offset + size >= file->size;
    if (newer.fd >= 0)
        close(newer.fd);
    if (older.fd >= 0)
        close(older.fd);
}
