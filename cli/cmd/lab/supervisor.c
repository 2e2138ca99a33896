/* The lab's processes: the command itself, the supervisor, and the ranks. */
#include "cmd/lab/rdma.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIME_TO_FOLLOW SECOND /* for the other ranks to notice a failure, and say what they saw */
#define TIME_TO_END (5 * SECOND)
#define NEVER INT64_MAX

struct supervision {
    struct lab *lab;
    uint32_t running;
    int status;
    int64_t time_out_at, end_at, kill_at;
};

/* A rank */

static void set_environment(const struct lab *lab, uint32_t rank) {
    uint32_t node = lab->ranks[rank].node;
    uint32_t before = 0;
    uint32_t locals = 0;
    for (uint32_t other = 0; other < lab->rank_count; other++) {
        locals += lab->ranks[other].node == node;
        before += lab->ranks[other].node == node && other < rank;
    }
    lab_set_variable("RANK", cli_format("%u", rank));
    lab_set_variable("WORLD_SIZE", cli_format("%u", lab->rank_count));
    lab_set_variable("LOCAL_RANK", cli_format("%u", before));
    lab_set_variable("LOCAL_WORLD_SIZE", cli_format("%u", locals));
    lab_set_variable("BRAID_LAB_SCRATCH", LAB_SCRATCH);
    if (lab->has[LAB_MANAGEMENT]) {
        const struct lab_node *first = &lab->nodes[lab->ranks[0].node];
        lab_set_variable("MASTER_ADDR", subnet_address_text(first->devices[LAB_MANAGEMENT].ipv4));
        lab_set_variable("MASTER_PORT", "29500");
    }
    const char *usual = getenv("PATH");
    lab_set_variable("PATH",
                     cli_format(LAB_FOLDER "/bin:%s", usual && *usual ? usual : "/usr/bin:/bin"));
}

static _Noreturn void exec_rank(const struct lab *lab, uint32_t rank) {
    uint32_t node = lab->ranks[rank].node;
    lab_enter(&lab->nodes[node], node, lab->nodes[node].namespace);
    set_environment(lab, rank);
    LAB_MUST(rank == 0 || dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0,
             "cannot open /dev/null: %m");
    LAB_MUST(!lab->json || dup2(STDERR_FILENO, STDOUT_FILENO) >= 0, "cannot redirect stdout: %m");
    cli_signals_restore();
    execvp(lab->command[0], lab->command);
    _Exit(CLI_FAIL(127, "cannot run %s on node%u: %m", lab->command[0], node));
}

/* The supervisor */

/* From process 1 of a PID namespace, -1 means the other processes of that namespace. */
static void signal_lab(int number) {
    if (getpid() == 1)
        kill(-1, number);
}

static void on_rank_ended(struct supervision *state, uint32_t rank, int status) {
    struct lab *lab = state->lab;
    lab->ranks[rank].pid = 0;
    lab->ranks[rank].status = status;
    state->running--;
    if (status == 0)
        return;
    if (state->status == CLI_OK || (lab->keep_going && state->kill_at == NEVER))
        cli_say("rank %u on node%u %s", rank, lab->ranks[rank].node, cli_ending_text(status));
    state->status = CLI_FAULT;
    if (!lab->keep_going)
        state->end_at = MIN(state->end_at, base_now() + TIME_TO_FOLLOW);
}

static void take_signal(struct supervision *state, int signals) {
    if (cli_signals_read(signals)) {
        state->status = CLI_FAULT;
        state->end_at = 0;
    }
    /* Orphans come to process 1 too. */
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (uint32_t rank = 0; rank < state->lab->rank_count; rank++)
            if (state->lab->ranks[rank].pid == pid)
                on_rank_ended(state, rank, status);
}

static void enforce_deadlines(struct supervision *state) {
    int64_t now = base_now();
    if (now > state->time_out_at && state->kill_at == NEVER) {
        state->status = CLI_FAIL(CLI_FAULT, "the ranks have not ended in %u s (--timeout)",
                                 state->lab->timeout);
        state->end_at = 0;
    }
    if (now > state->end_at && state->kill_at == NEVER) {
        state->kill_at = now + TIME_TO_END;
        signal_lab(SIGTERM);
        signal_lab(SIGCONT);
    }
    if (now > state->kill_at)
        signal_lab(SIGKILL);
}

static int supervise(struct lab *lab, int signals) {
    /* Before anything else, so that nothing below can reach the machine's own network or mounts. */
    LAB_MUST(unshare(CLONE_NEWNET | CLONE_NEWNS) == 0, "cannot make the lab's namespaces: %m");
    lab_files_share(lab);
    lab_network_build(lab);
    struct pollfd events[2 + LAB_NODES_MAX] = {{signals, POLLIN, 0},
                                               {lab_control_listen(), POLLIN, 0}};
    if (lab->rdma)
        lab_rdma_start(lab, events + 2);
    LAB_MUST(cli_file_write(LAB_NODES, lab->nodes, lab->node_count * sizeof lab->nodes[0], 0644),
             "cannot write " LAB_NODES ": %m");

    struct supervision state = {lab, lab->rank_count, CLI_OK, NEVER, NEVER, NEVER};
    if (lab->timeout)
        state.time_out_at = base_now() + lab->timeout * SECOND;
    for (uint32_t rank = 0; rank < lab->rank_count; rank++) {
        lab->ranks[rank].pid = fork();
        LAB_MUST(lab->ranks[rank].pid >= 0, "cannot start rank %u: %m; see `ulimit -u`", rank);
        if (lab->ranks[rank].pid == 0)
            exec_rank(lab, rank);
    }
    signal(SIGPIPE, SIG_IGN);
    for (uint32_t mark = cli_keep_mark(); state.running; cli_keep_release(mark)) {
        int milliseconds = lab->rdma ? lab_rdma_serve(lab, events + 2) : 100;
        poll(events, 2 + (lab->rdma ? lab->node_count : 0), milliseconds);
        if (events[0].revents)
            take_signal(&state, signals);
        if (events[1].revents)
            lab_control_serve(lab, events[1].fd);
        enforce_deadlines(&state);
    }
    if (lab->report && cli_json_print(lab->report, lab_report(lab)) != CLI_OK)
        return CLI_FAULT;
    return state.status;
}

/* The command */

/* Makes the next child process 1 of a new namespace, with the rights to make the others. */
static void gain_rights(void) {
    if (unshare(CLONE_NEWPID) == 0)
        return;
    const char *users = cli_format("0 %u 1", geteuid());
    const char *groups = cli_format("0 %u 1", getegid());
    LAB_MUST(unshare(CLONE_NEWUSER) == 0 && cli_file_set("/proc/self/setgroups", "deny") &&
                 cli_file_set("/proc/self/uid_map", users) &&
                 cli_file_set("/proc/self/gid_map", groups) && unshare(CLONE_NEWPID) == 0,
             "cannot make namespaces as this user: %m; run it with sudo, or allow user namespaces "
             "(the sysctls user.max_user_namespaces and, on Ubuntu, "
             "kernel.apparmor_restrict_unprivileged_userns)");
}

void lab_run(struct lab *lab) {
    int life[2];
    const char *why = netlink_load();
    LAB_MUST(!why, "%s", why);
    gain_rights();
    int signals = cli_signals_take(); /* A child that reads it gets its own signals. */
    LAB_MUST(pipe2(life, O_CLOEXEC) == 0, "cannot make a pipe: %m");
    pid_t supervisor = fork();
    LAB_MUST(supervisor >= 0, "cannot start the lab: %m; see `ulimit -u`");
    if (supervisor == 0) {
        /* The pipe tells of a parent that died too early for the signal. */
        close(life[1]);
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 ||
            poll(&(struct pollfd){.fd = life[0]}, 1, 0) != 0)
            _Exit(CLI_FAULT);
        _Exit(supervise(lab, signals));
    }

    int status;
    int interruption = 0;
    while (waitpid(supervisor, &status, WNOHANG) == 0) {
        poll(&(struct pollfd){signals, POLLIN, 0}, 1, -1);
        int number = cli_signals_read(signals);
        if (number) {
            interruption = number;
            kill(supervisor, number);
        }
    }
    if (interruption)
        cli_end_by_signal(interruption);
    LAB_MUST(WIFEXITED(status), "the lab's first process %s", cli_ending_text(status));
    _Exit(WEXITSTATUS(status));
}
