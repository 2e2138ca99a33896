/* Finds a model in a folder, on the hub or in the cache, and chooses the files that engines read.
 */
#include "cmd/serve/model.h"

#include <fnmatch.h>
#include <fts.h>
#include <sys/stat.h>

/* The forms of weights, in order of preference. A repository often has several. */
static const struct form {
    const char *files, *unless, *index;
} forms[] = {
    {"*.safetensors", "consolidated*", "model.safetensors.index.json"},
    {"consolidated*.safetensors", "", "consolidated.safetensors.index.json"},
    {"pytorch_model*.bin", "", "pytorch_model.bin.index.json"},
};

/* Or NULL. */
static char *real_path(const char *path) {
    char *real = realpath(path, NULL);
    return real ? cli_keep(real) : NULL;
}

static bool is_of(const struct form *form, const char *path) {
    return fnmatch(form->files, path, FNM_PATHNAME) == 0 && fnmatch(form->unless, path, 0) != 0;
}

/* Weights in some other form than the chosen one. Small ones belong to tokenizers and heads. */
static bool is_spare(const struct serving_file *file) {
    const char *weights =
        "*.@(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite)";
    return file->size > 32 << 20 && fnmatch(weights, file->path, FNM_EXTMATCH) == 0;
}

static const struct form *find_form(struct serving_files files) {
    for (const struct form *form = forms; form < forms + COUNT_OF(forms); form++)
        ARRAY_EACH (file, files)
            if (is_of(form, file->path))
                return form;
    return NULL;
}

static const char *path_of(const struct serve_model *model, const char *file) {
    return model->repository ? cli_format("%s/%s/%s", model->root, model->folder, file)
                             : cli_format("%s/%s", model->root, file);
}

/* A copy or a download that was cut short lacks shards that the index names. */
static const char *check_shards(const struct serve_model *model, const struct form *form) {
    const char *tensor;
    const json_t *shard;
    json_t *index = cli_json_keep(json_load_file(path_of(model, form->index), 0, NULL));
    json_object_foreach (json_object_get(index, "weight_map"), tensor, shard)
        if (json_is_string(shard) && !ARRAY_FIND(model->files, json_string_value(shard)))
            return cli_format("it lacks %s, which %s names",
                              cli_printable(json_string_value(shard)), form->index);
    ARRAY_EACH (file, model->files)
        if (is_of(form, file->path) && file->size < 1024 &&
            cli_starts_with(cli_file_line(path_of(model, file->path)), "version https://git-lfs"))
            return cli_format("%s is only a pointer; run `git lfs pull` there", file->path);
    return NULL;
}

static const char *choose_files(struct serve_model *model, bool is_here) {
    struct serving_files all = model->files;
    const struct form *form = find_form(all);
    if (!form)
        return "it has no weights in safetensors or PyTorch's form; GGUF is not served";
    model->files = (struct serving_files){0};
    model->weight_bytes = 0;
    ARRAY_EACH (file, all) {
        if (is_of(form, file->path))
            model->weight_bytes += (uint64_t)file->size;
        if (is_of(form, file->path) || !is_spare(file))
            *ARRAY_ADD(model->files) = *file;
    }
    ARRAY_SORT(model->files);
    return is_here ? check_shards(model, form) : NULL;
}

/* Mistral's own form has params.json. */
static const char *read_config(struct serve_model *model) {
    const struct serving_file *file = ARRAY_FIND(model->files, "config.json");
    size_t size = 0;
    if (!file && !(file = ARRAY_FIND(model->files, "params.json")))
        return "it has no config.json";
    const char *path = path_of(model, file->path);
    char *text = cli_file_read(path, HF_CONFIG_MAX, &size);
    if (file->blob && (!text || size != (size_t)file->size)) {
        struct hub_failure failure = hub_read(model, file->path, &text, &size);
        if (failure.why)
            return failure.why;
        path = cli_format("%s of %s", file->path, model->name);
    }
    if (!text)
        return cli_format("cannot read %s: %m", path);
    model->config = hf_config_parse(path, text, size);
    return NULL;
}

/* A container sees only the root, and so does a copy. */
static const char *add_file(struct serve_model *model, const FTSENT *entry, const char *path) {
    const char *real = real_path(entry->fts_path);
    const char *root = real_path(model->root);
    if (!real || !root || !cli_starts_with(real, cli_format("%s/", root)))
        return cli_format("%s leads out of its folder, to %s; serve a copy made by `cp -rL`", path,
                          real ? real : "nothing");
    if (model->files.count == MODEL_FILES_MAX)
        return cli_format("it has more than %d files", MODEL_FILES_MAX);
    *ARRAY_ADD(model->files) =
        (struct serving_file){.path = path,
                              .size = entry->fts_statp->st_size,
                              .time = model->repository ? 0 : MAX(entry->fts_statp->st_mtime, 1)};
    return NULL;
}

/* Hidden folders, such as .git and .cache, are left out. */
static const char *list_folder(struct serve_model *model) {
    char *top = cli_format("%s", path_of(model, "."));
    const char *why = NULL;
    FTS *walk = fts_open((char *[]){top, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return cli_format("%m");
    model->files = (struct serving_files){0};
    for (FTSENT *entry; !why && (entry = fts_read(walk));) {
        const char *path =
            entry->fts_level ? cli_format("%s", entry->fts_path + strlen(top) + 1) : top;
        if (entry->fts_level && entry->fts_name[0] == '.')
            fts_set(walk, entry, FTS_SKIP);
        else if (entry->fts_info == FTS_F)
            why = add_file(model, entry, path);
        else if (entry->fts_info == FTS_SLNONE)
            why = cli_format("%s is a link that leads nowhere", path);
        else if (entry->fts_errno)
            why = cli_format("cannot read %s: %s", path, strerror(entry->fts_errno));
    }
    fts_close(walk);
    return why;
}

static const char *read_folder(struct serve_model *model) {
    const char *why = list_folder(model);
    if (!why)
        why = choose_files(model, true);
    return why ? why : read_config(model);
}

static void set_commit(struct serve_model *model, const char *commit) {
    model->commit = commit;
    model->folder = cli_format("%s/snapshots/%s", model->repository, commit);
}

/* A snapshot's links lead to the blobs above it, so it is taken as a part of its cache. A
 * repository's own folder stands for its main snapshot. */
static const char *find_in_folder(struct serve_model *model, char *real) {
    const char *commit = CLI_READ("%s/refs/main", real);
    char *snapshot = *commit ? real_path(cli_format("%s/snapshots/%s", real, commit)) : NULL;
    real = snapshot ? snapshot : real;
    struct texts parts = texts_split_at(real, "/");
    const char **last = &parts.items[parts.count - 1];
    model->root = real;
    model->folder = ".";
    model->name = *last;
    if (parts.count < 5 || strcmp(last[-1], "snapshots") != 0 ||
        !cli_starts_with(last[-2], "models--"))
        return read_folder(model);
    model->repository = last[-2];
    set_commit(model, *last);
    real[strlen(real) - strlen(model->folder) - 1] = '\0';
    const char *name = model->repository + strlen("models--");
    const char *dashes = strstr(name, "--");
    model->name = dashes ? cli_format("%.*s/%s", (int)(dashes - name), name, dashes + 2) : name;
    return read_folder(model);
}

static const char *find_in_cache(struct serve_model *model, const char *revision) {
    struct stat status;
    const char *named = CLI_READ("%s/%s/refs/%s", model->root, model->repository, revision);
    set_commit(model, *named ? named : revision);
    model->revision = *named ? revision : NULL;
    if (stat(path_of(model, "."), &status) != 0)
        return cli_format("%s does not hold it", model->root);
    const char *why = read_folder(model);
    return why ? cli_format("in %s, %s", model->root, why) : NULL;
}

/* The cache serves when the hub cannot be asked, and when a token that it once took is gone. */
static const char *find_by_name(struct serve_model *model, const char *revision) {
    struct hub_failure failure = {.why = "HF_HUB_OFFLINE is set"};
    model->root = hub_cache();
    model->repository =
        cli_format("models--%s", texts_join(texts_split_at(model->name, "/"), "--"));
    if (*model->root != '/')
        model->root = cli_format("%s/%s", real_path("."), model->root);
    model->root = serving_cache_of(model->root, model->repository);
    if (!hub_is_offline())
        failure = hub_list(model, revision);
    if (!failure.why) {
        set_commit(model, model->commit);
        model->revision = cli_starts_with(model->commit, revision) ? NULL : revision;
        const char *why = choose_files(model, false);
        return why ? why : read_config(model);
    }
    const char *why = find_in_cache(model, revision);
    if (why)
        return cli_format("%s; and %s", failure.why, why);
    if (!hub_is_offline())
        cli_say("taking the model from the cache, after this failure: %s", failure.why);
    return NULL;
}

static bool is_hub_name(const char *name) {
    const char *part = "[[:alnum:]_]*([[:alnum:]_.-])";
    return strlen(name) < 200 && !strstr(name, "..") &&
           fnmatch(cli_format("%s?(/%s)", part, part), name, FNM_EXTMATCH) == 0;
}

/* A name is often pasted as its page's address. */
static const char *without_address(const char *typed) {
    ARRAY_EACH (site, TEXTS_OF("https://huggingface.co/", "huggingface.co/", "hf.co/", "hf://"))
        if (cli_starts_with(typed, *site))
            typed += strlen(*site);
    return cli_format("%.*s", (int)strlen(typed) - cli_ends_with(typed, "/"), typed);
}

int serve_model_find(const char *typed, const char *revision, struct serve_model *model) {
    struct stat status;
    char *real = real_path(typed);
    *model = (struct serve_model){.name = without_address(typed)};
    if (!real && !is_hub_name(model->name))
        return CLI_FAIL(CLI_USAGE,
                        "'%s' is neither a folder (%m) nor a name such as Qwen/Qwen3-32B",
                        cli_printable(typed));
    if (real && (stat(real, &status) != 0 || !S_ISDIR(status.st_mode)))
        return CLI_FAIL(
            CLI_USAGE, "%s is a file; give the folder that has config.json and the weights", typed);
    if (real && revision)
        return CLI_FAIL(CLI_USAGE, "%s is a folder, so it has no --revision", typed);
    if (revision && (!*revision || strstr(revision, "..")))
        return CLI_FAIL(CLI_USAGE, "'%s' is no branch, tag or commit", cli_printable(revision));
    const char *why =
        real ? find_in_folder(model, real) : find_by_name(model, revision ? revision : "main");
    return why ? CLI_FAIL(CLI_FAULT, "cannot serve %s: %s", typed, why) : CLI_OK;
}

bool serve_model_chats(const struct serve_model *model) {
    json_t *tokenizer =
        cli_json_keep(json_load_file(path_of(model, "tokenizer_config.json"), 0, NULL));
    return ARRAY_FIND(model->files, "chat_template.jinja") ||
           ARRAY_FIND(model->files, "chat_template.json") ||
           json_object_get(tokenizer, "chat_template");
}
