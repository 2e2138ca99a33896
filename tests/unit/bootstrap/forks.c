/* Ranks that fork, as a framework's data loader does, and ranks that are killed. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "unit/bootstrap/ranks.h"

static int mappings_named(const char *words) {
    char line[1024];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, words) != NULL;
    CHECK(fclose(maps) == 0);
    return count;
}

static void await_child(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static bool others_are_asleep(void) {
    glob_t tasks;
    int awake = 0;
    CHECK(glob("/proc/self/task/*/stat", 0, NULL, &tasks) == 0);
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        char line[1024];
        awake +=
            base_read_line(line, sizeof line, "%s", tasks.gl_pathv[i]) && !strstr(line, ") S ");
    }
    globfree(&tasks);
    return awake == 1;
}

/* A sanitizer's allocator stays locked in the child if another thread was inside it. */
static pid_t fork_safely(void) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    const int looks = 5;
#else
    const int looks = 0;
#endif
    for (int calm = 0; calm < looks; calm = others_are_asleep() ? calm + 1 : 0)
        base_sleep(MILLISECOND);
    return fork();
}

static int sockets_before;

RANKS_TEST(a_child_keeps_nothing_and_disturbs_nobody, 4, OVER_BOTH) {
    ncclUniqueId pending;
    ncclComm_t other;
    int value = 0;
    NCCL(ncclGetUniqueId(&pending));
    check_sum(self->comm, self->size, self->rank);
    CHECK(descriptors_named("socket:") > sockets_before);
    CHECK(descriptors_named("memfd:braid") && mappings_named("memfd:braid"));
    pid_t child = fork_safely();
    if (!child) {
        CHECK(descriptors_named("socket:") == sockets_before);
        CHECK(!descriptors_named("memfd:braid") && !mappings_named("memfd:braid"));
        REFUSED(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL),
                ncclInvalidUsage, "was forked");
        REFUSED(ncclCommInitRank(&other, 1, pending, 0), ncclInvalidUsage, "was forked");
        NCCL(self->rank % 2 ? ncclCommAbort(self->comm) : ncclCommDestroy(self->comm));
        exit(0);
    }
    await_child(child);
    check_sum(self->comm, self->size, self->rank);
    NCCL(ncclCommInitRank(&other, 1, pending, 0));
    NCCL(ncclCommDestroy(other));
}

JOB_TEST(a_child_keeps_a_file_that_has_taken_the_number_of_a_socket, 1) {
    int ends[2];
    int number = BASE_OWN(socket(AF_UNIX, SOCK_STREAM, 0));
    CHECK(close(number) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(ends[0] == number);
    pid_t child = fork();
    if (!child)
        _exit(fcntl(number, F_GETFD) < 0);
    await_child(child);
}

static void *hold_the_lock_often(void *stop) {
    while (!*(atomic_bool *)stop)
        (void)base_last_error();
    return NULL;
}

JOB_TEST(a_child_never_finds_the_lock_held, 1) {
    pthread_t thread;
    atomic_bool stop = false;
    CHECK(pthread_create(&thread, NULL, hold_the_lock_often, &stop) == 0);
    for (int i = 0; i < 40; i++) {
        pid_t child = fork();
        if (!child)
            _exit(base_last_error()[0]);
        await_child(child);
    }
    stop = true;
    CHECK(pthread_join(thread, NULL) == 0);
}

JOB_TEST(a_launcher_may_make_the_id_and_then_fork_its_ranks, 1) {
    ncclUniqueId id;
    pid_t children[2];
    NCCL(ncclGetUniqueId(&id));
    for (int child = 0; child < 2; child++) {
        if ((children[child] = fork_safely()))
            continue;
        ncclComm_t comm;
        NCCL(ncclCommInitRank(&comm, 2, id, child));
        check_sum(comm, 2, child);
        NCCL(ncclCommDestroy(comm));
        _exit(0);
    }
    await_child(children[0]);
    await_child(children[1]);
}

/* Rank 1 forks a loader, which lives until `leash` closes, and is then killed. */
static void be_killed(ncclUniqueId id, const int leash[2]) {
    ncclComm_t comm;
    char byte;
    close(leash[1]);
    NCCL(ncclCommInitRank(&comm, 2, id, 1));
    check_sum(comm, 2, 1);
    check_sum(comm, 2, 1);
    if (!fork())
        _exit(read(leash[0], &byte, 1) != 0);
    (void)raise(SIGKILL);
}

/* A file with no link is freed with its last descriptor and mapping, however its holders end. */
static void check_memory_has_no_name(void) {
    int found = 0;
    for (int fd = 0; fd < DESCRIPTORS_MAX; fd++) {
        struct stat file;
        if (fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &file) == 0 && fd > STDERR_FILENO) {
            CHECK(file.st_nlink == 0);
            found++;
        }
    }
    CHECK(found && !mappings_named("/dev/shm") && !mappings_named("/SYSV"));
}

/* Silence would never be noticed here: only the closing of the rank's sockets can be. */
static void outlive_rank_with_loader(bool shares_memory) {
    ncclUniqueId id;
    ncclComm_t comm;
    int leash[2];
    int value = 0;
    setenv("BRAID_TIMEOUT", "1000000", true);
    setenv("NCCL_SHM_DISABLE", shares_memory ? "0" : "1", true);
    NCCL(ncclGetUniqueId(&id));
    CHECK(pipe(leash) == 0);
    pid_t victim = fork_safely();
    if (!victim)
        be_killed(id, leash);
    NCCL(ncclCommInitRank(&comm, 2, id, 0));
    check_sum(comm, 2, 0);
    if (shares_memory)
        check_memory_has_no_name();
    /* The victim may die before its part of this has left. */
    (void)ncclAllReduce(&(int){1}, &value, 1, ncclInt32, ncclSum, comm, NULL);
    CHECK(waitpid(victim, &value, 0) == victim && WTERMSIG(value) == SIGKILL);
    REFUSED(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL), ncclRemoteError,
            "rank 1");
    NCCL(ncclCommAbort(comm));
}

JOB_TEST(a_killed_rank_is_noticed_over_tcp_while_its_loader_lives, 1) {
    outlive_rank_with_loader(false);
}

JOB_TEST(a_killed_rank_is_noticed_over_shared_memory_which_has_no_name, 1) {
    outlive_rank_with_loader(true);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_child_keeps_nothing_and_disturbs_nobody),
        cmocka_unit_test(a_child_keeps_a_file_that_has_taken_the_number_of_a_socket),
        cmocka_unit_test(a_child_never_finds_the_lock_held),
        cmocka_unit_test(a_launcher_may_make_the_id_and_then_fork_its_ranks),
        cmocka_unit_test(a_killed_rank_is_noticed_over_tcp_while_its_loader_lives),
        cmocka_unit_test(a_killed_rank_is_noticed_over_shared_memory_which_has_no_name),
    };
    sockets_before = descriptors_named("socket:");
    return RUN_TESTS(tests, argc, argv);
}
