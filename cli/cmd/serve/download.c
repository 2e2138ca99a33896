/* Fills the Hugging Face cache: each file is a blob, named by its digest, and a snapshot's link. */
#include "cmd/serve/model.h"

#include <fcntl.h>
#include <sodium.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ssh/remote.h"

enum { STREAMS = 4, TRIES = 5, FLUSH_BYTES = 64 << 20 };

struct stream {
    const struct serving_file *file; /* NULL while it is idle */
    struct remote_process curl;
    const char *blob, *partial;
    int fd;
    int64_t held, asked_from, flushed, retry_at;
    uint32_t failures; /* in a row, with no byte gained */
    crypto_hash_sha256_state digest;
};

struct download {
    const struct serve_model *model;
    uint32_t next; /* among the files */
    struct stream streams[STREAMS];
    int64_t total, done, fetched, began, shown_at;
};

/* In place on a terminal, and otherwise as a line now and then. */
static void show_progress(struct download *download) {
    bool terminal = isatty(STDERR_FILENO);
    int64_t now = base_now();
    if (!download->fetched || now - download->shown_at < (terminal ? SECOND / 4 : 10 * SECOND))
        return;
    download->shown_at = now;
    uint32_t mark = cli_keep_mark();
    double rate = (double)download->fetched * SECOND / (double)(now - download->began);
    fprintf(stderr,
            terminal ? "\r%s of %s, %.0f MB/s, %.0f min left\033[K"
                     : "braid serve: fetched %s of %s, %.0f MB/s, %.0f min left\n",
            cli_size_text((uint64_t)download->done), cli_size_text((uint64_t)download->total),
            rate / 1e6, (double)MAX(download->total - download->done, 0) / rate / 60);
    cli_keep_release(mark);
}

static const char *link_path(const struct serve_model *model, const struct serving_file *file) {
    return cli_format("%s/%s/%s", model->root, model->folder, file->path);
}

static bool has_size(const char *path, int64_t size) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_size == size;
}

static bool make_parent(const char *path) {
    return cli_folder_make(cli_format("%.*s", (int)(strrchr(path, '/') - path), path), 0755);
}

static const char *cannot_write(const char *path) {
    const char *cure = errno == EACCES ? cli_format("; if a container has left it to root, run "
                                                    "`sudo chown -R $USER %s`",
                                                    cli_quote(hub_cache()))
                                       : "";
    return cli_format("cannot write %s: %m%s", path, cure);
}

static const char *make_link(const struct serve_model *model, const struct serving_file *file) {
    const char *path = link_path(model, file);
    const char *target = cli_format("../../blobs/%s", file->blob);
    for (const char *at = file->path; (at = strchr(at, '/')); at++)
        target = cli_format("../%s", target);
    if (strcmp(cli_link_target(path), target) == 0)
        return NULL;
    (void)unlink(path); /* one that was cut short */
    return make_parent(path) && symlink(target, path) == 0 ? NULL : cannot_write(path);
}

/* The GPU shares the memory of the page cache, so what has been written leaves it. */
static void uncache(struct stream *stream) {
    (void)fdatasync(stream->fd);
    (void)posix_fadvise(stream->fd, 0, 0, POSIX_FADV_DONTNEED);
    stream->flushed = stream->held;
}

static void count(struct download *download, struct stream *stream, const uint8_t *bytes,
                  size_t size) {
    crypto_hash_sha256_update(&stream->digest, bytes, size);
    stream->held += (int64_t)size;
    download->done += (int64_t)size;
    if (stream->held - stream->flushed > FLUSH_BYTES)
        uncache(stream);
}

/* Takes up what an earlier run has left of the file. */
static const char *open_partial(struct download *download, struct stream *stream) {
    static uint8_t block[1 << 20];
    stream->partial = cli_format("%s.braid-partial", stream->blob);
    stream->fd = make_parent(stream->partial)
                     ? open(stream->partial, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0644)
                     : -1;
    if (stream->fd < 0)
        return cannot_write(stream->partial);
    if (flock(stream->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return "another `braid serve` is fetching it";
    crypto_hash_sha256_init(&stream->digest);
    for (ssize_t got; (got = read(stream->fd, block, sizeof block)) > 0;)
        count(download, stream, block, (size_t)got);
    return NULL;
}

static bool is_under_way(const struct download *download, const struct serving_file *file) {
    for (const struct stream *each = download->streams; each < download->streams + STREAMS; each++)
        if (each->file && strcmp(each->file->blob, file->blob) == 0)
            return true;
    return false;
}

/* Gives an idle stream the next file that is missing. Two files may be one blob. */
static const char *take_next(struct download *download, struct stream *stream) {
    const struct serve_model *model = download->model;
    while (download->next < model->files.count) {
        const struct serving_file *file = &model->files.items[download->next++];
        const char *blob = cli_format("%s/%s/blobs/%s", model->root, model->repository, file->blob);
        if (has_size(link_path(model, file), file->size) || has_size(blob, file->size) ||
            is_under_way(download, file))
            continue;
        *stream = (struct stream){.file = file, .blob = blob};
        return open_partial(download, stream);
    }
    return NULL;
}

/* Large files are named by their SHA-256. Small ones have git's name, and only their size is known.
 */
static const char *finish(struct stream *stream) {
    const struct serving_file *file = stream->file;
    uint8_t digest[crypto_hash_sha256_BYTES];
    crypto_hash_sha256_final(&stream->digest, digest);
    if (stream->held != file->size || (strlen(file->blob) == 2 * sizeof digest &&
                                       strcmp(file->blob, cli_hex(digest, sizeof digest)) != 0)) {
        (void)unlink(stream->partial);
        return "what came does not match the hub's size and checksum, and has been dropped";
    }
    if (fdatasync(stream->fd) != 0 || rename(stream->partial, stream->blob) != 0)
        return cannot_write(stream->blob);
    uncache(stream);
    close(stream->fd);
    stream->file = NULL;
    return NULL;
}

static const char *store(struct download *download, struct stream *stream) {
    struct queue *received = &stream->curl.channel.received;
    while (queue_length(received)) {
        ssize_t written = write(stream->fd, queue_front(received), queue_length(received));
        if (written < 0)
            return cannot_write(stream->partial);
        count(download, stream, queue_front(received), (size_t)written);
        download->fetched += written;
        queue_drop(received, (size_t)written);
    }
    return NULL;
}

/* A connection that breaks is made again, from where it broke. */
static const char *end_request(struct stream *stream) {
    struct hub_failure failure = hub_close(&stream->curl);
    if (!failure.why || stream->held >= stream->file->size)
        return finish(stream);
    stream->failures = stream->held > stream->asked_from ? 0 : stream->failures + 1;
    stream->retry_at = base_now() + (int64_t)(stream->failures * stream->failures) * 2 * SECOND;
    bool refused = failure.status >= 400 && failure.status < 500 && failure.status != 429;
    return refused || stream->failures == TRIES ? failure.why : NULL;
}

static const char *advance(struct download *download, struct stream *stream) {
    if (!stream->file)
        return take_next(download, stream);
    if (stream->curl.pid) {
        const char *why = store(download, stream);
        bool over = stream->curl.status >= 0 || stream->held > stream->file->size;
        return why || !over ? why : end_request(stream);
    }
    if (stream->held >= stream->file->size)
        return finish(stream);
    if (base_now() < stream->retry_at)
        return NULL;
    stream->asked_from = stream->held;
    return hub_open(download->model, stream->file->path, stream->held, &stream->curl)
               ? NULL
               : "curl cannot be started";
}

static const char *fetch_blobs(struct download *download) {
    for (bool busy = true; busy;) {
        struct remote_process *running[STREAMS];
        bool waits = true;
        busy = false;
        for (int i = 0; i < STREAMS; i++) {
            struct stream *stream = &download->streams[i];
            const char *why = advance(download, stream);
            if (why)
                return cli_format("%s: %s", stream->file->path, why);
            running[i] = stream->curl.pid ? &stream->curl : NULL;
            busy |= stream->file || download->next < download->model->files.count;
            waits &= running[i] || !stream->file || base_now() < stream->retry_at;
        }
        remote_poll(running, STREAMS, -1, busy && waits ? 100 : 0);
        show_progress(download);
    }
    return NULL;
}

/* The links come last, so that a snapshot is never a part of a model. */
static const char *make_snapshot(const struct serve_model *model) {
    ARRAY_EACH (file, model->files) {
        const char *why =
            has_size(link_path(model, file), file->size) ? NULL : make_link(model, file);
        if (why)
            return why;
    }
    if (!model->revision)
        return NULL;
    const char *ref = cli_format("%s/%s/refs/%s", model->root, model->repository, model->revision);
    bool right = strcmp(cli_file_line(ref), model->commit) == 0;
    return right || cli_file_write(ref, model->commit, strlen(model->commit), 0644)
               ? NULL
               : cannot_write(ref);
}

int serve_download(const struct serve_model *model) {
    static struct download download;
    download.model = model;
    download.total = serving_holding(model->root, model->folder, model->files).missing;
    download.began = download.shown_at = base_now();
    if (download.total)
        cli_say("fetching %s of %s", cli_size_text((uint64_t)download.total), model->name);
    const char *why = fetch_blobs(&download);
    for (int i = 0; i < STREAMS; i++)
        if (download.streams[i].curl.pid)
            remote_abandon(&download.streams[i].curl);
    if (download.fetched && isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
    if (why)
        return CLI_FAIL(CLI_FAULT, "cannot fetch %s. The same command resumes", why);
    why = make_snapshot(model);
    return why ? CLI_FAIL(CLI_FAULT, "%s", why) : CLI_OK;
}
