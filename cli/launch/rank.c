/* One rank's environment and command. */
#include "launch/private.h"

#include <sodium.h>

static uint32_t master_port(const struct launch_job *job, const struct launch_place *place) {
    return job->master_port ? job->master_port : (uint32_t)place->master->facts.free_port;
}

/* With `--network none` there is none. */
static const char *address_of(const struct launch_node *node) {
    return node->address ? node->address->address : "";
}

static const char *const fields[] = {"{rank}",   "{ranks}", "{node}",   "{nodes}",
                                     "{master}", "{port}",  "{address}"};
enum { NO_FIELD = COUNT_OF(fields) };

static size_t field_at(const char *text) {
    size_t i = 0;
    while (i < NO_FIELD && !cli_starts_with(text, fields[i]))
        i++;
    return i;
}

const char *launch_escape(const char *word) {
    const char *done = "";
    for (const char *at = word; (at = strchr(at, '{')); at++) {
        size_t field = field_at(at);
        if (field == NO_FIELD)
            continue;
        done = cli_format("%s%.*s{%s}", done, (int)(at - word), word, fields[field]);
        word = at + strlen(fields[field]);
    }
    return cli_format("%s%s", done, word);
}

/* A field in a second pair of braces loses that pair, and is not filled. */
static const char *fill(const struct launcher *launcher, const struct launch_place *place,
                        const char *word) {
    const char *const values[NO_FIELD] = {cli_format("%u", place->rank),
                                          cli_format("%u", launcher->ranks),
                                          cli_format("%u", place->node_rank),
                                          cli_format("%u", launcher->count),
                                          address_of(place->master),
                                          cli_format("%u", master_port(launcher->job, place)),
                                          address_of(place->node)};
    const char *done = "";
    for (const char *at = word; launcher->job->fill && (at = strchr(at, '{')); at++) {
        size_t field = field_at(at);
        if (field == NO_FIELD)
            continue;
        const char *end = at + strlen(fields[field]);
        bool is_escaped = at > word && at[-1] == '{' && *end == '}';
        done = cli_format("%s%.*s%s", done, (int)(at - word) - is_escaped, word,
                          is_escaped ? fields[field] : values[field]);
        word = end + is_escaped;
    }
    return cli_format("%s%s", done, word);
}

static void add_filled(const struct launcher *launcher, const struct launch_place *place,
                       struct texts words, struct texts *to) {
    ARRAY_EACH (word, words)
        TEXTS_ADD(to, fill(launcher, place, *word));
}

static void add_place(const struct launcher *launcher, const struct launch_place *place,
                      struct texts *settings) {
    const struct job_address *address = place->node->address;
    TEXTS_ADD(settings, cli_format("RANK=%u", place->rank),
              cli_format("WORLD_SIZE=%u", launcher->ranks),
              cli_format("LOCAL_RANK=%u", place->local_rank),
              cli_format("LOCAL_WORLD_SIZE=%u", place->node->remote->slots),
              cli_format("NODE_RANK=%u", place->node_rank),
              cli_format("BRAID_JOB=%s", launcher->job->name));
    const char *leaf = cluster_leaf_of(&launcher->remembered, place->node->remote->host);
    if (leaf)
        TEXTS_ADD(settings, cli_format("BRAID_LEAF=%s", leaf));
    if (!address)
        return;
    TEXTS_ADD(settings, cli_format("MASTER_ADDR=%s", address_of(place->master)),
              cli_format("MASTER_PORT=%u", master_port(launcher->job, place)));
    launch_settings_for_network(settings, address->device, address->address);
}

/* The library to preload, or "" for none. */
static const char *library_of(const struct launch_job *job, const struct launch_node *node) {
    if (job->on_nccl)
        return job->nccl_library ? job->nccl_library : "";
    return job->image ? LAUNCH_MOUNTED_LIBRARY : node->remote->library;
}

static void add_library(const struct launch_job *job, const struct launch_node *node,
                        struct texts *settings) {
    const char *library = library_of(job, node);
    /* Python would hold its lines back, and the supervisor knows NCCL by its threads' names. */
    TEXTS_ADD(settings, "PYTHONUNBUFFERED=1", "NCCL_SET_THREAD_NAME=1");
    if (*library)
        launch_settings_for_library(settings, library);
    if (job->on_nccl)
        TEXTS_ADD(settings,
                  cli_format("BRAID_RUN_LIBRARY=%s", *library ? library : "libnccl.so.2"));
    /* A login by ssh lacks what the user has activated, such as a virtual environment. */
    if (!job->image && job->origin.path && strcmp(job->origin.path, node->facts.path) != 0)
        TEXTS_ADD(settings, cli_format("PATH=%s:%s", job->origin.path, node->facts.path));
}

void launch_rank_describe(const struct launcher *launcher, const struct launch_place *place,
                          struct texts *settings, struct texts *command) {
    const struct launch_job *job = launcher->job;
    const struct launch_node *node = place->node;
    const char *braid = job->image ? LAUNCH_MOUNT "/bin/braid" : node->remote->command;
    const char *program = job->program.items[0];
    /* Of two values for a name, the later wins. */
    texts_add_all(settings, node->nccl_settings);
    texts_add_all(settings, job->origin.settings);
    add_place(launcher, place, settings);
    if (place->master->facts.id)
        TEXTS_ADD(settings, cli_format(LAUNCH_ID_SETTING "=%s", place->master->facts.id));
    if (!job->own)
        add_library(job, node, settings);
    add_filled(launcher, place, job->settings, settings);

    bool audited = !job->own && !job->on_nccl && !job->any_nccl;
    TEXTS_ADD(command, braid, "run-rank", job->service ? "service" : "job",
              audited ? "braid" : "any", job->own ? "" : library_of(job, node),
              strcmp(program, "braid") == 0 ? braid : fill(launcher, place, program));
    for (uint32_t i = 1; i < job->program.count; i++)
        *ARRAY_ADD(*command) = fill(launcher, place, job->program.items[i]);
    add_filled(launcher, place, place->rank ? job->worker_arguments : job->head_arguments, command);
    if (job->image)
        launch_docker_wrap(launcher, place, settings, command);
}

bool launch_id_take(struct bootstrap_id *id) {
    const char *text = getenv(LAUNCH_ID_SETTING);
    return text && strlen(text) == 2 * sizeof *id &&
           sodium_hex2bin(id->bytes, sizeof *id, text, 2 * sizeof *id, NULL, NULL, NULL) == 0;
}
