/* The log, mostly while its output is blocked. Each test has a process of its own. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/spool.h"
#include "support/job.h"
#include "support/test.h"

/* More than the spool and its thread's batch can hold, at 16 bytes a line or more. */
enum { FLOOD = 2 * BASE_SPOOL_BYTES / 16 };

static FILE *reader;
static int filler; /* bytes */

/* The log goes to stderr's descriptor. CHECK's complaints follow the stream, which is moved. */
static void block_stderr(void) {
    int ends[2];
    stderr = fdopen(dup(STDERR_FILENO), "w");
    CHECK(stderr && setvbuf(stderr, NULL, _IONBF, 0) == 0 && pipe(ends) == 0);
    filler = fcntl(ends[1], F_SETPIPE_SZ, 1);
    CHECK(filler > 0 && dprintf(ends[1], "%*s", filler, "") == filler);
    CHECK(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO && close(ends[1]) == 0);
    reader = fdopen(ends[0], "r");
    CHECK(reader);
}

/* What follows the level in the next line. */
static const char *read_message(void) {
    static char line[BASE_MESSAGE_MAX];
    for (; filler; filler--)
        CHECK(fgetc(reader) == ' ');
    CHECK(fgets(line, sizeof line, reader) && strstr(line, ": "));
    return strstr(line, ": ") + 2;
}

static void await_exit(pid_t child, int wanted) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == wanted);
}

static void flood(void) {
    block_stderr();
    CHECK(base_log_start() == OK);
    for (int number = 0; number < FLOOD; number++)
        base_warn("%d", number);
    long gaps = 0;
    long next = 0;
    while (next < FLOOD) {
        const char *message = read_message();
        long number = strtol(message, NULL, 10);
        if (strstr(message, "lines of the log were dropped")) {
            gaps++;
            next += number;
        } else {
            CHECK(number == next);
            next++;
        }
    }
    CHECK(next == FLOOD && gaps > 0);
    base_warn("the end");
    CHECK(strcmp(read_message(), "the end\n") == 0);
}

static bool last_is(const char *text) {
    return strcmp(base_last_error(), text) == 0;
}

static void warn_after_an_error(void) {
    int64_t began = base_now();
    base_error("the cause");
    base_nonblocking_begin();
    base_warn("a cable is out");
    base_nonblocking_end();
    while (last_is("the cause") && base_now() - began < 60 * SECOND)
        base_sleep(10 * MILLISECOND);
    CHECK(last_is("a cable is out") && base_now() - began >= 2 * SECOND);

    base_error("another cause");
    base_warn("a later call's");
    CHECK(last_is("a later call's"));
}

static void fork_while_blocked(void) {
    char text[BASE_TEXT_MAX] = "";
    int ends[2];
    block_stderr();
    CHECK(base_log_start() == OK && pipe(ends) == 0);
    base_nonblocking_begin();
    base_warn("the parent's");
    base_nonblocking_end();
    pid_t child = fork();
    if (child == 0) {
        CHECK(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
        base_fatal("the child's");
    }
    await_exit(child, EXIT_FAILURE);
    CHECK(read(ends[0], text, sizeof text - 1) > 0);
    CHECK(strstr(text, "the child's") && !strstr(text, "the parent's"));
    CHECK(strcmp(read_message(), "the parent's\n") == 0);
}

/* The pipe drains only once the child is on its way out. */
static void end_with_a_line_queued(bool fatal) {
    int queued[2];
    char byte = 0;
    block_stderr();
    CHECK(pipe(queued) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(base_log_start() == OK);
        base_nonblocking_begin();
        if (fatal)
            base_fatal("last words");
        else
            base_warn("last words");
        CHECK(write(queued[1], &byte, 1) == 1);
        if (fatal)
            pause();
        exit(EXIT_SUCCESS);
    }
    CHECK(close(STDERR_FILENO) == 0 && read(queued[0], &byte, 1) == 1);
    base_sleep(100 * MILLISECOND);
    CHECK(strcmp(read_message(), "last words\n") == 0);
    await_exit(child, fatal ? EXIT_FAILURE : EXIT_SUCCESS);
}

static void end_by_exit(void) {
    end_with_a_line_queued(false);
}

static void end_by_fatal_error(void) {
    end_with_a_line_queued(true);
}

static void never_drain(void) {
    block_stderr();
    CHECK(base_log_start() == OK);
    job_expect_exit(EXIT_FAILURE);
    base_fatal("nobody reads this");
    JOB_FAIL("base_fatal has returned to a thread that may block");
}

static void call(int rank, void *body) {
    (void)rank;
    (*(void (**)(void))body)();
}

static void in_a_process(void **body) {
    job_run(1, call, *body);
}

#define TEST(title, body)                                                                          \
    {                                                                                              \
        .name = #title, .test_func = in_a_process, .initial_state = &(void (*)(void)) {            \
            body                                                                                   \
        }                                                                                          \
    }

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(lines_keep_their_order_and_drops_are_counted, flood),
        TEST(a_warning_from_the_background_leaves_time_to_read_an_error, warn_after_an_error),
        TEST(a_forked_child_writes_its_own_lines_only, fork_while_blocked),
        TEST(exit_waits_for_queued_lines, end_by_exit),
        TEST(a_fatal_error_waits_for_queued_lines, end_by_fatal_error),
        TEST(a_fatal_error_ends_a_process_whose_stderr_never_drains, never_drain),
    };
    return RUN_TESTS(tests, argc, argv);
}
