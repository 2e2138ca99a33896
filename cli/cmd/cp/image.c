/* --image: `docker save` here, broadcast to `docker load` on each node that lacks the image. Every
 * block is of full size, and its trailer says how much of it counts. */
#include "cmd/cp/cp.h"

#include <fcntl.h>

#include "util/docker.h"

enum { SUMMED = CP_BLOCK + sizeof(uint64_t), PIPE_BYTES = 1 << 20 };

static FILE *docker;

/* What docker says on stderr reaches the user as this rank's. */
static void start_docker(const char *line, const char *mode) {
    if (!(docker = popen(line, mode))) // NOLINT(cert-env33-c): the image's name is quoted
        cp_fail("cannot start docker: %m");
    fcntl(fileno(docker), F_SETPIPE_SZ, PIPE_BYTES);
}

static void end_docker(bool early) {
    int status = pclose(docker);
    docker = NULL;
    if (status != 0 || early)
        cp_fail("`docker %s` %s%s", cp_rank ? "load" : "save", cli_ending_text(status),
                early ? " before the image's end" : "");
}

static uint64_t length_of(const struct cp_task *task) {
    struct reader trailer = reader_on(task->bytes + CP_BLOCK, sizeof(uint64_t));
    uint64_t length = get_u64(&trailer);
    return MIN(length, CP_BLOCK);
}

/* The last block is sent only once docker has succeeded. */
static void save(struct cp_task *task) {
    struct writer trailer = writer_on(task->bytes + CP_BLOCK, sizeof(uint64_t));
    size_t length = docker ? fread(task->bytes, 1, CP_BLOCK, docker) : 0;
    if (docker && length < CP_BLOCK)
        end_docker(false);
    memset(task->bytes + length, 0, CP_BLOCK - length);
    put_u64(&trailer, length);
    cp_sum(task->bytes, SUMMED, task->bytes + SUMMED);
}

static void load(struct cp_task *task) {
    uint8_t sum[CP_SUM];
    cp_sum(task->bytes, SUMMED, sum);
    if (memcmp(sum, task->bytes + SUMMED, sizeof sum) != 0)
        cp_fail("a block arrived with the wrong checksum; run `braid doctor`");
    if (fwrite(task->bytes, 1, length_of(task), docker) != length_of(task))
        end_docker(true);
}

static uint64_t send_image(const char *image, uint64_t expected) {
    uint64_t done = 0;
    start_docker(cli_format("docker save %s", cli_quote(image)), "re");
    for (uint64_t length = CP_BLOCK; length == CP_BLOCK;) {
        for (struct cp_task *task; (task = cp_task_take()); cp_task_give(task))
            task->work = save;
        struct cp_task *task = cp_task_collect();
        cp_broadcast(task->bytes, SUMMED + CP_SUM);
        done += length = length_of(task);
        cp_tell_progress(done, length < CP_BLOCK ? done : MAX(expected, done + 1));
    }
    return done;
}

/* An image that was saved by its digest arrives with no name, and each of Docker's two stores gives
 * it another id. So the id is taken from "Loaded image ID: ...". */
static const char *line_to_load(const char *image) {
    const char *tag = docker_tag_for(image);
    if (!tag)
        return "docker load >/dev/null";
    return cli_format("said=$(docker load) && set -- ${said#*Loaded image*: } && "
                      "docker tag \"$1\" %s",
                      cli_quote(tag));
}

static uint64_t receive_image(const char *image, bool wanted) {
    uint64_t done = 0;
    if (wanted)
        start_docker(line_to_load(image), "we");
    for (uint64_t length = CP_BLOCK; length == CP_BLOCK;) {
        struct cp_task *task;
        while (!(task = cp_task_take()))
            cp_task_collect();
        cp_broadcast(task->bytes, SUMMED + CP_SUM);
        length = length_of(task);
        task->work = load;
        done += wanted ? length : 0;
        if (wanted)
            cp_task_give(task);
    }
    return done;
}

/* Sums the layers and the time of making. Returns the image's size, or 0 if it is not here. */
static uint64_t describe(const char *image, uint8_t sum[CP_SUM]) {
    struct docker_image found = {0};
    const char *why = docker_inspect(image, &found);
    if (why && cp_rank == 0)
        cp_fail("docker cannot show the image %s: %s", image, why);
    const char *text = found.Created ? found.Created : "";
    ARRAY_EACH (layer, found.RootFS.Layers)
        text = cli_join(text, " ", *layer);
    cp_sum(text, strlen(text), sum);
    return why ? 0 : (uint64_t)MAX(found.Size, 1);
}

void cp_image(const char *image) {
    uint8_t own[CP_SUM] = {0};
    uint8_t source[CP_SUM];
    uint64_t moved = 0;
    uint64_t size = cp_is_relay ? 0 : describe(image, own);
    cp_broadcast(memcpy(source, own, sizeof own), sizeof source);
    bool wanted = !cp_is_relay && (!size || memcmp(own, source, sizeof own) != 0);
    uint64_t anyone = wanted;
    cp_agree(&anyone, 1, true);
    cp_tasks_start(1);
    if (anyone) {
        cp_tell_progress(0, size);
        moved = cp_rank ? receive_image(image, wanted) : send_image(image, size);
    }
    while (cp_task_collect()) {
    }
    if (wanted)
        end_docker(false);
    if (wanted && (!describe(image, own) || memcmp(own, source, sizeof own) != 0))
        cp_fail("after `docker load`, the layers of %s still differ from the source's", image);
    struct cp_outcome outcome = {.files = 1,
                                 .bytes = (int64_t)(moved ? moved : size),
                                 .skipped_files = cp_rank && !wanted,
                                 .moved = (int64_t)moved};
    cp_tell((struct cp_message){.outcome = &outcome});
}
