/* --docker: each rank in a container of its own, whose first process is the supervisor. */
#include "cmd/run/private.h"

#include "telemetry/telemetry.h"

/* An image's id differs between Docker's two stores, so the layers are what is compared. */
bool run_docker_check_images(const struct run_launcher *launcher) {
    const struct run_job *job = launcher->job;
    const struct texts *model = &launcher->nodes->facts.docker.layers;
    const char *others = NULL;
    RUN_EACH (node, launcher)
        if (!schema_equal(&texts_schema, &node->facts.docker.layers, model))
            others = cli_join(others, ", ", node->remote->name);
    if (others)
        cli_say("%sthe layers of %s on %s differ from those on %s%s", job->force ? "warning: " : "",
                job->image, others, launcher->nodes->remote->name,
                job->force ? "" : "; `braid cp --image` makes them alike, and --force goes on");
    return !others || job->force;
}

/* --mount takes CSV, where -v could not take a path with a colon. */
static void add_mount(struct run_words *words, const char *source, const char *target,
                      bool writes) {
    if (!strchr(source, ':')) {
        RUN_WORDS_ADD(words, "-v", cli_format("%s:%s%s", source, target, writes ? "" : ":ro"));
        return;
    }
    const char *quoted = "";
    for (; *source; source++)
        quoted = cli_format("%s%s%c", quoted, *source == '"' ? "\"" : "", *source);
    RUN_WORDS_ADD(words, "--mount",
                  cli_format("type=bind,\"source=%s\",target=%s%s", quoted, target,
                             writes ? "" : ",readonly"));
}

static void add_mounts(const struct run_job *job, const struct run_node *node,
                       struct run_words *words) {
    const struct job_docker *docker = &node->facts.docker;
    const char *preload = docker->preload ? docker->preload : "";
    add_mount(words, node->remote->command, RUN_MOUNT "/bin/braid", false);
    if (job->on_nccl)
        return;
    add_mount(words, node->remote->library, RUN_MOUNT "/lib/libnccl.so.2", false);
    add_mount(words, node->remote->library, RUN_MOUNT "/lib/libnccl.so", false);
    /* The supervisor sets it too, but not for what `docker exec` starts. */
    RUN_WORDS_ADD(
        words, "-e",
        cli_format("LD_PRELOAD=" RUN_MOUNT "/lib/libnccl.so.2%s%s", *preload ? ":" : "", preload));
    if (docker->pages) {
        add_mount(words, docker->pages, RUN_MOUNT "/pages", true);
        RUN_WORDS_ADD(words, "-e", "BRAID_PULSE_DIR=" RUN_MOUNT "/pages");
    }
    if (docker->failures) {
        add_mount(words, docker->failures, RUN_MOUNT "/" TELEMETRY_FAILURES, true);
        RUN_WORDS_ADD(words, "-e", "BRAID_STATE_DIR=" RUN_MOUNT);
    }
}

static const char *unlisted_name(const struct run_job *job, const char *setting) {
    for (uint32_t i = 0; i < job->unlisted.count; i++)
        if (cli_starts_with(setting, cli_format("%s=", job->unlisted.items[i])))
            return job->unlisted.items[i];
    return NULL;
}

void run_docker_wrap(const struct run_job *job, const struct run_place *place,
                     struct run_words *settings, struct run_words *command) {
    const struct run_node *node = place->node;
    struct run_words words = {0};
    struct run_words for_docker = {0};
    /* With -i the supervisor sees the end of its input even when the client is killed. */
    RUN_WORDS_ADD(&words, "docker", "run", "--rm", "-i", "--label",
                  cli_format("braid.job=%s", job->name), "--network", "host", "--ipc", "host",
                  "--ulimit", "memlock=-1:-1", "--cap-add", "IPC_LOCK");
    if (node->facts.docker.has_gpu)
        RUN_WORDS_ADD(&words, "--gpus", "all");
    if (node->facts.docker.has_rdma)
        RUN_WORDS_ADD(&words, "--device", "/dev/infiniband");
    add_mounts(job, node, &words);
    for (uint32_t i = 0; i < settings->count; i++) {
        const char *name = unlisted_name(job, settings->items[i]);
        RUN_WORDS_ADD(&words, "-e", name ? name : settings->items[i]);
        if (name)
            run_words_add(&for_docker, settings->items[i]);
    }
    run_words_add_all(&words, job->docker_flags.items);
    RUN_WORDS_ADD(&words, "--entrypoint", command->items[0], job->image);
    run_words_add_all(&words, command->items + 1);
    *settings = for_docker;
    *command = words;
}
