/* Making a process one of a node's: a rank, or what `braid lab exec` runs. */
#include "cmd/lab/rdma.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* What only a rank is told. */
static const char *const rank_settings[] = {"RANK",        "WORLD_SIZE",  "LOCAL_RANK",
                                            "MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE",
                                            "NCCL_HOSTID"};

void lab_set_variable(const char *name, const char *value) {
    LAB_MUST(setenv(name, value, 1) == 0, "cannot set %s: %m", name);
}

/* The NIC enforces --memlock by itself. The real limit is for programs that read it. */
static void prepare_for_rdma(const struct lab_node *node) {
    struct rlimit limit;
    cli_put_first("LD_LIBRARY_PATH", LAB_RDMA_LIBRARIES);
    /* Under `braid lab exec`, this process has come with the limit of another node. */
    if (prlimit(1, RLIMIT_MEMLOCK, NULL, &limit) != 0)
        return;
    if (node->memlock)
        limit.rlim_cur = MIN(node->memlock, limit.rlim_max);
    (void)setrlimit(RLIMIT_MEMLOCK, &limit);
}

void lab_enter(const struct lab_node *node, uint32_t number, int namespace) {
    const char *name = cli_format("node%u", number);
    LAB_MUST(setns(namespace, CLONE_NEWNET) == 0 && unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0 &&
                 sethostname(name, strlen(name)) == 0,
             "cannot enter %s: %m", name);
    lab_files_show_node(node, number);
    if (lab_has_rdma(node))
        prepare_for_rdma(node);
    for (size_t i = 0; i < COUNT_OF(rank_settings); i++)
        unsetenv(rank_settings[i]);
    /* So that `braid up` in a lab never reads or writes the machine's own configuration. */
    const char *root = lab_files_make_folder(cli_format(LAB_FOLDER "/%s", name));
    lab_set_variable("BRAID_ROOT", root);
    lab_set_variable("BRAID_STATE_DIR", cli_format("%s/var/lib/braid", root));
    lab_set_variable("BRAID_LAB_NODE", cli_format("%u", number));
}

/* A link-local address, such as "fe80::1%enp1s0f0np0", is the node at that cable's far end. */
static const char *follow_cable(int nodes, const char *name) {
    struct lab_node own;
    uint64_t number;
    if (!strchr(name, '%') || !cli_parse_number(cli_getenv("BRAID_LAB_NODE"), &number) ||
        pread(nodes, &own, sizeof own, (off_t)(number * sizeof own)) != sizeof own)
        return name;
    for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++) {
        const struct lab_port *port = &own.ports[slot / LAB_HALVES];
        if (port->leads == LAB_TO_NODE &&
            strcmp(own.devices[slot].name, strchr(name, '%') + 1) == 0)
            return cli_format("node%u", port->far);
    }
    return name;
}

/* Like ssh, it fails with 255, and joins its arguments into a line for the shell. */
int lab_exec(int argc, char **argv) {
    enum { UNREACHABLE = 255 };
    struct lab_node node;
    char folder[PATH_MAX];
    uint64_t number;
    if (argc < 4)
        return CLI_FAIL(CLI_USAGE, "from inside a lab: braid lab exec NODE COMMAND...");
    const char *name = strrchr(argv[2], '@') ? strrchr(argv[2], '@') + 1 : argv[2];
    if (access(LAB_NODES, F_OK) != 0)
        return CLI_FAIL(CLI_USAGE, "exec works only inside a lab");
    int fd = open(LAB_NODES, O_RDONLY | O_CLOEXEC);
    name = follow_cable(fd, name);
    if (!cli_parse_number(cli_starts_with(name, "node") ? name + 4 : name, &number) ||
        number >= LAB_NODES_MAX ||
        pread(fd, &node, sizeof node, (off_t)(number * sizeof node)) != sizeof node)
        return CLI_FAIL(UNREACHABLE, "this lab has no node called '%s'", name);

    /* The supervisor holds each node's network open, and has the mounts that all nodes start from.
     */
    int network = open(cli_format("/proc/1/fd/%d", node.namespace), O_RDONLY | O_CLOEXEC);
    int mounts = open("/proc/1/ns/mnt", O_RDONLY | O_CLOEXEC);
    if (!getcwd(folder, sizeof folder) || setns(mounts, CLONE_NEWNS) != 0 || chdir(folder) != 0)
        return CLI_FAIL(UNREACHABLE, "cannot enter node%ju: %m", number);
    lab_enter(&node, (uint32_t)number, network);
    const char *line =
        texts_join((struct texts){(const char **)argv + 3, (uint32_t)argc - 3, 0}, " ");
    execl("/bin/sh", "sh", "-c", line, NULL);
    return CLI_FAIL(UNREACHABLE, "cannot run /bin/sh: %m");
}
