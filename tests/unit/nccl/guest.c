/* A job runs in whatever state a daemon has left its process, and leaves that state alone. */
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "support/call.h"

/* Ranks 0 and 1 share a host, unless `apart`. Any of the steps may be NULL. */
struct state {
    void (*before_init)(void);
    void (*after_init)(void);
    void (*at_end)(void);
    bool apart;
};

static char folder[] = "/tmp/braid-guest-XXXXXX";

static void set_limit(unsigned resource, rlim_t value) {
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    CHECK(setrlimit(resource, &(struct rlimit){MIN(value, limit.rlim_max), limit.rlim_max}) == 0);
}

static void set_path(const char *setting, const char *name) {
    char path[PATH_MAX];
    base_format(path, sizeof path, "%s/%s", folder, name);
    setenv(setting, path, true);
}

static void take(void (*step)(void)) {
    if (step)
        step();
}

static void be_guest(int rank, void *context) {
    const struct state *state = context;
    struct rank self = {.rank = rank, .size = 3};
    ncclComm_t child;
    char host[16];
    take(state->before_init);
    base_format(host, sizeof host, "host%d", state->apart ? rank : rank / 2);
    setenv("NCCL_HOSTID", host, true);
    setenv("BRAID_DEVICE", "cpu", true);
    NCCL(ncclCommInitRank(&self.comm, self.size, rank_share_id(&self, 0), rank));
    job_barrier();
    take(state->after_init);
    call_try(&self, (struct call){ALL_REDUCE, ncclInt32, .count = 300000});
    NCCL(ncclCommSplit(self.comm, 0, 0, &child, NULL));
    struct rank in_child = rank_in(&self, child);
    call_try(&in_child, (struct call){ALL_TO_ALL, ncclInt32, .count = 100});
    take(state->at_end);
    NCCL(ncclCommDestroy(child));
    NCCL(ncclCommDestroy(self.comm));
}

#define GUEST_TEST(name, ...)                                                                      \
    static void name(void **unused) {                                                              \
        (void)unused;                                                                              \
        job_run(3, be_guest, &(struct state){__VA_ARGS__});                                        \
    }

/* Descriptors. */

static void ask_for_every_file(void) {
    setenv("NCCL_DEBUG", "INFO", true);
    set_path("NCCL_DEBUG_FILE", "log");
    set_path("BRAID_TRACE", "traces");
}

static void close_stdio(void) {
    ask_for_every_file();
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
}

static bool is_open(int fd) {
    return fcntl(fd, F_GETFD) >= 0;
}

/* For a moment, a thread of Braid's may hold the numbers with placeholders. */
static void find_stdio_free_and_reopen_it(void) {
    ncclUniqueId id;
    NCCL(ncclGetUniqueId(&id));
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    int high = fcntl(null, F_DUPFD_CLOEXEC, 3);
    close(null);
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        for (int64_t until = base_now() + 5 * SECOND; is_open(fd); base_sleep(MILLISECOND))
            CHECK(base_now() < until);
        CHECK(dup2(high, fd) == fd);
    }
}

static void find_stdio_open(void) {
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        CHECK(write(fd, "a print\n", 8) == 8);
}

GUEST_TEST(closed_stdio_stays_free_for_a_later_dup2, close_stdio, find_stdio_free_and_reopen_it,
           find_stdio_open, false)

static void close_stdio_and_reopen_it(void) {
    close_stdio();
    find_stdio_free_and_reopen_it();
}

GUEST_TEST(so_does_stdio_that_is_closed_after_init, .after_init = close_stdio_and_reopen_it)

static void take_the_low_numbers(void) {
    set_limit(RLIMIT_NOFILE, 4096);
    for (int fd = 0; fd <= FD_SETSIZE;)
        CHECK((fd = dup(STDERR_FILENO)) >= 0);
}

GUEST_TEST(descriptors_may_lie_beyond_what_select_takes, .before_init = take_the_low_numbers)

static void forbid_descriptors(void) {
    set_limit(RLIMIT_NOFILE, 0);
}

GUEST_TEST(the_limit_on_descriptors_may_drop_after_init, .after_init = forbid_descriptors)

enum { FDS_MAX = 256 };
static bool inherited[FDS_MAX];

static void note_descriptors(void) {
    ask_for_every_file();
    for (int fd = 0; fd < FDS_MAX; fd++)
        inherited[fd] = is_open(fd);
}

static void find_all_closed_on_exec(void) {
    ncclUniqueId id;
    NCCL(ncclGetUniqueId(&id));
    for (int fd = 0; fd < FDS_MAX; fd++)
        CHECK(inherited[fd] || fcntl(fd, F_GETFD) != 0);
}

GUEST_TEST(exec_passes_on_no_descriptor, note_descriptors, .at_end = find_all_closed_on_exec)

/* Limits. */

/* What `ulimit -s` does to a process that starts under it. */
static void set_default_stack(size_t size) {
    pthread_attr_t attributes;
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, size));
    CHECK(pthread_setattr_default_np(&attributes) == 0);
}

static void make_stacks_tiny(void) {
    set_default_stack((size_t)PTHREAD_STACK_MIN);
}

static void make_stacks_huge(void) {
    set_default_stack((size_t)4 << 30);
    set_limit(RLIMIT_AS, (rlim_t)8 << 30);
}

GUEST_TEST(threads_do_not_take_a_tiny_stack_from_the_limit, .before_init = make_stacks_tiny)
GUEST_TEST(nor_a_huge_one, .before_init = make_stacks_huge)

static int own_rank;

static void *be_guest_here(void *state) {
    be_guest(own_rank, state);
    return NULL;
}

static void be_guest_on_a_small_stack(int rank, void *state) {
    pthread_t thread;
    own_rank = rank;
    set_default_stack(128 << 10);
    CHECK(!pthread_create(&thread, NULL, be_guest_here, state) && !pthread_join(thread, NULL));
}

static void a_caller_needs_only_128_kib_of_stack(void **unused) {
    (void)unused;
    job_run(3, be_guest_on_a_small_stack, &(struct state){.before_init = ask_for_every_file});
}

static void forbid_files(void) {
    ask_for_every_file();
    set_limit(RLIMIT_FSIZE, 0);
}

static void limit_files(void) {
    set_limit(RLIMIT_FSIZE, 100 << 20);
}

GUEST_TEST(no_sigxfsz_comes_where_no_file_may_grow, forbid_files, .apart = true)
GUEST_TEST(shared_memory_fits_itself_to_the_limit_on_files, .before_init = limit_files)

/* Signals. */

static atomic_uint alarms;

static void count_alarm(int number) {
    (void)number;
    if (gettid() != getpid())
        _exit(1);
    alarms++;
}

static void start_interrupting(void) {
    const struct timeval period = {.tv_usec = 200};
    ask_for_every_file();
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL) == 0);
}

static void find_alarms_counted(void) {
    CHECK(alarms > 0);
}

GUEST_TEST(a_timer_may_interrupt_every_call, start_interrupting, .at_end = find_alarms_counted)

static void block_usr1(void) {
    sigset_t set;
    CHECK(!sigemptyset(&set) && !sigaddset(&set, SIGUSR1));
    CHECK(!pthread_sigmask(SIG_BLOCK, &set, NULL) && !kill(getpid(), SIGUSR1));
}

static void find_usr1_pending(void) {
    sigset_t set;
    CHECK(sigpending(&set) == 0 && sigismember(&set, SIGUSR1));
}

GUEST_TEST(no_thread_takes_a_signal_that_is_awaited, NULL, block_usr1, find_usr1_pending, false)

static void block_and_ignore_all(void) {
    sigset_t all;
    CHECK(!sigfillset(&all) && !pthread_sigmask(SIG_BLOCK, &all, NULL));
    for (int number = 1; number <= SIGSYS; number++)
        (void)signal(number, SIG_IGN);
}

static void find_all_blocked_and_ignored(void) {
    sigset_t mask;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
    for (int number = 1; number <= SIGSYS; number++)
        CHECK(number == SIGKILL || number == SIGSTOP ||
              (sigismember(&mask, number) && signal(number, SIG_IGN) == SIG_IGN));
}

GUEST_TEST(every_signal_may_be_blocked_and_ignored, block_and_ignore_all,
           .at_end = find_all_blocked_and_ignored)

static void log_an_error(void) {
    REFUSED(ncclGetUniqueId(NULL), ncclInvalidArgument, "is NULL");
}

static void lose_the_reader_of_stderr(void) {
    int ends[2];
    CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR && pipe(ends) == 0);
    CHECK(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO && close(ends[0]) == 0);
    log_an_error();
}

GUEST_TEST(the_log_raises_no_sigpipe, lose_the_reader_of_stderr, log_an_error, NULL, false)

/* The rest of the process's state. */

static void lose_folder_and_environment(void) {
    char path[PATH_MAX];
    base_format(path, sizeof path, "%s/%d", folder, getpid());
    CHECK(!mkdir(path, 0700) && !chdir(path) && !rmdir(path) && !clearenv());
    CHECK(setsid() > 0 && prctl(PR_SET_DUMPABLE, 0) == 0);
}

GUEST_TEST(no_working_folder_home_or_terminal_is_needed, .before_init = lose_folder_and_environment)

static void mask_every_mode(void) {
    set_path("BRAID_TRACE", "masked");
    umask(0777);
}

static void find_traces_usable(void) {
    glob_t found;
    struct stat file;
    const char *traces = getenv("BRAID_TRACE");
    CHECK(traces && !stat(traces, &file) && (file.st_mode & 0777) == S_IRWXU && !chdir(traces));
    CHECK(glob("*", 0, NULL, &found) == 0 && stat(found.gl_pathv[0], &file) == 0);
    CHECK((file.st_mode & 0777) == (S_IRUSR | S_IWUSR));
    globfree(&found);
}

GUEST_TEST(a_umask_cannot_lock_the_owner_out, mask_every_mode, .at_end = find_traces_usable)

static void keep_to_one_core(void) {
    cpu_set_t cores;
    size_t core = 0;
    CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0);
    while (!CPU_ISSET(core, &cores))
        core++;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    CHECK(sched_setaffinity(0, sizeof cores, &cores) == 0);
}

static void find_all_threads_on_it(void) {
    glob_t tasks;
    cpu_set_t cores;
    CHECK(!chdir("/proc/self/task") && glob("*", 0, NULL, &tasks) == 0 && tasks.gl_pathc > 1);
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        pid_t thread = (pid_t)strtol(tasks.gl_pathv[i], NULL, 10);
        CHECK(sched_getaffinity(thread, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) == 1);
    }
    globfree(&tasks);
}

GUEST_TEST(all_ranks_may_share_one_core, keep_to_one_core, .at_end = find_all_threads_on_it)

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place) {
    (void)file, (void)kind, (void)place;
    return remove(path);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(closed_stdio_stays_free_for_a_later_dup2),
        cmocka_unit_test(so_does_stdio_that_is_closed_after_init),
        cmocka_unit_test(descriptors_may_lie_beyond_what_select_takes),
        cmocka_unit_test(the_limit_on_descriptors_may_drop_after_init),
        cmocka_unit_test(exec_passes_on_no_descriptor),
        cmocka_unit_test(threads_do_not_take_a_tiny_stack_from_the_limit),
        cmocka_unit_test(nor_a_huge_one),
        cmocka_unit_test(a_caller_needs_only_128_kib_of_stack),
        cmocka_unit_test(no_sigxfsz_comes_where_no_file_may_grow),
        cmocka_unit_test(shared_memory_fits_itself_to_the_limit_on_files),
        cmocka_unit_test(a_timer_may_interrupt_every_call),
        cmocka_unit_test(no_thread_takes_a_signal_that_is_awaited),
        cmocka_unit_test(every_signal_may_be_blocked_and_ignored),
        cmocka_unit_test(the_log_raises_no_sigpipe),
        cmocka_unit_test(no_working_folder_home_or_terminal_is_needed),
        cmocka_unit_test(a_umask_cannot_lock_the_owner_out),
        cmocka_unit_test(all_ranks_may_share_one_core),
    };
    if (!mkdtemp(folder))
        return 1;
    int failures = RUN_TESTS(tests, argc, argv);
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0 || failures;
}
