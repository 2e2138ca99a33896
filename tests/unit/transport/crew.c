/* The crew, on jobs that say who has done them and that can hold a thread up. */
#include "transport/tcp/crew.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "support/test.h"

#define HANG_GUARD (60 * SECOND)
#define AWAIT(condition)                                                                           \
    for (int64_t deadline = base_now() + HANG_GUARD; !(condition); base_sleep(100 * MICROSECOND))  \
    assert_true(base_now() < deadline)

struct task {
    struct crew_job *job;
    atomic_uint sends, parts; /* that were made; that a send is still to make */
    atomic_uint receives_by_pumps, inside;
    struct transport_thread *load;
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
    task->receives_by_pumps += !is_owner;
    task->inside--;
    return arrived;
}

static void add(struct task *task, uint32_t worker, int fd) {
    static const struct crew_duties duties = {send_part, receive};
    assert_non_null(task->job = crew_add(worker, fd, &duties, task, &task->load));
}

static void work_as_owner(void) {
    transport_pumps_send(base_now());
    transport_pumps_receive(base_now());
}

static bool is_left_alone(struct task *task, bool owner_works) {
    uint32_t before = task->receives_by_pumps;
    for (int i = 0; i < 50; i++, base_sleep(MILLISECOND))
        if (owner_works)
            work_as_owner();
    return task->receives_by_pumps == before;
}

/* Keeps the task's pump awake. */
static void stir(struct task *task) {
    task->has_arrival = true;
    transport_pumps_receive(base_now());
}

static void a_send_goes_on_until_it_has_finished_though_its_pump_is_held_up(void **state) {
    (void)state;
    struct task obstacle = {.holds_up = true}, task = {.parts = 3};
    add(&obstacle, 1, -1);
    AWAIT((stir(&obstacle), obstacle.inside));
    add(&task, 1, -1);
    crew_ask_to_send(task.job);
    AWAIT((work_as_owner(), !task.parts));
    work_as_owner();
    assert_int_equal(task.sends, 3);
    obstacle.holds_up = false;
    crew_remove(obstacle.job);
    crew_remove(task.job);
}

static void a_pump_stands_in_for_an_owner_that_is_held_up(void **state) {
    (void)state;
    struct task own = {0}, pumps = {.holds_up = true};
    add(&own, 0, -1);
    add(&pumps, 1, -1);
    AWAIT((stir(&pumps), pumps.inside));
    base_sleep(MILLISECOND);
    turns = 0;
    crew_ask_to_send(own.job);
    pumps.holds_up = false;
    AWAIT(own.sends && turns);
    crew_remove(own.job);
    crew_remove(pumps.job);
}

static void an_idle_pump_sleeps_until_a_put_comes_to_one_of_its_sockets(void **state) {
    (void)state;
    int fd = eventfd(0, 0);
    struct task task = {0};
    add(&task, 2, fd);
    AWAIT(is_left_alone(&task, false));
    assert_int_equal(eventfd_write(fd, 1), 0);
    /* A pump that has only lost its core would seem asleep too, and take the arrival itself. */
    uint32_t before = task.receives_by_pumps;
    AWAIT((stir(&task), task.receives_by_pumps != before));
    crew_remove(task.job);
    close(fd);
}

static void a_pump_whose_socket_is_full_is_left_to_sleep(void **state) {
    (void)state;
    struct task task = {.is_full = true};
    add(&task, 1, -1);
    task.load->unsent += 1 << 20;
    crew_ask_to_send(task.job);
    AWAIT((work_as_owner(), task.receives_by_pumps));
    AWAIT(is_left_alone(&task, true));
    crew_remove(task.job);
    task.load->unsent = 0;
}

static void one_thread_at_a_time_does_a_job_and_none_once_it_is_removed(void **state) {
    (void)state;
    static struct task tasks[300];
    for (uint32_t i = 0; i < COUNT_OF(tasks); i++) {
        add(&tasks[i], i % 3, -1);
        for (uint32_t sends = 1; sends <= 20; sends++) {
            crew_ask_to_send(tasks[i].job);
            AWAIT((work_as_owner(), tasks[i].sends == sends));
        }
        crew_remove(tasks[i].job);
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
        cmocka_unit_test(a_send_goes_on_until_it_has_finished_though_its_pump_is_held_up),
        cmocka_unit_test(a_pump_stands_in_for_an_owner_that_is_held_up),
        cmocka_unit_test(an_idle_pump_sleeps_until_a_put_comes_to_one_of_its_sockets),
        cmocka_unit_test(a_pump_whose_socket_is_full_is_left_to_sleep),
        cmocka_unit_test(one_thread_at_a_time_does_a_job_and_none_once_it_is_removed),
    };
    is_owner = true;
    transport_pumps_start(count_turn);
    int failed = RUN_TESTS(tests, argc, argv);
    transport_pumps_stop();
    return failed;
}
