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

enum { UNSEEN, SEEN_FREE, SEEN_HELD };
static atomic_int seen_by_handler;

static void look_from_a_handler(int number) {
    (void)number;
    seen_by_handler = link_lock_is_held() ? SEEN_HELD : SEEN_FREE;
}

static void *lock_once(void *unused) {
    link_lock();
    link_unlock();
    return unused;
}

/* The exit handler asks this, and the mutex may become the thread's at any moment of link_lock. */
static void a_signal_inside_link_lock_finds_it_held(void **state) {
    (void)state;
    pthread_t thread;
    const struct sigaction action = {.sa_handler = look_from_a_handler};
    assert_int_equal(sigaction(SIGUSR1, &action, NULL), 0);
    link_lock();
    assert_int_equal(pthread_create(&thread, NULL, lock_once, NULL), 0);
    while (!link_lock_is_wanted())
        base_sleep(MILLISECOND);
    assert_int_equal(pthread_kill(thread, SIGUSR1), 0);
    /* ThreadSanitizer puts the handler off until the thread has the mutex. */
    for (int64_t until = base_now() + SECOND; seen_by_handler == UNSEEN && base_now() < until;)
        base_sleep(MILLISECOND);
    link_unlock();
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_int_equal(seen_by_handler, SEEN_HELD);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misuse_is_caught),
        cmocka_unit_test(only_the_holder_holds_it_and_it_must_not_block),
        cmocka_unit_test(a_signal_inside_link_lock_finds_it_held),
    };
    return RUN_TESTS(tests, argc, argv);
}
