/* Brings the image and the model to this node, and from here to the others by `braid cp`. */
#include "cmd/serve/serve.h"

#include <sodium.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#define USUAL_CACHE "~/.cache/huggingface/hub"

/* Users' homes may differ. */
static const char *same_place(const char *path) {
    const char *home = cli_getenv("HOME");
    return *home && cli_starts_with(path, cli_format("%s/", home))
               ? cli_format("~%s", path + strlen(home))
               : path;
}

static const char *short_digest(const char *text) {
    uint8_t digest[crypto_generichash_BYTES_MIN];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)text, strlen(text), NULL, 0);
    return cli_hex(digest, 4);
}

/* A folder's copy is Braid's own, since the same path on another node may hold other work. A new
 * list of files gets a new copy, so that no shard of an earlier one is loaded. */
static const char *place_for_copy(const struct serve_model *model) {
    struct texts names = {0};
    ARRAY_EACH (file, model->files)
        TEXTS_ADD(&names, file->path);
    return cli_format("~/.cache/braid/models/%s-%s/%s", model->name, short_digest(model->root),
                      short_digest(texts_join(names, "\n")));
}

static const struct holding *choose_place(const struct serve *serve, const struct holding *places) {
    if (places[0].whole || places[1].whole)
        return &places[!places[0].whole];
    return &places[!(serve->model.repository && places[0].writable)];
}

int serve_locate(struct serve *serve) {
    const struct serve_model *model = &serve->model;
    struct remote *remote = &serve->map.remote;
    struct texts places = {0};
    TEXTS_ADD(&places, same_place(model->root),
              model->repository ? USUAL_CACHE : place_for_copy(model));
    struct holding_reply *replies =
        remote_call(remote, "looking for the model", false,
                    REQUEST("holding", holding_request, places, model->folder, model->files),
                    &holding_reply_schema, MAP_PATIENCE);
    if (remote_count_faults(remote))
        return CLI_FAULT;
    SERVE_EACH (node, serve) {
        const struct holding *found = replies[node - serve->nodes].places.items;
        struct holding place = node == serve->head
                                   ? serving_holding(model->root, model->folder, model->files)
                                   : *choose_place(serve, found);
        node->has_copy = !model->repository && place.path == found[1].path;
        node->root = place.path;
        node->whole = place.whole;
        node->missing = place.missing;
        node->disk_free = place.disk_free;
    }
    return CLI_OK;
}

bool serve_lacks_image(const struct serve *serve, const struct serve_node *node) {
    return serve->options.image &&
           (!node->facts.has_image ||
            !schema_equal(&texts_schema, &node->facts.layers, &serve->head->facts.layers));
}

/* It has the terminal, for its progress. Only the endpoint goes to stdout. */
static bool run_in_sight(const char *line) {
    pid_t pid;
    int status = -1;
    char *words[] = {"sh", "-c", cli_format("exec >&2; %s", line), NULL};
    errno = posix_spawn(&pid, "/bin/sh", NULL, NULL, words, environ);
    if (errno)
        return CLI_FAIL(false, "cannot start a process: %m");
    return waitpid(pid, &status, 0) == pid && status == 0;
}

static bool copy(const struct serve *serve, const char *what, struct texts words,
                 const bool *chosen) {
    const char *names = NULL;
    for (uint32_t i = 0; i < serve->count; i++)
        if (chosen[i])
            names = cli_join(names, ", ", serve->nodes[i].remote->name);
    if (!names)
        return true;
    cli_say("sending %s to %s", what, names);
    return run_in_sight(
               serve_line_for(serve, remote_own_command(), TEXTS_OF("cp"), words, chosen)) ||
           CLI_FAIL(false, "%s has not reached every node", what);
}

static int supply_image(struct serve *serve) {
    const char *image = serve->options.image;
    bool chosen[REMOTE_NODES_MAX] = {0};
    if (!serve->head->facts.has_image) {
        cli_say("fetching the image %s", image);
        if (!run_in_sight(cli_format("exec docker pull %s", cli_quote(image))))
            return CLI_FAIL(CLI_FAULT, "Docker cannot fetch %s; --image names another", image);
        if (serve_survey(serve) != CLI_OK)
            return CLI_FAULT;
    }
    SERVE_EACH (node, serve)
        chosen[node - serve->nodes] = serve_lacks_image(serve, node);
    return copy(serve, "the image", TEXTS_OF("--image", image), chosen) ? CLI_OK : CLI_FAULT;
}

static void include(struct texts *words, const char *path) {
    char *pattern = cli_new(2 * strlen(path) + 1, 1);
    for (char *end = pattern; *path; *end++ = *path++)
        if (strchr("*?[\\", *path))
            *end++ = '\\';
    TEXTS_ADD(words, cli_format("--include=/%s", pattern));
}

/* The cache may hold other revisions, and a folder other forms of the weights. */
static struct texts words_to_send(const struct serve_model *model, const char *root) {
    struct texts words = {0};
    const char *below = model->repository ? cli_format("/%s", model->repository) : "";
    ARRAY_EACH (file, model->files)
        include(&words, model->repository ? cli_format("snapshots/%s/%s", model->commit, file->path)
                                          : file->path);
    if (!model->repository)
        TEXTS_ADD(&words, "--force"); /* the copy is Braid's own */
    TEXTS_ADD(&words, cli_format("%s%s", model->root, below), cli_format("%s%s", root, below));
    return words;
}

/* In each node's own words, so that nodes with different homes share one broadcast. */
static const char *target_for(const struct serve_node *node) {
    const char *home = cli_format("%s/", node->facts.home);
    return cli_starts_with(node->root, home) ? cli_format("~/%s", node->root + strlen(home))
                                             : node->root;
}

int serve_supply(struct serve *serve) {
    struct texts targets = {0};
    if (serve->options.image && supply_image(serve) != CLI_OK)
        return CLI_FAULT;
    if (serve->model.repository && serve_download(&serve->model) != CLI_OK)
        return CLI_FAULT;
    SERVE_EACH (node, serve)
        (void)ARRAY_PUT(targets, target_for(node));
    ARRAY_EACH (target, targets) {
        bool chosen[REMOTE_NODES_MAX] = {0};
        SERVE_EACH (node, serve)
            chosen[node - serve->nodes] =
                node != serve->head && !node->whole && strcmp(target_for(node), *target) == 0;
        if (!copy(serve, "the model", words_to_send(&serve->model, *target), chosen))
            return CLI_FAULT;
    }
    return CLI_OK;
}

/* The launcher drops the model's pages before each start. Those of other users' files, such as
 * Docker's, need root, and this asks for no password. */
static void free_page_cache(struct serve *serve) {
    struct remote *remote = &serve->map.remote;
    bool needed = false;
    SERVE_EACH (node, serve) {
        bool crowded =
            node->facts.unified && node->facts.memory_free < (int64_t)serve->split.sums.share;
        node->remote->request = crowded ? BARE_REQUEST("drop-caches") : NULL;
        needed |= crowded;
    }
    if (!needed)
        return;
    (void)remote_gain_root(remote, false);
    (void)remote_ask(remote, "freeing the page cache", true, EACH_ITS_OWN, MAP_PATIENCE);
}

static const char *line_to_prepare(const struct serve *serve, const struct serve_node *node) {
    const struct serve_model *model = &serve->model;
    const char *root = cli_quote(node->root);
    const char *line =
        cli_format("set -e; cd; own=" SERVE_FOLDER "/%s; mkdir -p $own/home; ln -sfT %s $own/model",
                   serve->options.name, root);
    if (node->has_copy)
        return cli_format(
            "%s; for old in \"$(dirname %s)\"/*; do [ \"$old\" -ef %s ] || rm -rf \"$old\"; done",
            line, root, root);
    if (!model->revision)
        return line;
    /* With this the node can serve the model offline too. One that it has is its user's. */
    const char *ref = cli_format("%s/%s/refs/%s", node->root, model->repository, model->revision);
    return cli_format("%s; ref=%s; [ -e \"$ref\" ] || { mkdir -p \"${ref%%/*}\" && printf %%s %s "
                      ">\"$ref\"; } || :",
                      line, cli_quote(ref), cli_quote(model->commit));
}

int serve_prepare(struct serve *serve) {
    struct remote *remote = &serve->map.remote;
    int status = CLI_OK;
    SERVE_EACH (node, serve)
        node->remote->task = (struct remote_task){.line = line_to_prepare(serve, node)};
    remote_run_all(remote, NULL, MAP_PATIENCE);
    REMOTE_EACH (node, remote)
        if (node->task.status)
            status = CLI_FAIL(CLI_FAULT, "%s: %s", node->name, remote_task_complaint(&node->task));
    if (status == CLI_OK)
        free_page_cache(serve);
    return remote_count_faults(remote) ? CLI_FAULT : status;
}
