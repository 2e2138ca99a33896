/* --docker: each rank in a container of its own, whose first process is the supervisor. */
#include "launch/private.h"

#include "telemetry/telemetry.h"

/* The agents prefer these to the image's name, which a pull or a build may give to another. */
static void note_images(const struct launcher *launcher, bool are_usable) {
    struct job_ledger *ledger = launcher->job->ledger;
    if (!ledger)
        return;
    ledger->images = (struct texts){0};
    LAUNCH_EACH (node, launcher)
        if (are_usable && node->facts.docker.id)
            (void)ARRAY_PUT(ledger->images, node->facts.docker.id);
}

/* An image's id differs between Docker's two stores, so the layers are what is compared. */
bool launch_docker_check_images(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    const struct texts *model = &launcher->nodes->facts.docker.layers;
    const char *others = NULL;
    LAUNCH_EACH (node, launcher)
        if (!schema_equal(&texts_schema, &node->facts.docker.layers, model))
            others = cli_join(others, ", ", node->remote->name);
    note_images(launcher, !others || job->force);
    if (!others)
        return true;
    const char *why = cli_format("the layers of %s on %s differ from those on %s", job->image,
                                 others, launcher->nodes->remote->name);
    if (job->force)
        return CLI_FAIL(true, "warning: %s", why);
    return launch_fail_job(
        launcher, NULL,
        cli_format("%s; `braid cp --image` makes them alike, and --force goes on", why));
}

/* Where FROM:TO begins in one of the user's flags; or that flag's end. */
static const char *volume_in(struct texts flags, uint32_t at) {
    const char *before = at ? flags.items[at - 1] : "";
    const char *flag = flags.items[at];
    if (strcmp(before, "-v") == 0 || strcmp(before, "--volume") == 0)
        return flag;
    return cli_starts_with(flag, "--volume=") ? flag + strlen("--volume=") : flag + strlen(flag);
}

struct texts launch_docker_volumes(const struct launch_job *job) {
    struct texts sources = {0};
    for (uint32_t i = 0; i < job->docker_flags.count; i++) {
        const char *volume = volume_in(job->docker_flags, i);
        if (strchr(volume, ':'))
            TEXTS_ADD(&sources, cli_format("%.*s", (int)strcspn(volume, ":"), volume));
    }
    return sources;
}

static void add_users_flags(struct texts flags, const char *home, struct texts *words) {
    for (uint32_t i = 0; i < flags.count; i++) {
        const char *flag = flags.items[i];
        const char *volume = volume_in(flags, i);
        TEXTS_ADD(words,
                  cli_format("%.*s%s", (int)(volume - flag), flag, job_expand_home(volume, home)));
    }
}

/* The image has no entry in /etc/passwd for this user, and Python then goes by USER. */
static void add_user(const struct job_facts *facts, struct texts *words) {
    TEXTS_ADD(words, "--user", cli_format("%jd:%jd", facts->uid, facts->gid), "-e",
              cli_format("USER=%s", facts->user), "-e", "HOME=/tmp");
}

/* Only a job with a keeper has its name to itself. */
static const char *name_container(const struct launcher *launcher, uint32_t rank) {
    const char *name = cli_format("braid-%s-%u", launcher->job->name, rank);
    return launcher->job->ledger ? name : cli_format("%s-%06x", name, launcher->nonce);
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

void launch_docker_wrap(const struct launcher *launcher, const struct launch_place *place,
                        struct texts *settings, struct texts *command) {
    const struct launch_job *job = launcher->job;
    const struct launch_node *node = place->node;
    struct texts words = {0};
    struct texts unlisted = {0};
    /* With -i the supervisor sees the end of its input even when the client is killed. */
    TEXTS_ADD(&words, "docker", "run", "--rm", "-i", "--name",
              name_container(launcher, place->rank), "--label", node->facts.docker.label, "--label",
              cli_format("braid.job=%s", job->name), "--network", "host", "--ipc", "host",
              JOB_MEMLOCK_FLAG, "--cap-add", "IPC_LOCK");
    /* The keeper has the log. Docker's copy would grow without bound, and hold the secrets. */
    if (job->ledger)
        TEXTS_ADD(&words, "--log-driver", "none");
    if (job->as_user)
        add_user(&node->facts, &words);
    if (node->facts.docker.has_gpu)
        TEXTS_ADD(&words, "--gpus", "all");
    if (node->facts.docker.has_rdma)
        TEXTS_ADD(&words, "--device", "/dev/infiniband");
    add_mounts(job, node, &words);
    ARRAY_EACH (setting, *settings) {
        const char *name = launch_setting_name(*setting);
        if (ARRAY_FIND(job->unlisted, name) || launch_setting_is_secret(name) ||
            strcmp(name, LAUNCH_ID_SETTING) == 0)
            *ARRAY_ADD(unlisted) = *setting;
        else
            TEXTS_ADD(&words, "-e", *setting);
    }
    add_users_flags(job->docker_flags, node->facts.home, &words);
    TEXTS_ADD(&words, "--entrypoint", command->items[0], node->facts.docker.image);
    for (uint32_t i = 1; i < command->count; i++)
        *ARRAY_ADD(words) = command->items[i];
    *settings = unlisted;
    *command = words;
}
