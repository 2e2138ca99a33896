/* Records between the launcher and an agent: a mark, a kind, a rank, a size, and the bytes. */
#include "cmd/run/private.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static const char mark[] = "\036braid\036";
enum { MARK_BYTES = sizeof mark - 1, HEAD_BYTES = MARK_BYTES + 9, RECORD_MAX = 16 << 20 };

static void push(struct queue *queue, const void *bytes, size_t size) {
    if (!queue_push(queue, bytes, size))
        exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
}

void run_words_add(struct run_words *words, const char *word) {
    const char **before = words->items;
    if (words->count + 2 > words->capacity) {
        words->capacity = 2 * words->count + 16;
        words->items = cli_keep(cli_allocate(words->capacity, sizeof(char *)));
        if (before)
            memcpy((void *)words->items, (void *)before, words->count * sizeof(char *));
    }
    words->items[words->count++] = word;
}

void run_words_add_all(struct run_words *words, const char *const *more) {
    for (; more && *more; more++)
        run_words_add(words, *more);
}

bool run_read_into(int *fd, struct queue *queue) {
    char block[1 << 16];
    ssize_t size = *fd < 0 ? -1 : read(*fd, block, sizeof block);
    if (size > 0) {
        push(queue, block, (size_t)size);
    } else if (*fd >= 0 && (size == 0 || (errno != EAGAIN && errno != EINTR))) {
        close(*fd);
        *fd = -1;
    }
    return size > 0;
}

void run_channel_open(struct run_channel *channel, int in, int out) {
    *channel = (struct run_channel){.in = in, .out = out};
    fcntl(in, F_SETFL, O_NONBLOCK);
    fcntl(out, F_SETFL, O_NONBLOCK);
}

void run_channel_flush(struct run_channel *channel) {
    struct queue *unsent = &channel->unsent;
    while (channel->out >= 0 && queue_length(unsent)) {
        ssize_t sent = write(channel->out, queue_front(unsent), queue_length(unsent));
        if (sent < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (sent < 0) {
            close(channel->out);
            channel->out = -1;
        }
        queue_drop(unsent, sent < 0 ? queue_length(unsent) : (size_t)sent);
    }
}

void run_channel_send(struct run_channel *channel, enum run_record_kind kind, uint32_t rank,
                      const void *bytes, size_t size) {
    uint8_t head[HEAD_BYTES];
    struct writer writer = writer_on(head, sizeof head);
    if (channel->out < 0)
        return;
    put_bytes(&writer, mark, MARK_BYTES);
    put_u8(&writer, (uint8_t)kind);
    put_u32(&writer, rank);
    put_u32(&writer, (uint32_t)size);
    push(&channel->unsent, head, sizeof head);
    push(&channel->unsent, bytes, size);
    run_channel_flush(channel);
}

void run_channel_send_json(struct run_channel *channel, enum run_record_kind kind, json_t *value) {
    char *text = cli_keep(json_dumps(value, JSON_COMPACT));
    run_channel_send(channel, kind, 0, text, strlen(text));
    json_decref(value);
}

void run_channel_send_words(struct run_channel *channel, enum run_record_kind kind, uint32_t rank,
                            const struct run_words *words) {
    struct queue all = {0};
    for (uint32_t i = 0; i < words->count; i++)
        push(&all, words->items[i], strlen(words->items[i]) + 1);
    run_channel_send(channel, kind, rank, queue_front(&all), queue_length(&all));
    queue_free(&all);
}

bool run_channel_read(struct run_channel *channel) {
    return run_read_into(&channel->in, &channel->received);
}

/* Drops what lies before the first mark. */
static bool synchronise(struct run_channel *channel) {
    struct queue *received = &channel->received;
    const uint8_t *front = queue_front(received);
    const uint8_t *found = memmem(front, queue_length(received), mark, MARK_BYTES);
    queue_drop(received, found ? (size_t)(found - front) : queue_length(received) - MARK_BYTES);
    return channel->synchronised = found;
}

bool run_channel_next(struct run_channel *channel, struct run_record *record) {
    struct queue *received = &channel->received;
    if (queue_length(received) < HEAD_BYTES || (!channel->synchronised && !synchronise(channel)) ||
        queue_length(received) < HEAD_BYTES)
        return false;
    struct reader reader = reader_on(queue_front(received), queue_length(received));
    bool marked = memcmp(queue_front(received), mark, MARK_BYTES) == 0;
    get_view(&reader, MARK_BYTES);
    record->kind = get_u8(&reader);
    record->rank = get_u32(&reader);
    record->size = get_u32(&reader);
    if (!marked || record->size > RECORD_MAX) {
        cli_say("the connection garbles what it carries; --rsh must not use a terminal");
        queue_free(received);
        if (channel->in >= 0)
            close(channel->in);
        channel->in = -1;
        return false;
    }
    if (queue_length(received) < HEAD_BYTES + record->size)
        return false;
    record->bytes = (const char *)queue_front(received) + HEAD_BYTES;
    queue_drop(received, HEAD_BYTES + record->size);
    return true;
}

struct run_words run_record_words(const struct run_record *record) {
    struct run_words words = {0};
    char *copy = memcpy(cli_keep(cli_allocate(record->size + 1, 1)), record->bytes, record->size);
    for (size_t at = 0; at < record->size; at += strlen(copy + at) + 1)
        run_words_add(&words, copy + at);
    return words;
}

json_t *run_record_json(const struct run_record *record) {
    json_t *value = json_loadb(record->bytes, record->size, 0, NULL);
    return cli_json_keep(value ? value : json_object());
}
