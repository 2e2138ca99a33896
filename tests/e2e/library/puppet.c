/* A process that knows only NCCL's interface, and does as it is told: a line in, a line out.
 * Usage: cluster_puppet [SOCKET]; with no Unix socket to call, it obeys stdin.
 *
 * An answer is a result code, the monotonic time in seconds, and some text. A wrong result ends the
 * process. C is one of its communicators, from 0 to 3.
 *
 *   id FILE                   writes a fresh id there
 *   init C FILE RANK SIZE     waits for that id; the text is the seconds that init itself took
 *   split C PARENT COLOUR
 *   destroy C
 *   all C                     every operation, at sizes that reach each algorithm
 *   call C OP COUNT ROOT N    one operation on COUNT words, N times
 *   churn C COUNT             operations in turn on changing data, on a GPU from a graph, until all
 *                             ranks have had `stop`; the text is the rounds, and the longest one
 *   churn-norm C ROWS         likewise, the fused RMSNorm on bf16; the text goes on with the bytes
 *                             that it sent, before packing and after
 *   until-error C COUNT       all-reduces until one fails; the text is why
 *   abort C                   aborts from another thread while an all-reduce waits; the text is
 *                             the seconds until both have returned
 *   abandon C KIND ROUNDS     see support/abandon.h; the text is what the process held
 *   exchange C PEER           sends a word to that rank, and receives one; the text is any error
 *   spread C TEXT             broadcasts a mebibyte from rank 0, which is that text over and over
 *   async C                   the code is ncclCommGetAsyncError's
 *   set NAME VALUE            a setting, before the first init
 *   config NET CLASS VERSION  netName, or -, trafficClass, and version, or 0, for later inits
 *   isolate                   leaves the node's network for an empty one, as in a container
 *   cover PATH FILE           has that file stand in for the path, for this process alone
 *   shell COMMAND             the text is what it prints
 *   close-output              closes stdout and stderr
 *   block-stderr              makes stderr a full pipe that nobody reads
 *   drain-stderr              empties that pipe; the text is the next line that comes through it
 *   stop, exit                have no answer */
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/abandon.h"
#include "support/call.h"
#include "support/number.h"

enum { COMMS_MAX = 4, TEXT_MAX = 1 << 16 };

static struct rank comms[COMMS_MAX];
static int answers = STDOUT_FILENO;
static char text[TEXT_MAX];

static char *take_word(char **words) {
    CHECK(*words);
    return strsep(words, " ");
}

static int take_number(char **words) {
    return (int)strtol(take_word(words), NULL, 10);
}

static struct rank *take_comm(char **words) {
    int index = take_number(words);
    CHECK(index >= 0 && index < COMMS_MAX);
    return &comms[index];
}

static double seconds(int64_t time) {
    return (double)time / SECOND;
}

static ncclResult_t write_id(char *path) {
    ncclUniqueId id;
    char draft[PATH_MAX];
    ncclResult_t outcome = ncclGetUniqueId(&id);
    base_format(draft, sizeof draft, "%s.draft", path);
    FILE *file = fopen(draft, "we");
    CHECK(file && fwrite(&id, sizeof id, 1, file) == 1 && !fclose(file) && !rename(draft, path));
    return outcome;
}

static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;

static ncclResult_t set_config(char *words) {
    static char net_name[16];
    base_format(net_name, sizeof net_name, "%s", take_word(&words));
    config.netName = net_name[0] == '-' ? NULL : net_name;
    config.trafficClass = take_number(&words);
    unsigned version = (unsigned)take_number(&words);
    config.version = version ? version : config.version;
    return ncclSuccess;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): every order has this type */
static ncclResult_t isolate(char *words) {
    (void)words;
    CHECK(unshare(CLONE_NEWNET) == 0);
    base_format(text, sizeof text, "%d", (int)getpid());
    return ncclSuccess;
}

static ncclResult_t cover(char *words) {
    const char *path = take_word(&words);
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mount(take_word(&words), path, NULL, MS_BIND, NULL) == 0);
    return ncclSuccess;
}

static ncclResult_t init(char *words) {
    ncclUniqueId id;
    struct rank *self = take_comm(&words);
    const char *path = take_word(&words);
    self->rank = take_number(&words);
    self->size = take_number(&words);
    self->stream = device_stream();
    for (int64_t deadline = base_now() + 60 * SECOND; access(path, R_OK); base_sleep(MILLISECOND))
        CHECK(base_now() < deadline);
    FILE *file = fopen(path, "re");
    CHECK(file && fread(&id, sizeof id, 1, file) == 1 && !fclose(file));
    int64_t start = base_now();
    ncclResult_t outcome = ncclCommInitRankConfig(&self->comm, self->size, id, self->rank, &config);
    base_format(text, sizeof text, "%.3f", seconds(base_now() - start));
    return outcome;
}

static ncclResult_t split(char *words) {
    struct rank *self = take_comm(&words);
    const struct rank *parent = take_comm(&words);
    NCCL(ncclCommSplit(parent->comm, take_number(&words), parent->rank, &self->comm, NULL));
    NCCL(ncclCommCount(self->comm, &self->size));
    self->stream = device_stream();
    return ncclCommUserRank(self->comm, &self->rank);
}

static ncclResult_t destroy(char *words) {
    return ncclCommDestroy(take_comm(&words)->comm);
}

static ncclResult_t all(char *words) {
    call_try_all(take_comm(&words));
    return ncclSuccess;
}

static ncclResult_t repeat_call(char *words) {
    const struct rank *self = take_comm(&words);
    struct call call = {.operation = (enum call_operation)take_number(&words), .type = ncclInt32};
    call.count = (size_t)take_number(&words);
    call.root = take_number(&words);
    call_open(&call, self);
    for (int left = take_number(&words); left > 0; left--) {
        call_fill(&call);
        call_issue(&call, self->stream);
        call_check(&call);
    }
    call_close(&call);
    return ncclSuccess;
}

/* The ranks have to stop in the same round. */
static bool all_are_told_to_stop(const struct rank *self, int32_t *vote) {
    int32_t told = poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) > 0;
    device_put(vote, &told, sizeof told, self->stream);
    NCCL(ncclAllReduce(vote, vote, 1, ncclInt32, ncclMin, self->comm, self->stream));
    device_get(&told, vote, sizeof told, self->stream);
    return told;
}

static void issue_all(const struct call *calls) {
    for (int i = 0; i < CALL_OPERATIONS; i++)
        call_issue(&calls[i], calls[i].self->stream);
}

static void run_round(struct call *calls, struct device_graph graph) {
    for (int i = 0; i < CALL_OPERATIONS; i++)
        call_fill(&calls[i]);
    if (device_is_gpu())
        device_replay(graph, calls->self->stream);
    else
        issue_all(calls);
    for (int i = 0; i < CALL_OPERATIONS; i++)
        call_check(&calls[i]);
}

static ncclResult_t churn(char *words) {
    const struct rank *self = take_comm(&words);
    size_t count = (size_t)take_number(&words);
    int32_t *vote = device_allocate(sizeof *vote);
    struct call calls[CALL_OPERATIONS];
    struct device_graph graph = {0};
    for (int i = 0; i < CALL_OPERATIONS; i++) {
        /* Every other one is small, so that both kinds of ring are in use. */
        calls[i] = (struct call){(enum call_operation)i, ncclInt32, ncclSum,
                                 .count = i % 3 == 1 ? count % 1000 + 1 : count,
                                 .root = i == SHIFT ? self->size / 2 : i % self->size};
        call_open(&calls[i], self);
    }
    if (device_is_gpu()) {
        device_capture(self->stream);
        issue_all(calls);
        graph = device_end_capture(self->stream);
    }
    int64_t longest = 0;
    unsigned rounds = 0;
    for (bool last = false; !last; rounds++) {
        int64_t start = base_now();
        run_round(calls, graph);
        last = all_are_told_to_stop(self, vote);
        longest = rounds ? MAX(longest, base_now() - start) : 0;
    }
    if (device_is_gpu())
        device_forget(graph);
    for (int i = 0; i < CALL_OPERATIONS; i++)
        call_close(&calls[i]);
    base_format(text, sizeof text, "%u %.4f", rounds, seconds(longest));
    return ncclMemFree(vote);
}

enum { WIDTH = 1024, NORM_PERIOD = 61 };

/* Sixteenths up to 2, so that sums over a few ranks are exact. Rank `size` is the residual's. */
static double term_of(int rank, size_t place) {
    return (double)((int)(place * (size_t)(2 * rank + 3) % NORM_PERIOD) - 30) / 16;
}

/* Each row repeats one period, turned by an amount that depends on the row and the round. */
static size_t place_of(size_t index, unsigned round) {
    return (index % WIDTH + index / WIDTH + round) % NORM_PERIOD;
}

static void put_terms(const struct rank *self, int rank, unsigned round, uint16_t *to,
                      uint16_t *stage, size_t count) {
    uint16_t period[NORM_PERIOD];
    for (size_t place = 0; place < NORM_PERIOD; place++)
        number_write(ncclBfloat16, &period[place], term_of(rank, place));
    for (size_t i = 0; i < count; i++)
        stage[i] = period[place_of(i, round)];
    device_put(to, stage, count * sizeof *stage, self->stream);
}

static void check_norm(const struct rank *self, unsigned round, const uint16_t *outputs,
                       const uint16_t *residuals, size_t count) {
    double sums[NORM_PERIOD] = {0};
    for (size_t place = 0; place < NORM_PERIOD; place++)
        for (int rank = 0; rank <= self->size; rank++)
            sums[place] += term_of(rank, place);
    for (size_t row = 0; row < count; row += WIDTH) {
        double squares = 0;
        for (size_t i = row; i < row + WIDTH; i++)
            squares += sums[place_of(i, round)] * sums[place_of(i, round)];
        for (size_t i = row; i < row + WIDTH; i++) {
            double sum = sums[place_of(i, round)];
            double wanted = sum / sqrt(squares / WIDTH) * term_of(0, place_of(i - row, 0));
            CHECK(number_read(ncclBfloat16, &residuals[i]) == sum);
            CHECK(fabs(number_read(ncclBfloat16, &outputs[i]) - wanted) <= fabs(wanted) / 128);
        }
    }
}

static ncclResult_t churn_norm(char *words) {
    const struct rank *self = take_comm(&words);
    size_t rows = (size_t)take_number(&words);
    size_t count = rows * WIDTH;
    int32_t *vote = device_allocate(sizeof *vote);
    /* The sums, the residuals, and the weights. */
    uint16_t *buffers = device_allocate((2 * count + WIDTH) * sizeof *buffers);
    uint16_t *stage = calloc(2 * count, sizeof *stage);
    int64_t longest = 0;
    unsigned rounds = 0;
    uint64_t payload[2];
    uint64_t wire[2];
    CHECK(stage);
    NCCL(braidCommGetTraffic(self->comm, &payload[0], &wire[0]));
    put_terms(self, 0, 0, buffers + 2 * count, stage, WIDTH);
    for (bool last = false; !last; rounds++) {
        int64_t start = base_now();
        put_terms(self, self->rank, rounds, buffers, stage, count);
        put_terms(self, self->size, rounds, buffers + count, stage, count);
        NCCL(braidAllReduceRmsNorm(buffers, buffers, buffers + count, buffers + 2 * count, rows,
                                   WIDTH, 0, ncclBfloat16, self->comm, self->stream));
        device_get(stage, buffers, 2 * count * sizeof *stage, self->stream);
        check_norm(self, rounds, stage, stage + count, count);
        last = all_are_told_to_stop(self, vote);
        longest = MAX(longest, base_now() - start);
    }
    NCCL(braidCommGetTraffic(self->comm, &payload[1], &wire[1]));
    base_format(text, sizeof text, "%u %.4f %ju %ju", rounds, seconds(longest),
                (uintmax_t)(payload[1] - payload[0]), (uintmax_t)(wire[1] - wire[0]));
    free(stage);
    NCCL(ncclMemFree(buffers));
    return ncclMemFree(vote);
}

static ncclResult_t until_error(char *words) {
    const struct rank *self = take_comm(&words);
    size_t count = (size_t)take_number(&words);
    int32_t *buffer = device_allocate(count * sizeof *buffer);
    ncclResult_t outcome = ncclSuccess;
    while (outcome == ncclSuccess) {
        outcome =
            ncclAllReduce(buffer, buffer, count, ncclInt32, ncclMax, self->comm, self->stream);
        while (outcome == ncclSuccess && device_query(self->stream) == DEVICE_BUSY)
            NCCL(ncclCommGetAsyncError(self->comm, &outcome));
    }
    return outcome;
}

static ncclResult_t async_error(char *words) {
    ncclResult_t outcome;
    NCCL(ncclCommGetAsyncError(take_comm(&words)->comm, &outcome));
    return outcome;
}

static ncclResult_t exchange(char *words) {
    const struct rank *self = take_comm(&words);
    int32_t peer = take_number(&words);
    int32_t *buffer = device_allocate(2 * sizeof *buffer);
    int32_t word = self->rank;
    device_put(buffer, &word, sizeof word, self->stream);
    NCCL(ncclGroupStart());
    NCCL(ncclSend(buffer, 1, ncclInt32, peer, self->comm, self->stream));
    NCCL(ncclRecv(buffer + 1, 1, ncclInt32, peer, self->comm, self->stream));
    ncclResult_t outcome = ncclGroupEnd();
    while (outcome == ncclSuccess && device_query(self->stream) == DEVICE_BUSY)
        NCCL(ncclCommGetAsyncError(self->comm, &outcome));
    if (outcome != ncclSuccess)
        return outcome;
    device_get(&word, buffer + 1, sizeof word, self->stream);
    CHECK(word == peer);
    return ncclMemFree(buffer);
}

static ncclResult_t spread(char *words) {
    static char bytes[2][1 << 20];
    const struct rank *self = take_comm(&words);
    size_t size = sizeof bytes[0];
    size_t length = strlen(words);
    char *buffer = device_allocate(size);
    for (size_t i = 0; i < size; i++)
        bytes[0][i] = words[i % length];
    memset(bytes[1], 0, size);
    device_put(buffer, bytes[self->rank != 0], size, self->stream);
    NCCL(ncclBroadcast(buffer, buffer, size, ncclInt8, 0, self->comm, self->stream));
    device_get(bytes[1], buffer, size, self->stream);
    CHECK(memcmp(bytes[0], bytes[1], size) == 0);
    return ncclMemFree(buffer);
}

static int64_t aborted_at;

static void *abort_soon(void *comm) {
    base_sleep(200 * MILLISECOND);
    aborted_at = base_now();
    NCCL(ncclCommAbort(comm));
    return NULL;
}

static ncclResult_t abort_a_waiter(char *words) {
    const struct rank *self = take_comm(&words);
    int32_t *word = device_allocate(sizeof *word);
    pthread_t thread;
    /* Held in a group, the call keeps the communicator alive however late this thread runs. */
    NCCL(ncclGroupStart());
    NCCL(ncclAllReduce(word, word, 1, ncclInt32, ncclMax, self->comm, self->stream));
    CHECK(pthread_create(&thread, NULL, abort_soon, self->comm) == 0);
    CHECK(ncclGroupEnd() == ncclInvalidUsage || device_is_gpu());
    device_wait(self->stream);
    CHECK(pthread_join(thread, NULL) == 0);
    base_format(text, sizeof text, "%.5f", seconds(base_now() - aborted_at));
    return ncclMemFree(word);
}

static ncclResult_t abandon(char *words) {
    const struct rank *self = take_comm(&words);
    enum abandon_kind kind = (enum abandon_kind)take_number(&words);
    abandon_often(self, kind, take_number(&words), text, sizeof text);
    return ncclSuccess;
}

static ncclResult_t shell(char *command) {
    FILE *output = popen(command, "re"); // NOLINT(cert-env33-c)
    CHECK(output);
    text[fread(text, 1, sizeof text - 1, output)] = '\0';
    CHECK(pclose(output) == 0);
    return ncclSuccess;
}

static ncclResult_t set(char *words) {
    const char *name = take_word(&words);
    CHECK(setenv(name, take_word(&words), true) == 0);
    return ncclSuccess;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): every order has this type */
static ncclResult_t close_output(char *words) {
    (void)words;
    CHECK(close(STDOUT_FILENO) == 0 && close(STDERR_FILENO) == 0);
    return ncclSuccess;
}

static FILE *stderr_pipe;
static size_t stderr_filler; /* bytes */

/* NOLINTNEXTLINE(readability-non-const-parameter): every order has this type */
static ncclResult_t block_stderr(char *words) {
    int ends[2];
    (void)words;
    CHECK(pipe2(ends, O_CLOEXEC) == 0);
    int capacity = fcntl(ends[1], F_SETPIPE_SZ, 1);
    CHECK(capacity > 0 && (size_t)capacity <= sizeof text);
    stderr_filler = (size_t)capacity;
    CHECK(write(ends[1], text, stderr_filler) == capacity);
    CHECK(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO && close(ends[1]) == 0);
    stderr_pipe = fdopen(ends[0], "r");
    CHECK(stderr_pipe);
    return ncclSuccess;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): every order has this type */
static ncclResult_t drain_stderr(char *words) {
    (void)words;
    CHECK(stderr_pipe && fread(text, 1, stderr_filler, stderr_pipe) == stderr_filler);
    CHECK(fgets(text, sizeof text, stderr_pipe));
    return ncclSuccess;
}

static void obey(char *line) {
    static const struct {
        const char *name;
        ncclResult_t (*run)(char *words);
    } orders[] = {{"id", write_id},
                  {"init", init},
                  {"split", split},
                  {"destroy", destroy},
                  {"all", all},
                  {"abandon", abandon},
                  {"shell", shell},
                  {"async", async_error},
                  {"exchange", exchange},
                  {"spread", spread},
                  {"set", set},
                  {"config", set_config},
                  {"isolate", isolate},
                  {"cover", cover},
                  {"call", repeat_call},
                  {"churn", churn},
                  {"until-error", until_error},
                  {"churn-norm", churn_norm},
                  {"close-output", close_output},
                  {"block-stderr", block_stderr},
                  {"drain-stderr", drain_stderr},
                  {"abort", abort_a_waiter}};
    const char *name = take_word(&line);
    size_t i = 0;
    while (i < COUNT_OF(orders) && strcmp(orders[i].name, name) != 0)
        i++;
    if (i == COUNT_OF(orders))
        JOB_FAIL("there is no order '%s'", name);
    text[0] = '\0';
    ncclResult_t outcome = orders[i].run(line);
    if (outcome != ncclSuccess)
        base_format(text, sizeof text, "%s", ncclGetLastError(NULL));
    for (char *at = text; (at = strchr(at, '\n'));)
        *at = ' ';
    CHECK(dprintf(answers, "%d %.4f %s\n", outcome, seconds(base_now()), text) > 0);
}

static void call_master(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    base_format(address.sun_path, sizeof address.sun_path, "%s", path);
    answers = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(connect(answers, (struct sockaddr *)&address, sizeof address) == 0);
    CHECK(dup2(answers, STDIN_FILENO) == STDIN_FILENO);
}

int main(int argc, char **argv) {
    char line[PATH_MAX];
    if (argc > 1)
        call_master(argv[1]);
    device_start();
    /* So that a `stop` which is not yet due stays where poll sees it. */
    CHECK(setvbuf(stdin, NULL, _IONBF, 0) == 0);
    while (fgets(line, sizeof line, stdin) && strcmp(line, "exit\n") != 0) {
        line[strcspn(line, "\n")] = '\0';
        if (strcmp(line, "stop") != 0)
            obey(line);
    }
    return 0;
}
