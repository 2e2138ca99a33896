/* What the base does for a process whose state is unusual. Each test has a process of its own. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/signals.h"
#include "support/job.h"
#include "support/test.h"

#define PROCESS_TEST(name)                                                                         \
    static void name##_body(int rank, void *unused);                                               \
    static void name(void **state) {                                                               \
        job_run(1, name##_body, state);                                                            \
    }                                                                                              \
    static void name##_body(__attribute__((unused)) int rank, __attribute__((unused)) void *unused)

PROCESS_TEST(placeholders_act_as_closed_and_leave_a_file_that_has_replaced_one) {
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    base_stdio_hold();
    int fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    CHECK(fd > STDERR_FILENO);
    CHECK(write(STDOUT_FILENO, "", 1) < 0 && errno == EBADF);
    pid_t child = fork();
    if (!child)
        _exit(fcntl(STDIN_FILENO, F_GETFD) >= 0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(dup2(fd, STDOUT_FILENO) == STDOUT_FILENO);
    base_stdio_release(fd);
    CHECK(fcntl(STDIN_FILENO, F_GETFD) < 0 && write(STDOUT_FILENO, "", 1) == 1);
}

static int close_stdin_and_open(void) {
    close(STDIN_FILENO);
    return open("/dev/zero", O_RDONLY | O_CLOEXEC);
}

PROCESS_TEST(a_number_that_is_closed_while_a_descriptor_is_made_stays_free) {
    char byte;
    CHECK(dup2(STDERR_FILENO, STDIN_FILENO) == STDIN_FILENO);
    int fd = BASE_OPEN(close_stdin_and_open());
    CHECK(fd > STDERR_FILENO && fcntl(fd, F_GETFD) == FD_CLOEXEC && read(fd, &byte, 1) == 1);
    CHECK(fcntl(STDIN_FILENO, F_GETFD) < 0);
}

PROCESS_TEST(more_descriptors_than_the_limit_are_still_polled) {
    struct pollfd fds[4];
    int ends[2];
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        CHECK(pipe(ends) == 0);
        fds[i] = (struct pollfd){.fd = ends[0], .events = POLLIN};
    }
    CHECK(write(ends[1], "", 1) == 1);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){2, 2}) == 0);
    CHECK(base_poll(fds, COUNT_OF(fds), SECOND) == 1 && fds[3].revents && !fds[0].revents);
}

PROCESS_TEST(a_quiet_write_keeps_a_sigpipe_that_was_pending) {
    sigset_t set;
    int ends[2];
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && !sigemptyset(&set) &&
          !sigaddset(&set, SIGPIPE));
    CHECK(pthread_sigmask(SIG_BLOCK, &set, NULL) == 0);
    for (int was_pending = 0; was_pending < 2; was_pending++) {
        CHECK(base_write_quietly(ends[1], "", 1) < 0 && errno == EPIPE);
        CHECK(sigpending(&set) == 0 && sigismember(&set, SIGPIPE) == was_pending);
        CHECK(raise(SIGPIPE) == 0);
    }
}

static void *check_inheritance(void *unused) {
    sigset_t mask;
    CHECK(prctl(PR_GET_TIMERSLACK) == 50 * MICROSECOND);
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
    CHECK(sigismember(&mask, SIGTERM) && !sigismember(&mask, SIGSEGV));
    return unused;
}

PROCESS_TEST(a_thread_has_sharp_timers_and_lets_a_crash_handler_run) {
    pthread_t thread;
    CHECK(prctl(PR_SET_TIMERSLACK, 50 * MILLISECOND) == 0);
    CHECK(base_thread_start("test", check_inheritance, NULL, &thread) == OK);
    CHECK(pthread_join(thread, NULL) == 0 && prctl(PR_GET_TIMERSLACK) == 50 * MILLISECOND);
}

/* Root may enter any folder, so it turns into a user who has no entry and owns nothing. */
PROCESS_TEST(a_home_that_cannot_be_entered_is_not_the_users) {
    char home[] = "/tmp/braid-home-XXXXXX";
    char path[PATH_MAX];
    if (geteuid() == 0)
        (void)!setuid(61234);
    CHECK(mkdtemp(home) && setenv("HOME", home, true) == 0);
    base_home_path(path, sizeof path, "file");
    CHECK(strstr(path, home) && chmod(home, 0) == 0);
    base_home_path(path, sizeof path, "file");
    CHECK(rmdir(home) == 0 && (!strstr(path, home) || geteuid() == 0));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(placeholders_act_as_closed_and_leave_a_file_that_has_replaced_one),
        cmocka_unit_test(a_number_that_is_closed_while_a_descriptor_is_made_stays_free),
        cmocka_unit_test(more_descriptors_than_the_limit_are_still_polled),
        cmocka_unit_test(a_quiet_write_keeps_a_sigpipe_that_was_pending),
        cmocka_unit_test(a_thread_has_sharp_timers_and_lets_a_crash_handler_run),
        cmocka_unit_test(a_home_that_cannot_be_entered_is_not_the_users),
    };
    return RUN_TESTS(tests, argc, argv);
}
