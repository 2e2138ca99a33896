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

/* Sums the layers and the time of making. Returns NULL, or why docker cannot show the image. */
static const char *describe(struct docker_image *found, uint8_t sum[CP_SUM]) {
    *found = (struct docker_image){0};
    const char *why = docker_inspect(cp_asked.source, found);
    const char *text = found->Created ? found->Created : "";
    ARRAY_EACH (layer, found->RootFS.Layers)
        text = cli_join(text, " ", *layer);
    cp_sum(text, strlen(text), sum);
    return why;
}

/* Given no tag, `docker save` takes every tag of the repository, and not only the latest. */
static const char *name_to_save(const struct docker_image *image) {
    const char *digits = image->Id ? strchr(image->Id, ':') : NULL;
    bool is_id = digits && cli_starts_with(digits + 1, image->name);
    if (is_id || strchr(cp_path_name(image->name), ':'))
        return image->name;
    return cli_format("%s:latest", image->name);
}

static void check_loaded(const uint8_t source[CP_SUM]) {
    struct docker_image loaded;
    uint8_t sum[CP_SUM];
    const char *why = describe(&loaded, sum);
    if (why)
        cp_fail("after `docker load`, docker cannot show %s: %s", cp_asked.source, why);
    if (memcmp(sum, source, sizeof sum) != 0)
        cp_fail("after `docker load`, the layers of %s still differ from the source's",
                cp_asked.source);
}

/* Returns the bytes that this rank has sent or loaded. */
static uint64_t transfer(const struct docker_image *image, bool wanted, uint64_t size) {
    cp_tasks_start(1);
    cp_tell_progress(0, size);
    uint64_t moved =
        cp_rank ? receive_image(cp_asked.source, wanted) : send_image(name_to_save(image), size);
    while (cp_task_collect()) {
    }
    if (wanted)
        end_docker(false);
    return moved;
}

void cp_image(void) {
    struct docker_image own = {0};
    uint8_t own_sum[CP_SUM] = {0};
    uint8_t source[CP_SUM];
    const char *why = cp_is_relay ? NULL : describe(&own, own_sum);
    /* A docker that does not answer would not load it either. */
    if (why && (cp_rank == 0 || !strcasestr(why, "no such image")))
        cp_fail("docker cannot show the image %s: %s", cp_asked.source, why);
    uint64_t size = (uint64_t)MAX(own.Size, 1);
    cp_broadcast(memcpy(source, own_sum, sizeof source), sizeof source);
    cp_broadcast(&size, sizeof size);
    bool wanted = !cp_is_relay && (why || memcmp(own_sum, source, sizeof source) != 0);
    uint64_t anyone = wanted;
    cp_agree(&anyone, 1, true);
    uint64_t moved = (cp_rank ? wanted : anyone) ? size : 0;
    if (anyone && !cp_asked.dry_run)
        moved = transfer(&own, wanted, size);
    if (wanted && !cp_asked.dry_run)
        check_loaded(source);
    if (wanted && !why && own.Id)
        CP_TELL(.replaced = cli_format("%s, whose old image stays as %.19s", own.name, own.Id));
    struct cp_outcome outcome = {.files = 1,
                                 .bytes = (int64_t)(moved ? moved : size),
                                 .skipped_files = cp_rank && !wanted,
                                 .moved = (int64_t)moved,
                                 .changed = wanted};
    CP_TELL(.outcome = &outcome);
}
