/* --docker: each rank in a container of its own, whose first process is the supervisor. */
#include "launch/private.h"

#include "telemetry/telemetry.h"

/* An image's id differs between Docker's two stores, so the layers are what is compared. */
bool launch_docker_check_images(const struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    const struct texts *model = &launcher->nodes->facts.docker.layers;
    const char *others = NULL;
    LAUNCH_EACH (node, launcher)
        if (!schema_equal(&texts_schema, &node->facts.docker.layers, model))
            others = cli_join(others, ", ", node->remote->name);
    if (others)
        cli_say("%sthe layers of %s on %s differ from those on %s%s", job->force ? "warning: " : "",
                job->image, others, launcher->nodes->remote->name,
                job->force ? "" : "; `braid cp --image` makes them alike, and --force goes on");
    return !others || job->force;
}

/* --mount takes CSV, where -v could not take a path with a colon. */
static void add_mount(struct texts *words, const char *source, const char *target, bool writes) {
    if (!strchr(source, ':')) {
        TEXTS_ADD(words, "-v", cli_format("%s:%s%s", source, target, writes ? "" : ":ro"));
        return;
    }
    const char *quoted = "";
    for (; *source; source++)
        quoted = cli_format("%s%s%c", quoted, *source == '"' ? "\"" : "", *source);
    TEXTS_ADD(words, "--mount",
              cli_format("type=bind,\"source=%s\",target=%s%s", quoted, target,
                         writes ? "" : ",readonly"));
}

static void add_mounts(const struct launch_job *job, const struct launch_node *node,
                       struct texts *words) {
    const struct job_docker *docker = &node->facts.docker;
    const char *preload = docker->preload ? docker->preload : "";
    add_mount(words, node->remote->command, LAUNCH_MOUNT "/bin/braid", false);
    if (job->on_nccl)
        return;
    add_mount(words, node->remote->library, LAUNCH_MOUNTED_LIBRARY, false);
    add_mount(words, node->remote->library, LAUNCH_MOUNT "/lib/libnccl.so", false);
    /* The supervisor sets it too, but not for what `docker exec` starts. */
    TEXTS_ADD(
        words, "-e",
        cli_format("LD_PRELOAD=" LAUNCH_MOUNTED_LIBRARY "%s%s", *preload ? ":" : "", preload));
    if (docker->pages) {
        add_mount(words, docker->pages, LAUNCH_MOUNT "/pages", true);
        TEXTS_ADD(words, "-e", "BRAID_PULSE_DIR=" LAUNCH_MOUNT "/pages");
    }
    if (docker->failures) {
        add_mount(words, docker->failures, LAUNCH_MOUNT "/" TELEMETRY_FAILURES, true);
        TEXTS_ADD(words, "-e", "BRAID_STATE_DIR=" LAUNCH_MOUNT);
    }
}

void launch_docker_wrap(const struct launch_job *job, const struct launch_place *place,
                        struct texts *settings, struct texts *command) {
    const struct launch_node *node = place->node;
    struct texts words = {0};
    struct texts for_docker = {0};
    /* With -i the supervisor sees the end of its input even when the client is killed. */
    TEXTS_ADD(&words, "docker", "run", "--rm", "-i", "--label",
              cli_format("braid.job=%s", job->name), "--network", "host", "--ipc", "host",
              "--ulimit", "memlock=-1:-1", "--cap-add", "IPC_LOCK");
    if (node->facts.docker.has_gpu)
        TEXTS_ADD(&words, "--gpus", "all");
    if (node->facts.docker.has_rdma)
        TEXTS_ADD(&words, "--device", "/dev/infiniband");
    add_mounts(job, node, &words);
    ARRAY_EACH (setting, *settings) {
        const char *name = cli_format("%.*s", (int)strcspn(*setting, "="), *setting);
        bool unlisted = ARRAY_FIND(job->unlisted, name);
        TEXTS_ADD(&words, "-e", unlisted ? name : *setting);
        if (unlisted)
            *ARRAY_ADD(for_docker) = *setting;
    }
    texts_add_all(&words, job->docker_flags);
    TEXTS_ADD(&words, "--entrypoint", command->items[0], node->facts.docker.image);
    for (uint32_t i = 1; i < command->count; i++)
        *ARRAY_ADD(words) = command->items[i];
    *settings = for_docker;
    *command = words;
}
