/* The ranks' output, each line after its rank. A progress bar redraws its line after a carriage
 * return, and keeps that line until another rank needs one. */
#include "launch/private.h"

#include <limits.h>
#include <poll.h>
#include <unistd.h>

/* A shorter value would be found in ordinary text. */
enum { SECRET_BYTES_LEAST = 8 };

static struct {
    bool is_open;
    int fd;
    uint32_t rank;
    bool needs_label; /* nothing has been written since the line began or was drawn again */
} line = {.needs_label = true};
/* For each rank's stdout and stderr: its line has been ended for it. */
static bool was_ended[LAUNCH_RANKS_MAX][2];

static void write_all(struct launcher *launcher, int fd, const uint8_t *bytes, size_t size) {
    const struct remote *remote = launcher->job->remote;
    while (size) {
        struct pollfd event = {fd, POLLOUT, 0};
        if (poll(&event, 1, 100) <= 0) {
            if (remote->interruption)
                return;
            continue;
        }
        ssize_t written = write(fd, bytes, remote->interruption ? MIN(size, PIPE_BUF) : size);
        if (written < 0 && errno == EPIPE)
            launch_end_job(launcher, 128 + SIGPIPE, 0);
        if (written < 0 && errno != EAGAIN && errno != EINTR) {
            if (launcher->status == LAUNCH_GO_ON)
                launch_fail_job(launcher, NULL, cli_format("cannot write the output: %m"));
            return;
        }
        bytes += MAX(written, 0);
        size -= (size_t)MAX(written, 0);
    }
}

void launch_end_line(struct launcher *launcher) {
    if (line.is_open) {
        write_all(launcher, line.fd, (const uint8_t *)"\n", 1);
        was_ended[line.rank][line.fd == STDERR_FILENO] = true;
    }
    line.is_open = false;
    line.needs_label = true;
}

/* Engines print their arguments and their environment. */
static void blank_secrets(const struct launch_job *job, struct queue *text) {
    uint8_t *end = text->bytes + text->end;
    uint32_t mark = cli_keep_mark();
    ARRAY_EACH (setting, job->settings) {
        const char *value = strchr(*setting, '=') + 1;
        size_t size = strlen(value);
        if (size < SECRET_BYTES_LEAST || !launch_setting_is_secret(*setting))
            continue;
        for (uint8_t *at = queue_front(text); (at = memmem(at, (size_t)(end - at), value, size));
             at += size)
            memset(at, '*', size);
    }
    cli_keep_release(mark);
}

static void print_labelled(struct launcher *launcher, const struct channel_frame *frame) {
    static struct queue text;
    int fd = frame->kind == CHANNEL_STDERR ? STDERR_FILENO : STDOUT_FILENO;
    char label[16] = "";
    if (!launcher->job->unlabelled)
        base_format(label, sizeof label, "[%u] ", frame->rank);
    bool *is_ended = &was_ended[frame->rank][fd == STDERR_FILENO];
    uint32_t skipped = *is_ended && frame->bytes[0] == '\n';
    *is_ended = false;
    if (skipped == frame->size)
        return;
    if (line.fd != fd || line.rank != frame->rank)
        launch_end_line(launcher);
    line.fd = fd;
    line.rank = frame->rank;
    for (const char *at = frame->bytes + skipped, *end = frame->bytes + frame->size; at < end;) {
        const char *stop = at;
        while (stop < end - 1 && *stop != '\n' && *stop != '\r')
            stop++;
        bool only_moves = *at == '\r' || (*at == '\n' && line.is_open);
        if (line.needs_label && !only_moves)
            channel_append(&text, label, strlen(label));
        channel_append(&text, at, (size_t)(stop + 1 - at));
        line.needs_label = *stop == '\n' || *stop == '\r';
        line.is_open = *stop != '\n';
        at = stop + 1;
    }
    if (launcher->job->ledger)
        blank_secrets(launcher->job, &text);
    write_all(launcher, fd, queue_front(&text), queue_length(&text));
    queue_drop(&text, queue_length(&text));
}

static void pass_lines(struct launcher *launcher, const struct channel_frame *frame) {
    const struct launch_job *job = launcher->job;
    for (const char *at = frame->bytes, *end = at + frame->size; at < end;) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        size_t size = (size_t)((newline ? newline : end) - at);
        int status = job->hear(job->listener, frame->rank, frame->kind == CHANNEL_STDERR, at, size);
        if (status != LAUNCH_GO_ON)
            launch_end_job(launcher, status, 0);
        at += size + 1;
    }
}

/* A rank that has lost a peer may be gone before its page is next read, but it has said so. */
static void note_accusation(const struct launcher *launcher, struct launch_node *node,
                            const struct channel_frame *frame) {
    static const char mark[] = " braid error: ";
    const char *error = memmem(frame->bytes, frame->size, mark, strlen(mark));
    if (!error)
        return;
    size_t size = frame->size - (size_t)(error - frame->bytes);
    const char *newline = memchr(error, '\n', size);
    node->accused =
        launch_find_accused(launcher, node, error, newline ? (size_t)(newline - error) : size);
    node->accused_at = base_now();
}

void launch_print(struct launcher *launcher, struct launch_node *node,
                  const struct channel_frame *frame) {
    if (!frame->size || frame->rank >= launcher->ranks)
        return;
    if (frame->kind == CHANNEL_STDERR && (!node->accused || launcher->status == LAUNCH_GO_ON))
        note_accusation(launcher, node, frame);
    if (launcher->job->hear)
        pass_lines(launcher, frame);
    else
        print_labelled(launcher, frame);
}
