/* Paths between two processes, one of which is killed. */
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/job.h"
#include "unit/transport/cable.h"

enum { MESSAGES = 2000 };

static void exchange(struct cable *cable, int side) {
    struct cable_end *end = &cable->ends[side];
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    if (end->peer->socket >= 0)
        close(end->peer->socket);
    cable_open(cable, side);
    cable_connect(cable, side);
    while (!end->peer->connected) {
        CHECK(base_now() < deadline);
        base_sleep(MILLISECOND);
    }
    while (end->arrived < MESSAGES || end->peer->arrived < MESSAGES) {
        while (end->sent < MESSAGES &&
               (end->sent % 3 ? cable_try_put(end, end->sent)
                              : cable_try_ctrl_msg(end, 1 + end->sent % TRANSPORT_CTRL_MSG_MAX))) {
        }
        cable_turn(end);
        assert_string_equal(end->path->fault, "");
        CHECK(base_now() < deadline);
    }
}

/* In a process of its own, since an open RDMA device does not survive a fork. */
static void outlive_the_peer(int rank, void *kind) {
    (void)rank;
    /* A failed assertion would otherwise go on to the next test in this process. */
    CHECK(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0);
    struct cable *cable = cable_lay(kind);
    pid_t victim = fork();
    CHECK(victim >= 0);
    if (!victim) {
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        exchange(cable, 1);
        for (;;)
            cable_turn(&cable->ends[1]);
    }
    int status;
    exchange(cable, 0);
    CHECK(kill(victim, SIGKILL) == 0 && waitpid(victim, &status, 0) == victim);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    cable_await_fault(&cable->ends[0], true,
                      kind == &cable_verbs ? "retry counter exceeded"
                      : kind == &cable_shm ? "process has ended"
                                           : "");
    cable_close(&cable->ends[0]);
}

static void a_killed_peer_breaks_shared_memory(void **state) {
    (void)state;
    job_run(1, outlive_the_peer, (void *)&cable_shm);
}

static void a_killed_peer_breaks_tcp(void **state) {
    (void)state;
    job_run(1, outlive_the_peer, (void *)&cable_tcp);
}

static void a_killed_peer_breaks_verbs(void **state) {
    (void)state;
    cable_require(&cable_verbs);
    job_run(1, outlive_the_peer, (void *)&cable_verbs);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_killed_peer_breaks_shared_memory),
        cmocka_unit_test(a_killed_peer_breaks_tcp),
        cmocka_unit_test(a_killed_peer_breaks_verbs),
    };
    return RUN_TESTS(tests, argc, argv);
}
