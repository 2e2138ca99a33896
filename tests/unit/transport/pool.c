/* The pool, on jobs that say who has done them and that can hold a thread up. */
#include "transport/tcp/pool.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "support/test.h"

#define HANG_GUARD (60 * SECOND)
#define AWAIT(condition)                                                                           \
    for (int64_t deadline = base_now() + HANG_GUARD; !(condition); base_sleep(100 * MICROSECOND))  \
    assert_true(base_now() < deadline)

struct task {
    struct tcp_job *job;
    atomic_uint sends, parts; /* that were made; that a send is still to make */
    atomic_uint receives_by_workers, inside;
    _Atomic int64_t *load;
    atomic_bool is_full, holds_up, has_arrival, overlapped;
};

static _Thread_local bool is_owner;
static atomic_uint turns;

static void enter(struct task *task) {
    if (task->inside++)
        task->overlapped = true;
    while (task->holds_up && !is_owner)
        base_sleep(100 * MICROSECOND);
}

static bool send_part(void *context, bool *finished) {
    struct task *task = context;
    enter(task);
    *finished = !task->is_full && (!task->parts || !--task->parts);
    task->sends++;
    task->inside--;
    return !task->is_full;
}

static bool receive(void *context, bool *finished) {
    struct task *task = context;
    enter(task);
    *finished = true;
    bool arrived = atomic_exchange(&task->has_arrival, false);
    task->receives_by_workers += !is_owner;
    task->inside--;
    return arrived;
}

static void add(struct task *task, uint32_t worker, int fd) {
    static const struct tcp_duties duties = {send_part, receive};
    assert_non_null(task->job = tcp_pool_add(worker, fd, &duties, task, &task->load));
}

static void work_as_owner(void) {
    transport_progress_sends(base_now());
    transport_progress_receives(base_now());
}

static bool is_left_alone(struct task *task, bool owner_works) {
    uint32_t before = task->receives_by_workers;
    for (int i = 0; i < 50; i++, base_sleep(MILLISECOND))
        if (owner_works)
            work_as_owner();
    return task->receives_by_workers == before;
}

/* Keeps the task's worker awake. */
static void stir(struct task *task) {
    task->has_arrival = true;
    transport_progress_receives(base_now());
}

static void a_send_goes_on_until_it_has_finished_though_its_worker_is_held_up(void **state) {
    (void)state;
    struct task obstacle = {.holds_up = true}, task = {.parts = 3};
    add(&obstacle, 1, -1);
    AWAIT((stir(&obstacle), obstacle.inside));
    add(&task, 1, -1);
    tcp_pool_ask_to_send(task.job);
    AWAIT((work_as_owner(), !task.parts));
    work_as_owner();
    assert_int_equal(task.sends, 3);
    obstacle.holds_up = false;
    tcp_pool_remove(obstacle.job);
    tcp_pool_remove(task.job);
}

static void a_worker_stands_in_for_an_owner_that_is_held_up(void **state) {
    (void)state;
    struct task own = {0}, workers = {.holds_up = true};
    add(&own, 0, -1);
    add(&workers, 1, -1);
    AWAIT((stir(&workers), workers.inside));
    base_sleep(MILLISECOND);
    turns = 0;
    tcp_pool_ask_to_send(own.job);
    workers.holds_up = false;
    AWAIT(own.sends && turns);
    tcp_pool_remove(own.job);
    tcp_pool_remove(workers.job);
}

static void an_idle_worker_sleeps_until_a_put_comes_to_one_of_its_sockets(void **state) {
    (void)state;
    int fd = eventfd(0, 0);
    struct task task = {0};
    add(&task, 2, fd);
    AWAIT(is_left_alone(&task, false));
    assert_int_equal(eventfd_write(fd, 1), 0);
    /* A worker that has only lost its core would seem asleep too, and take the arrival itself. */
    uint32_t before = task.receives_by_workers;
    AWAIT((stir(&task), task.receives_by_workers != before));
    tcp_pool_remove(task.job);
    close(fd);
}

static void a_worker_whose_socket_is_full_is_left_to_sleep(void **state) {
    (void)state;
    struct task task = {.is_full = true};
    add(&task, 1, -1);
    *task.load += 1 << 20;
    tcp_pool_ask_to_send(task.job);
    AWAIT((work_as_owner(), task.receives_by_workers));
    AWAIT(is_left_alone(&task, true));
    tcp_pool_remove(task.job);
    *task.load = 0;
}

static void one_thread_at_a_time_does_a_job_and_none_once_it_is_removed(void **state) {
    (void)state;
    static struct task tasks[300];
    for (uint32_t i = 0; i < COUNT_OF(tasks); i++) {
        add(&tasks[i], i % 3, -1);
        for (uint32_t sends = 1; sends <= 20; sends++) {
            tcp_pool_ask_to_send(tasks[i].job);
            AWAIT((work_as_owner(), tasks[i].sends == sends));
        }
        tcp_pool_remove(tasks[i].job);
        assert_int_equal(tasks[i].inside++, 0);
    }
    for (uint32_t i = 0; i < COUNT_OF(tasks); i++)
        assert_false(tasks[i].overlapped);
}

static void count_turn(void) {
    turns++;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_send_goes_on_until_it_has_finished_though_its_worker_is_held_up),
        cmocka_unit_test(a_worker_stands_in_for_an_owner_that_is_held_up),
        cmocka_unit_test(an_idle_worker_sleeps_until_a_put_comes_to_one_of_its_sockets),
        cmocka_unit_test(a_worker_whose_socket_is_full_is_left_to_sleep),
        cmocka_unit_test(one_thread_at_a_time_does_a_job_and_none_once_it_is_removed),
    };
    is_owner = true;
    transport_start(count_turn);
    int failed = RUN_TESTS(tests, argc, argv);
    transport_stop();
    return failed;
}
