/* Ranks that another launcher starts: what it calls them, and where they can meet. */
#include "cmd/bench/bench.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_PORT = 29501, PORTS = 2000 };

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Slurm writes tasks for each node as "2(x3),1". */
static const char *slurm_local_size(void) {
    const char *list = variable("SLURM_STEP_TASKS_PER_NODE");
    uint64_t node;
    if (!list || !variable("SLURM_NODEID") || !cli_parse_number(variable("SLURM_NODEID"), &node))
        return NULL;
    for (char *end; *list; list = end + strcspn(end, ","), list += *list == ',') {
        unsigned long tasks = strtoul(list, &end, 10);
        unsigned long nodes = cli_starts_with(end, "(x") ? strtoul(end + 2, NULL, 10) : 1;
        if (node < nodes)
            return cli_format("%lu", tasks);
        node -= nodes;
    }
    return NULL;
}

/* The innermost launcher comes first: torchrun may run under mpirun, and either under Slurm. */
void bench_launchers_adopt(void) {
    static const char *const usual[] = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
    const char *tasks = variable("SLURM_STEP_NUM_TASKS");
    bool is_shell = tasks && strcmp(tasks, "1") == 0; /* as `srun --pty` gives */
    const char *const others[][COUNT_OF(usual)] = {
        {variable("OMPI_COMM_WORLD_RANK"), variable("OMPI_COMM_WORLD_SIZE"),
         variable("OMPI_COMM_WORLD_LOCAL_RANK"), variable("OMPI_COMM_WORLD_LOCAL_SIZE")},
        {variable("MPI_LOCALRANKID") ? variable("PMI_RANK") : NULL, variable("PMI_SIZE"),
         variable("MPI_LOCALRANKID"), variable("MPI_LOCALNRANKS")},
        {variable("SLURM_PROCID"), is_shell ? NULL : tasks, variable("SLURM_LOCALID"),
         slurm_local_size()}};
    for (size_t i = 0; i < COUNT_OF(others) && !bench_is_launched(); i++)
        for (size_t name = 0; others[i][0] && others[i][1] && name < COUNT_OF(usual); name++)
            if (others[i][name])
                (void)setenv(usual[name], others[i][name], 1);
}

/* The first of a list such as "rack[3-4]-n[01,07],login". */
static const char *slurm_first_node(const char *list) {
    const char *name = "";
    for (;;) {
        int length = (int)strcspn(list, "[,");
        name = cli_format("%s%.*s", name, length, list);
        list += length;
        if (*list++ != '[' || !strchr(list, ']'))
            return name;
        name = cli_format("%s%.*s", name, (int)strcspn(list, "-,]"), list);
        list = strchr(list, ']') + 1;
    }
}

/* MASTER_PORT itself belongs to torchrun's store. */
static uint64_t meeting_port(void) {
    static const char *const job_names[] = {"PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"};
    uint64_t number = 0;
    if (variable("MASTER_PORT") && cli_parse_number(variable("MASTER_PORT"), &number))
        return number == UINT16_MAX ? number - 1 : number + 1;
    for (size_t i = 0; i < COUNT_OF(job_names); i++)
        for (const char *at = variable(job_names[i]); at && *at; at++)
            number = number * 31 + (uint8_t)*at;
    return FIRST_PORT + number % PORTS;
}

/* Where rank 0 is to listen; NULL if the launcher does not tell. */
static const char *meeting_place(const struct bench_options *options) {
    const char *host = variable("MASTER_ADDR");
    if (!host && options->locals == options->ranks)
        host = "127.0.0.1";
    if (!host && variable("SLURM_STEP_NODELIST"))
        host = slurm_first_node(variable("SLURM_STEP_NODELIST"));
    if (!host)
        return NULL;
    bool bare_v6 = strchr(host, ':') && *host != '[';
    return cli_format(bare_v6 ? "[%s]:%ju" : "%s:%ju", host, meeting_port());
}

static uint32_t from_launcher(const char *name, uint32_t least, uint32_t most, uint32_t usual) {
    return variable(name) ? cli_option_number(name, variable(name), least, most) : usual;
}

bool bench_is_launched(void) {
    return getenv("RANK") && getenv("WORLD_SIZE");
}

void bench_launchers_settle(struct remote *remote, struct bench_options *options) {
    const char *lab = getenv("BRAID_LAB_SCRATCH");
    bool launched = bench_is_launched();
    struct bootstrap_id id;
    REMOTE_EACH (node, remote)
        options->ranks += node->slots;
    if (options->ranks > BENCH_RANKS_MAX)
        cli_refuse("that makes %u ranks, and there may be %d", options->ranks, BENCH_RANKS_MAX);
    if (options->id_file && options->ranks)
        cli_refuse("-n starts every rank here, so it cannot go with --id-file");
    if (options->id_file && !launched)
        cli_refuse("--id-file needs RANK and WORLD_SIZE in the environment");
    if (options->ranks || !launched) {
        options->ranks = options->ranks ? options->ranks : 2;
        options->own_ranks = options->locals = options->memory_sharers = options->ranks;
        return;
    }
    if (!options->id_file && lab && !launch_id_take(&id))
        options->id_file = cli_format("%s/bench.id", lab);
    options->own_ranks = 1;
    options->ranks = from_launcher("WORLD_SIZE", 1, BENCH_RANKS_MAX, 1);
    options->first_rank = from_launcher("RANK", 0, options->ranks - 1, 0);
    options->locals = from_launcher("LOCAL_WORLD_SIZE", 1, options->ranks, 1);
    options->first_local = from_launcher("LOCAL_RANK", 0, options->ranks - 1, 0);
    options->memory_sharers = lab ? options->ranks : options->locals;
    options->meets = !options->id_file && options->ranks > 1;
    if (options->meets && !launch_id_take(&id) && !(options->place = meeting_place(options)))
        cli_refuse("this is one rank of %u: set MASTER_ADDR to rank 0's host or give --id-file "
                   "to join the others, or give -n to start ranks here",
                   options->ranks);
}

int bench_launch_on_hosts(struct remote *remote, const struct bench_options *section,
                          struct texts arguments) {
    static struct launch_job job = {.name = "bench", .own = true, .unlabelled = true};
    job.remote = remote;
    TEXTS_ADD(&job.program, "braid", "bench");
    model_add_words(&section->model, &job.program);
    ARRAY_EACH (argument, arguments) {
        TEXTS_ADD(&job.program, *argument);
        if (strcmp(*argument, "--then") == 0) {
            section = section->next;
            model_add_words(&section->model, &job.program);
        }
    }
    int status = launch_in_foreground(&job);
    return status == CLI_OK || status == CLI_USAGE ? status : CLI_FAULT;
}
