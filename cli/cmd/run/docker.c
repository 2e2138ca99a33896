/* --docker: each rank in a container of its own, whose first process is the keeper. */
#include "cmd/run/private.h"

#include <sys/wait.h>
#include <unistd.h>

#include "telemetry/telemetry.h"

json_t *run_docker_inspect(const char *image, const char **complaint) {
    struct queue said = {0};
    /* The name is quoted, and the options were checked not to let it pass for a flag. */
    FILE *docker = popen( // NOLINT(cert-env33-c)
        cli_format("docker image inspect %s 2>&1 </dev/null", cli_quote(image)), "re");
    char block[4096];
    for (size_t size; docker && (size = fread(block, 1, sizeof block, docker));)
        if (queue_length(&said) < RUN_LINE_MAX)
            queue_push(&said, block, size);
    int status = docker ? pclose(docker) : -1;
    char *text = cli_format("%.*s", (int)queue_length(&said), said.bytes ? (char *)said.bytes : "");
    queue_free(&said);
    const char *list = strchr(text, '[');
    json_t *images = status == 0 && list ? json_loads(list, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    while (cli_ends_with(text, "\n") || cli_ends_with(text, "\n[]"))
        *strrchr(text, '\n') = '\0';
    *complaint = cli_printable(strrchr(text, '\n') ? strrchr(text, '\n') + 1 : text);
    return json_array_get(cli_json_keep(images), 0);
}

void run_docker_survey(const char *image, json_t *hello) {
    const char *complaint;
    const json_t *found = run_docker_inspect(image, &complaint);
    if (!found)
        cli_set_text(hello, "error",
                     cli_format("docker cannot show the image %s: %s; `braid cp --image` sends one",
                                image, complaint));
    json_object_set(hello, "layers", json_object_get(json_object_get(found, "RootFS"), "Layers"));
    JSON_EACH (setting, json_object_get(json_object_get(found, "Config"), "Env"))
        if (json_is_string(setting) && cli_starts_with(json_string_value(setting), "LD_PRELOAD="))
            cli_set_text(hello, "preload", strchr(json_string_value(setting), '=') + 1);
    json_object_set_new(hello, "has_rdma", json_boolean(access("/dev/infiniband", F_OK) == 0));
    json_object_set_new(hello, "has_gpu", json_boolean(access("/dev/nvidiactl", F_OK) == 0));
    cli_set_text(hello, "failures", run_state_folder(TELEMETRY_FAILURES));
}

/* An image's id differs between Docker's two stores, so the layers are what is compared. */
bool run_docker_check_images(const struct run_launcher *launcher) {
    const struct run_job *job = launcher->job;
    const json_t *model = json_object_get(launcher->nodes->hello, "layers");
    const char *others = NULL;
    RUN_EACH(node, launcher) {
        const json_t *layers = json_object_get(node->hello, "layers");
        if (layers != model && !json_equal(layers, model))
            others = cli_join(others, ", ", node->remote->name);
    }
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
    const char *preload = cli_text_at(node->hello, "preload");
    add_mount(words, node->remote->command, RUN_MOUNT "/bin/braid", false);
    if (job->on_nccl)
        return;
    add_mount(words, node->remote->library, RUN_MOUNT "/lib/libnccl.so.2", false);
    add_mount(words, node->remote->library, RUN_MOUNT "/lib/libnccl.so", false);
    /* The keeper sets it too, but not for what `docker exec` starts. */
    RUN_WORDS_ADD(
        words, "-e",
        cli_format("LD_PRELOAD=" RUN_MOUNT "/lib/libnccl.so.2%s%s", *preload ? ":" : "", preload));
    if (*cli_text_at(node->hello, "pages")) {
        add_mount(words, cli_text_at(node->hello, "pages"), RUN_MOUNT "/pages", true);
        RUN_WORDS_ADD(words, "-e", "BRAID_PULSE_DIR=" RUN_MOUNT "/pages");
    }
    if (*cli_text_at(node->hello, "failures")) {
        add_mount(words, cli_text_at(node->hello, "failures"), RUN_MOUNT "/" TELEMETRY_FAILURES,
                  true);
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
    /* With -i the keeper sees the end of its input even when the client is killed. */
    RUN_WORDS_ADD(&words, "docker", "run", "--rm", "-i", "--label",
                  cli_format("braid.job=%s", job->name), "--network", "host", "--ipc", "host",
                  "--ulimit", "memlock=-1:-1", "--cap-add", "IPC_LOCK");
    if (cli_flag_at(node->hello, "has_gpu"))
        RUN_WORDS_ADD(&words, "--gpus", "all");
    if (cli_flag_at(node->hello, "has_rdma"))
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
