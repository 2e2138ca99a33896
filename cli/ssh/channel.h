/* The framing between the command and a node's agent, in both directions:
 *
 *     "\036braid" KIND RANK SIZE PAYLOAD "\n"
 *
 * The kind is a letter, and the rank and size are eight hexadecimal digits each. So a request or a
 * reply, whose payload is JSON, is one line of text. A rank's arguments and output are any bytes.
 * What lies outside a frame is skipped: a login script's output, or a password that sudo did not
 * read.
 *
 * Nothing here blocks. Any thread may send; one thread does the rest. */
#pragma once

#include <poll.h>

#include "base/queue.h"
#include "util/text.h"

/* Raise it when the framing, a request or a reply changes. */
enum { CHANNEL_PROTOCOL = 2 };

enum channel_kind {
    CHANNEL_REQUEST = 'Q',   /* {"do": NAME, ...}; agent/requests.h has the table */
    CHANNEL_REPLY = 'R',     /* {...}, with "error" if the request failed */
    CHANNEL_HEARTBEAT = 'H', /* both ways, while the agent has a job */
    CHANNEL_START = 'S',     /* a rank's settings, an empty word and its command; each ends in 0 */
    CHANNEL_TERMINATE = 'T', /* all ranks */
    CHANNEL_RUNNING = 'U',   /* a rank's program has started */
    CHANNEL_REPORT = 'P',    /* a service's job_report, once a second */
    CHANNEL_FAULT = 'F',     /* why the agent has ended its ranks, as text */
    CHANNEL_STDOUT = 'O',    /* a rank's output; a frame may end within a line */
    CHANNEL_STDERR = 'E',
    CHANNEL_EXIT = 'X', /* a rank's wait status */
};

struct channel_frame {
    enum channel_kind kind;
    uint32_t rank, size;
    const char *bytes; /* until the next read */
};

struct channel {
    int in, out; /* -1 once closed */
    struct queue received, unsent;
    bool garbled;
    const char *awaited; /* nothing is written until this text has come; or NULL */
};

void channel_open(struct channel *channel, int in, int out);
/* The far end then sees the end of its input. */
void channel_close_output(struct channel *channel);
void channel_close(struct channel *channel);

void channel_send(struct channel *channel, enum channel_kind kind, uint32_t rank, const void *bytes,
                  size_t size);
void channel_send_json(struct channel *channel, enum channel_kind kind, const json_t *value);
/* With no frame, for a program that is not an agent. */
void channel_send_raw(struct channel *channel, const void *bytes, size_t size);
/* How many bytes have yet to be written. */
size_t channel_backlog(struct channel *channel);

enum { CHANNEL_EVENTS = 2 };
/* What to poll for before the next transfer. */
void channel_events(struct channel *channel, struct pollfd events[CHANNEL_EVENTS]);
/* Reads once, and writes what it can. Returns whether anything came. */
bool channel_transfer(struct channel *channel);
/* Takes the next frame, if a whole one has come. */
bool channel_next(struct channel *channel, struct channel_frame *frame);

/* Reads once from a descriptor that does not block, and closes it at its end. Returns whether
 * anything came. */
bool channel_read_into(int *fd, struct queue *queue);
/* queue_push, but the command ends if there is no memory. */
void channel_append(struct queue *queue, const void *bytes, size_t size);
