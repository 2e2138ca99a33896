/* A job's containers on this node: what they need beforehand, and their end. */
#include "agent/job_parts.h"

#include <sodium.h>
#include <unistd.h>

#include "telemetry/telemetry.h"
#include "util/docker.h"

static void remove_containers(const char *label) {
    (void)node_run(cli_format("docker ps -aq --filter %s | xargs -r docker rm -f",
                              cli_quote(cli_format("label=%s", label))),
                   20 * SECOND);
}

/* Docker would make a missing folder itself, as root's. */
static const char *make_volume(const char *source) {
    const char *path = job_expand_home(source, cli_getenv("HOME"));
    bool is_named_volume = *path != '/' && *path != '.';
    if (is_named_volume || access(path, F_OK) == 0 || errno != ENOENT ||
        cli_folder_make(path, 0755))
        return NULL;
    return cli_format("-v names %s, which is missing here and which this user cannot make; make it "
                      "with `sudo install -d -o $USER %s`",
                      path, cli_quote(path));
}

/* A kept job's label is the same at each start, so that it also finds what an earlier one left. */
static const char *choose_label(const struct job_request *request) {
    if (!request->ledger || !request->ledger->kept)
        return cli_format("braid.run=%08x%08x", randombytes_random(), randombytes_random());
    return cli_format("braid.run=%s/%u/%s", cli_hostname(), getuid(), request->ledger->record.name);
}

/* A service keeps the image that it began with, for as long as the node has it. */
static const char *find_image(const struct job_request *request, struct docker_image *image) {
    struct texts ids = request->ledger ? request->ledger->images : (struct texts){0};
    struct docker_image earlier;
    const char *why = docker_inspect(request->image, image);
    if (!why && image->Id && ARRAY_FIND(ids, image->Id))
        return NULL;
    ARRAY_EACH (id, ids) {
        if (docker_inspect(*id, &earlier))
            continue;
        *image = earlier;
        return NULL;
    }
    return why;
}

const char *job_docker_open(const struct job_request *request, struct job_docker *docker) {
    struct docker_image image;
    const char *why = find_image(request, &image);
    if (why)
        return cli_format("docker cannot show the image %s: %s%s", request->image, why,
                          strcasestr(why, "No such image") ? "; `braid cp --image` sends one" : "");
    ARRAY_EACH (source, request->volumes)
        NODE_TRY(make_volume(*source));
    docker->image = image.name;
    docker->id = image.Id;
    docker->layers = image.RootFS.Layers;
    ARRAY_EACH (setting, image.Config.Env)
        if (cli_starts_with(*setting, "LD_PRELOAD="))
            docker->preload = strchr(*setting, '=') + 1;
    docker->pages = mkdtemp(cli_format(TELEMETRY_JOB_FOLDERS "XXXXXX"));
    docker->failures = cli_state_folder(TELEMETRY_FAILURES);
    docker->has_rdma = access("/dev/infiniband", F_OK) == 0;
    docker->has_gpu = access("/dev/nvidiactl", F_OK) == 0;
    docker->label = choose_label(request);
    if (request->ledger && request->ledger->kept)
        remove_containers(docker->label);
    return NULL;
}

/* runc says "error setting rlimit type 8", and crun "setrlimit `RLIMIT_MEMLOCK`". */
bool job_docker_refused_limit(const struct queue *errors) {
    return queue_length(errors) &&
           memmem(queue_front(errors), queue_length(errors), "rlimit", strlen("rlimit"));
}

bool job_docker_drop_limit(struct texts *command) {
    static const char *const flag[] = {JOB_MEMLOCK_FLAG};
    for (uint32_t i = 1; i < command->count && strcmp(command->items[i], "--entrypoint") != 0;
         i++) {
        if (strcmp(command->items[i - 1], flag[0]) != 0 || strcmp(command->items[i], flag[1]) != 0)
            continue;
        memmove(&command->items[i - 1], &command->items[i + 1],
                (command->count - i - 1) * sizeof *command->items);
        command->count -= 2;
        return true;
    }
    return false;
}

void job_docker_kill(const struct job_docker *docker) {
    if (docker->label)
        remove_containers(docker->label);
}
