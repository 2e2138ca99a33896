/* A rank's output. Lines go whole, so that those of several ranks do not mix; but a progress bar
 * has no end of line for minutes. */
#include "agent/job_parts.h"

enum { LINE_BYTES_MAX = 1 << 20 }; /* a longer line goes in pieces */
#define LONGEST_HOLD (200 * MILLISECOND)

static void take_mark(struct job_output *output, struct channel *channel) {
    const size_t size = strlen(JOB_RUNNING_MARK);
    uint8_t *front = queue_front(&output->held);
    uint8_t *mark = memmem(front, queue_length(&output->held), JOB_RUNNING_MARK, size);
    if (!mark)
        return;
    memmove(front + size, front, (size_t)(mark - front));
    queue_drop(&output->held, size);
    output->awaits_mark = false;
    channel_send(channel, CHANNEL_RUNNING, output->rank, NULL, 0);
}

bool job_output_read(struct job_output *output, struct channel *channel) {
    bool more = channel_read_into(&output->fd, &output->held);
    if (more && output->awaits_mark)
        take_mark(output, channel);
    return more;
}

static void send_front(struct job_output *output, struct channel *channel, size_t size) {
    const uint8_t *front = queue_front(&output->held);
    channel_send(channel, output->kind, output->rank, front, size);
    output->is_open = front[size - 1] != '\n';
    output->held_since = 0;
    queue_drop(&output->held, size);
}

static bool is_overdue(const struct job_output *output, enum job_flush flush) {
    if (flush == JOB_FLUSH_NONE || base_now() < output->held_since + LONGEST_HOLD)
        return false;
    return flush == JOB_FLUSH_ALL || output->is_open ||
           memchr(queue_front(&output->held), '\r', queue_length(&output->held));
}

void job_output_send(struct job_output *output, struct channel *channel, enum job_flush flush) {
    struct queue *held = &output->held;
    if (!queue_length(held) || (output->awaits_mark && queue_length(held) < LINE_BYTES_MAX))
        return;
    const uint8_t *newline = memrchr(queue_front(held), '\n', queue_length(held));
    if (newline)
        send_front(output, channel, (size_t)(newline + 1 - queue_front(held)));
    if (!queue_length(held))
        return;
    if (!output->held_since)
        output->held_since = base_now();
    if (queue_length(held) >= LINE_BYTES_MAX || is_overdue(output, flush))
        send_front(output, channel, queue_length(held));
}

void job_output_finish(struct job_output *output, struct channel *channel) {
    struct queue *held = &output->held;
    if (queue_length(held) ? held->bytes[held->end - 1] != '\n' : output->is_open)
        channel_append(held, "\n", 1);
    if (queue_length(held))
        send_front(output, channel, queue_length(held));
}
