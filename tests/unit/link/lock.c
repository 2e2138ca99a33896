/* The rules of the links' lock, which builds with the tests assert. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link/state.h"
#include "support/test.h"

static void expect_abort(void (*misuse)(void)) {
    int status;
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        alarm(60); /* without the assertion, a second link_lock would hang */
        misuse();
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status));
    assert_int_equal(WTERMSIG(status), SIGABRT);
}

static void lock_twice(void) {
    link_lock();
    link_lock();
}

static void take_the_mesh(void) {
    (void)link_locked_mesh();
}

static void misuse_is_caught(void **state) {
    (void)state;
    expect_abort(lock_twice);
    expect_abort(link_unlock);
    expect_abort(take_the_mesh);
}

static void *look_from_another_thread(void *holds) {
    *(bool *)holds = link_lock_is_held() || link_try_lock();
    return NULL;
}

static void only_the_holder_holds_it_and_it_must_not_block(void **state) {
    (void)state;
    pthread_t thread;
    bool other_holds = true;
    link_lock();
    assert_true(link_lock_is_held());
    assert_false(base_may_block());
    assert_int_equal(pthread_create(&thread, NULL, look_from_another_thread, &other_holds), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_false(other_holds);
    link_unlock();
    assert_false(link_lock_is_held());
    assert_true(base_may_block());
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misuse_is_caught),
        cmocka_unit_test(only_the_holder_holds_it_and_it_must_not_block),
    };
    return RUN_TESTS(tests, argc, argv);
}
