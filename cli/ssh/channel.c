#include "ssh/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define MARK "\036braid"
enum {
    MARK_BYTES = sizeof MARK - 1,
    DIGITS = 8,
    HEAD_BYTES = MARK_BYTES + 1 + 2 * DIGITS,
    PAYLOAD_MAX = 64 << 20
};

/* Guards `out`, `unsent` and `awaited` of every channel. */
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;

/* The agent's stdin and stdout stay open, or a later pipe would take their numbers. */
static void release(int *fd) {
    if (*fd > STDERR_FILENO)
        close(*fd);
    *fd = -1;
}

void channel_append(struct queue *queue, const void *bytes, size_t size) {
    if (!queue_push(queue, bytes, size))
        exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
}

bool channel_read_into(int *fd, struct queue *queue) {
    char block[1 << 16];
    if (*fd < 0)
        return false;
    ssize_t size = read(*fd, block, sizeof block);
    if (size > 0)
        channel_append(queue, block, (size_t)size);
    else if (size == 0 || (errno != EAGAIN && errno != EINTR))
        release(fd);
    return size > 0;
}

void channel_open(struct channel *channel, int in, int out) {
    *channel = (struct channel){.in = in, .out = out};
    fcntl(in, F_SETFL, O_NONBLOCK);
    fcntl(out, F_SETFL, O_NONBLOCK);
}

void channel_close_output(struct channel *channel) {
    pthread_mutex_lock(&sending);
    release(&channel->out);
    queue_free(&channel->unsent);
    pthread_mutex_unlock(&sending);
}

void channel_close(struct channel *channel) {
    channel_close_output(channel);
    release(&channel->in);
    queue_free(&channel->received);
}

static void flush_locked(struct channel *channel) {
    struct queue *unsent = &channel->unsent;
    while (channel->out >= 0 && !channel->awaited && queue_length(unsent)) {
        ssize_t sent = write(channel->out, queue_front(unsent), queue_length(unsent));
        if (sent >= 0)
            queue_drop(unsent, (size_t)sent);
        else if (errno == EAGAIN || errno == EINTR)
            return;
        else
            release(&channel->out);
    }
    if (channel->out < 0)
        queue_free(unsent);
}

void channel_send_raw(struct channel *channel, const void *bytes, size_t size) {
    pthread_mutex_lock(&sending);
    channel_append(&channel->unsent, bytes, size);
    flush_locked(channel);
    pthread_mutex_unlock(&sending);
}

void channel_send(struct channel *channel, enum channel_kind kind, uint32_t rank, const void *bytes,
                  size_t size) {
    char head[HEAD_BYTES + 1];
    base_format(head, sizeof head, MARK "%c%08x%08x", kind, rank, (uint32_t)size);
    pthread_mutex_lock(&sending);
    channel_append(&channel->unsent, head, HEAD_BYTES);
    channel_append(&channel->unsent, bytes, size);
    channel_append(&channel->unsent, "\n", 1);
    flush_locked(channel);
    pthread_mutex_unlock(&sending);
}

void channel_send_json(struct channel *channel, enum channel_kind kind, const json_t *value) {
    char *text = json_dumps(value, JSON_COMPACT);
    if (!text)
        exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
    channel_send(channel, kind, 0, text, strlen(text));
    free(text);
}

size_t channel_backlog(struct channel *channel) {
    pthread_mutex_lock(&sending);
    size_t length = queue_length(&channel->unsent);
    pthread_mutex_unlock(&sending);
    return length;
}

void channel_events(struct channel *channel, struct pollfd events[CHANNEL_EVENTS]) {
    events[0] = (struct pollfd){channel->in, POLLIN, 0};
    pthread_mutex_lock(&sending);
    bool may_write = queue_length(&channel->unsent) && !channel->awaited;
    events[1] = (struct pollfd){may_write ? channel->out : -1, POLLOUT, 0};
    pthread_mutex_unlock(&sending);
}

static void skip_awaited_locked(struct channel *channel) {
    struct queue *received = &channel->received;
    if (!channel->awaited || !queue_length(received))
        return;
    const uint8_t *front = queue_front(received);
    size_t size = strlen(channel->awaited);
    const uint8_t *found = memmem(front, queue_length(received), channel->awaited, size);
    if (!found)
        return;
    queue_drop(received, (size_t)(found - front) + size);
    channel->awaited = NULL;
}

bool channel_transfer(struct channel *channel) {
    bool heard = channel_read_into(&channel->in, &channel->received);
    pthread_mutex_lock(&sending);
    skip_awaited_locked(channel);
    flush_locked(channel);
    pthread_mutex_unlock(&sending);
    return heard;
}

/* Returns whether a whole head is then at the front. */
static bool skip_to_mark(struct queue *received) {
    if (queue_length(received) < HEAD_BYTES)
        return false;
    const uint8_t *front = queue_front(received);
    const uint8_t *mark = memmem(front, queue_length(received), MARK, MARK_BYTES);
    queue_drop(received, mark ? (size_t)(mark - front) : queue_length(received) - MARK_BYTES);
    return queue_length(received) >= HEAD_BYTES;
}

static bool parse_digits(const char *at, uint32_t *number) {
    char digits[DIGITS + 1] = "";
    memcpy(digits, at, DIGITS);
    *number = (uint32_t)strtoul(digits, NULL, 16);
    return strspn(digits, "0123456789abcdef") == DIGITS;
}

static bool reject(struct channel *channel) {
    channel->garbled = true;
    channel_close(channel);
    return false;
}

bool channel_next(struct channel *channel, struct channel_frame *frame) {
    struct queue *received = &channel->received;
    if (!skip_to_mark(received))
        return false;
    const char *head = (const char *)queue_front(received);
    const char *numbers = head + MARK_BYTES + 1;
    frame->kind = (unsigned char)head[MARK_BYTES];
    frame->bytes = head + HEAD_BYTES;
    if (!parse_digits(numbers, &frame->rank) || !parse_digits(numbers + DIGITS, &frame->size) ||
        frame->size > PAYLOAD_MAX)
        return reject(channel);
    if (queue_length(received) <= HEAD_BYTES + frame->size)
        return false;
    if (frame->bytes[frame->size] != '\n') /* a terminal puts "\r" there */
        return reject(channel);
    queue_drop(received, HEAD_BYTES + frame->size + 1);
    return true;
}
