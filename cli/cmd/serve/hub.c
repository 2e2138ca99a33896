/* Requests to Hugging Face's hub. curl makes them, so the system's proxies and certificates hold.
 */
#include "cmd/serve/model.h"

#include <ctype.h>
#include <strings.h>

#include "ssh/remote.h"

enum { PAGES_MAX = 100 };

SCHEMA(hub_revision, TEXT(sha));
SCHEMA(hub_lfs, TEXT(oid));
SCHEMA(hub_entry,
    TEXT(type), TEXT(path), TEXT(oid), NUMBER(size, OPTIONAL), POINTER(hub_lfs, lfs, OPTIONAL));
SCHEMA_LIST(hub_entries, hub_entry);

static const char *variable_or(const char *name, const char *otherwise) {
    const char *value = *cli_getenv(name) ? cli_getenv(name) : otherwise;
    return cli_starts_with(value, "~/") ? cli_format("%s%s", cli_getenv("HOME"), value + 1) : value;
}

static const char *hub_home(void) {
    return variable_or("HF_HOME",
                       cli_format("%s/huggingface", variable_or("XDG_CACHE_HOME", "~/.cache")));
}

const char *hub_cache(void) {
    return variable_or("HF_HUB_CACHE",
                       variable_or("HUGGINGFACE_HUB_CACHE", cli_format("%s/hub", hub_home())));
}

bool hub_is_offline(void) {
    ARRAY_EACH (yes, TEXTS_OF("1", "on", "yes", "true"))
        if (strcasecmp(cli_getenv("HF_HUB_OFFLINE"), *yes) == 0)
            return true;
    return false;
}

static const char *endpoint(void) {
    char *url = cli_format("%s", variable_or("HF_ENDPOINT", "https://huggingface.co"));
    while (cli_ends_with(url, "/"))
        url[strlen(url) - 1] = '\0';
    return url;
}

/* The variable, or else what `hf auth login` has stored; or "". */
static const char *token(void) {
    const char *file = variable_or("HF_TOKEN_PATH", cli_format("%s/token", hub_home()));
    return cli_printable(cli_trim(cli_format("%s", variable_or("HF_TOKEN", cli_file_line(file)))));
}

static const char *escaped(const char *text, const char *kept) {
    char *encoded = cli_new(3 * strlen(text) + 1, 1);
    for (char *end = encoded; *text; text++) {
        bool plain = isalnum((unsigned char)*text) || strchr("-._~", *text) || strchr(kept, *text);
        end += sprintf(end, plain ? "%c" : "%%%02X", (unsigned char)*text);
    }
    return encoded;
}

/* The token goes by stdin, and curl keeps it from any other host to which it is redirected. */
static bool start(const char *url, int64_t offset, struct remote_process *process) {
    struct remote *here = remote_here();
    const char *line = cli_format(
        "exec curl -q -sS --fail --location --globoff --proto =http,https --connect-timeout 10 "
        "--speed-limit 1 --speed-time 120 --user-agent braid/" BRAID_VERSION
        " --header @- --dump-header /dev/stderr --continue-at %jd --url %s",
        offset, cli_quote(url));
    if (!remote_spawn(here, here->nodes, line, false, process))
        return false;
    const char *header = *token() ? cli_format("Authorization: Bearer %s\n", token()) : "";
    channel_send_raw(&process->channel, header, strlen(header));
    while (channel_backlog(&process->channel) && process->status < 0)
        remote_poll(&process, 1, -1, 10);
    channel_close_output(&process->channel);
    return true;
}

static struct texts headers_of(const struct remote_process *process) {
    const struct queue *errors = &process->errors;
    const char *front = errors->bytes ? (const char *)queue_front(errors) : "";
    return texts_split_at(cli_format("%.*s", (int)queue_length(errors), front), "\r\n");
}

static const char *refusal(int status) {
    if (status == 401 && !*token())
        return "no such model is public; check its name, or set HF_TOKEN for a gated or private "
               "one";
    if (status == 401)
        return "it does not accept the token for this model; check the name, and HF_TOKEN";
    if (status == 403)
        return "it denies access; a gated model needs HF_TOKEN, and its terms accepted on its page";
    return status == 404 ? "it has no such model, revision or file" : "it has failed";
}

struct hub_failure hub_close(struct remote_process *process) {
    struct hub_failure failure = {0};
    const char *said = "curl was ended";
    ARRAY_EACH (line, headers_of(process)) {
        if (cli_starts_with(*line, "HTTP/") && strchr(*line, ' '))
            failure.status = (int)strtol(strchr(*line, ' '), NULL, 10);
        if (cli_starts_with(*line, "curl: "))
            said = cli_printable(*line);
    }
    int ending = remote_reap(process, 0);
    if (ending == 127)
        failure.why = "curl is not installed; run `sudo apt install curl`";
    else if (ending && failure.status >= 400)
        failure.why =
            cli_format("%s answers %d: %s", endpoint(), failure.status, refusal(failure.status));
    else if (ending)
        failure.why = cli_format("from %s: %s", endpoint(), said);
    return failure;
}

/* The query of the next page, or NULL. A mirror's links name the hub itself, so the rest is left.
 */
static const char *next_page(const struct remote_process *process) {
    ARRAY_EACH (line, headers_of(process)) {
        const char *query = strchr(*line, '?');
        if (strncasecmp(*line, "link:", 5) == 0 && query && strstr(*line, "rel=\"next\""))
            return cli_format("%.*s", (int)strcspn(query, ">"), query);
    }
    return NULL;
}

struct page {
    char *text;
    size_t size;
    const char *next;
};

static struct hub_failure get(const char *url, struct page *page) {
    struct remote_process curl;
    struct queue *body = &curl.channel.received;
    if (!start(url, 0, &curl))
        return (struct hub_failure){.why = "curl cannot be started"};
    while (curl.status < 0 && queue_length(body) <= HF_CONFIG_MAX)
        remote_poll(&(struct remote_process *){&curl}, 1, -1, 100);
    page->size = queue_length(body);
    channel_append(body, "", 1);
    page->text = cli_copy(queue_front(body), page->size + 1);
    page->next = next_page(&curl);
    struct hub_failure failure = hub_close(&curl);
    if (page->size > HF_CONFIG_MAX)
        failure.why = cli_format("%s is over %s", url, cli_size_text(HF_CONFIG_MAX));
    return failure;
}

static struct hub_failure malformed(const char *why) {
    return (struct hub_failure){
        cli_format("%s does not answer as a hub does: %s", endpoint(), cli_printable(why)), 200};
}

static struct hub_failure get_json(const char *url, const struct schema *schema, void *value,
                                   struct page *page) {
    struct hub_failure failure = get(url, page);
    if (failure.why)
        return failure;
    json_t *json = cli_json_keep(json_loadb(page->text, page->size, 0, NULL));
    const char *why = json ? schema_unpack(schema, json, value) : "it is not JSON";
    return why ? malformed(why) : failure;
}

/* These and the paths become the names of files. */
static bool is_digest(const char *text) {
    return (strlen(text) == 40 || strlen(text) == 64) && !text[strspn(text, "0123456789abcdef")];
}

static bool stays_inside(const char *path) {
    ARRAY_EACH (part, texts_split_at(path, "/"))
        if (!**part || strcmp(*part, ".") == 0 || strcmp(*part, "..") == 0)
            return false;
    return strcmp(path, cli_printable(path)) == 0;
}

static struct hub_failure add_files(struct serve_model *model, struct hub_entries entries) {
    ARRAY_EACH (entry, entries) {
        const char *blob = entry->lfs ? entry->lfs->oid : entry->oid;
        if (strcmp(entry->type, "file") != 0)
            continue;
        /* A gated model's digests are hidden from those who may not read it. */
        if (*blob == '*')
            return (struct hub_failure){cli_format("%s: %s", endpoint(), refusal(403)), 403};
        if (!stays_inside(entry->path) || !is_digest(blob) || entry->size < 0 ||
            entry->size > INT64_C(1) << 42)
            return malformed(cli_format("the entry for '%s' is not valid", entry->path));
        *ARRAY_ADD(model->files) =
            (struct serving_file){.path = entry->path, .size = entry->size, .blob = blob};
    }
    return (struct hub_failure){0};
}

struct hub_failure hub_list(struct serve_model *model, const char *revision) {
    struct hub_revision found = {.sha = ""};
    struct page page = {0};
    const char *api = cli_format("%s/api/models/%s", endpoint(), model->name);
    struct hub_failure failure = get_json(cli_format("%s/revision/%s", api, escaped(revision, "")),
                                          &hub_revision_schema, &found, &page);
    if (failure.why)
        return failure;
    if (!is_digest(found.sha))
        return malformed("its sha is no commit");
    model->commit = found.sha;
    page.next = "?recursive=true&expand=false";
    for (int pages = 0; page.next && !failure.why; pages++) {
        struct hub_entries entries = {0};
        if (pages == PAGES_MAX || model->files.count > MODEL_FILES_MAX)
            return malformed(cli_format("it lists more than %d files", MODEL_FILES_MAX));
        failure = get_json(cli_format("%s/tree/%s%s", api, found.sha, page.next),
                           &hub_entries_schema, &entries, &page);
        if (!failure.why)
            failure = add_files(model, entries);
    }
    return failure;
}

static const char *url_of(const struct serve_model *model, const char *path) {
    return cli_format("%s/%s/resolve/%s/%s", endpoint(), model->name, model->commit,
                      escaped(path, "/"));
}

struct hub_failure hub_read(const struct serve_model *model, const char *path, char **text,
                            size_t *size) {
    struct page page = {0};
    struct hub_failure failure = get(url_of(model, path), &page);
    *text = page.text;
    *size = page.size;
    return failure;
}

bool hub_open(const struct serve_model *model, const char *path, int64_t offset,
              struct remote_process *process) {
    return start(url_of(model, path), offset, process);
}
