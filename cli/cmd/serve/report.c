/* The plan, and the endpoint. */
#include "cmd/serve/serve.h"

static const struct serve_node *node_of_rank(const struct serve *serve, uint32_t rank) {
    return &serve->nodes[serve->split.order[rank]];
}

/* Groups are parted by a bar. */
static const char *ranks_text(const struct serve *serve) {
    const char *text = NULL;
    for (uint32_t rank = 0; rank < serve->count; rank++)
        text = cli_join(text, rank % serve->split.tensor ? ", " : " | ",
                        node_of_rank(serve, rank)->remote->name);
    return text;
}

static const char *supply_text(const char *fetched, const char *receivers) {
    if (!fetched && !receivers)
        return "on every node";
    return cli_format("%s%s%s", fetched ? fetched : "here", receivers ? "; to send to " : "",
                      receivers ? receivers : "");
}

void serve_show_plan(struct serve *serve, FILE *file) {
    const struct serve_model *model = &serve->model;
    const struct serve_split *split = &serve->split;
    const char *lack_model = NULL;
    const char *lack_image = NULL;
    SERVE_EACH (node, serve) {
        if (node != serve->head && !node->whole)
            lack_model = cli_join(lack_model, ", ", node->remote->name);
        if (node != serve->head && serve_lacks_image(serve, node))
            lack_image = cli_join(lack_image, ", ", node->remote->name);
    }
    uint64_t missing = (uint64_t)serve->head->missing;
    fprintf(file, "Model    %s%s%.8s: %s\n", cli_printable(model->name),
            model->commit ? " at " : "", model->commit ? model->commit : "",
            supply_text(missing ? cli_format("%s to fetch", cli_size_text(missing)) : NULL,
                        lack_model));
    if (serve->options.image)
        fprintf(file, "Engine   %s, in %s: %s\n", serve->options.engine->name, serve->options.image,
                supply_text(serve->head->facts.has_image ? NULL : "to fetch", lack_image));
    else
        fprintf(file, "Engine   %s, with no container\n", serve->options.engine->name);
    fprintf(file, "Nodes    %s: %s\n", map_shape(&serve->map), ranks_text(serve));
    fprintf(file, "Split    tensor parallel %u, pipeline parallel %u%s%s\n", split->tensor,
            split->pipeline,
            split->replicas > 1 ? cli_format(", in %u replicas", split->replicas) : "",
            split->reason ? cli_format(": %s", split->reason) : "");
    fprintf(file, "Memory   on each node:\n%s", serve_sums_text(serve));
    fprintf(file, "Service  %s, at %s%s%s%s\n", serve->options.name, serve_url(serve),
            serve->options.lan ? ", with a key" : "",
            serve->options.at_boot ? ", also after a boot" : "",
            serve->replaces ? "; it replaces the one that is running" : "");
}

static struct texts command_of(const struct launch_job *job, struct texts more) {
    struct texts words = {0};
    texts_add_all(&words, job->program);
    texts_add_all(&words, more);
    return words;
}

static struct texts settings_of(const struct launch_job *job) {
    struct texts shown = {0};
    ARRAY_EACH (setting, job->settings) {
        const char *name = launch_setting_name(*setting);
        TEXTS_ADD(&shown, ARRAY_FIND(job->unlisted, name) ? name : *setting);
    }
    return shown;
}

static void show_job(const struct serve *serve, const struct launch_job *job) {
    printf("Settings %s\n", texts_quote(settings_of(job)));
    if (job->image)
        printf("Docker   %s\n", texts_quote(job->docker_flags));
    printf("Head     %s\n", texts_quote(command_of(job, job->head_arguments)));
    if (serve->count > 1)
        printf("Workers  %s\n", texts_quote(command_of(job, job->worker_arguments)));
}

static const char *curl_line(const struct serve *serve) {
    struct serve_question request = serve_question_for(serve, false);
    const char *key =
        cli_format(" -H \"Authorization: Bearer $(cat %s)\"", cli_quote(serve_key_path()));
    return cli_format("curl %s%s%s -H 'Content-Type: application/json' -d %s", serve_url(serve),
                      request.path + strlen("/v1"), serve->options.lan ? key : "",
                      cli_quote(request.body));
}

SCHEMA(serve_memory,
    NUMBER(total), NUMBER(engine), NUMBER(weights), NUMBER(working), NUMBER(token), NUMBER(tokens));
SCHEMA(serve_rank, TEXT(name), TEXT(root), NUMBER(missing_bytes));
SCHEMA(serve_summary,
    TEXT(name), TEXT(url), TEXT(model), TEXT(commit, DEFAULTED), FLAG(ready),
    TEXT(key_file, DEFAULTED), TEXT(engine), TEXT(image, DEFAULTED), NUMBER(tensor), NUMBER(pipeline),
    TEXT(reason, DEFAULTED), ARRAY(serve_rank, nodes), STRUCT(serve_memory, memory),
    TEXTS(settings), TEXTS(head), TEXTS(workers));

static int print_json(const struct serve *serve, const struct launch_job *job) {
    const struct serve_sums *sums = &serve->split.sums;
    struct serve_summary summary = {.name = job->name,
                                    .url = serve_url(serve),
                                    .model = serve_question_for(serve, true).model,
                                    .commit = serve->model.commit,
                                    .ready = !serve->options.dry_run,
                                    .key_file = serve->options.lan ? serve_key_path() : NULL,
                                    .engine = serve->options.engine->name,
                                    .image = job->image,
                                    .tensor = serve->split.tensor,
                                    .pipeline = serve->split.pipeline,
                                    .reason = serve->split.reason,
                                    .memory = {(int64_t)sums->total, (int64_t)sums->share,
                                               (int64_t)sums->weights, (int64_t)sums->working,
                                               (int64_t)sums->token, (int64_t)sums->tokens},
                                    .settings = settings_of(job),
                                    .head = command_of(job, job->head_arguments),
                                    .workers = command_of(job, job->worker_arguments)};
    for (uint32_t rank = 0; rank < serve->count; rank++) {
        const struct serve_node *node = node_of_rank(serve, rank);
        *ARRAY_ADD(summary.nodes) =
            (struct serve_rank){node->remote->name, node->root, node->missing};
    }
    return cli_json_print(stdout, schema_pack(&serve_summary_schema, &summary));
}

int serve_report(struct serve *serve, const struct launch_job *job) {
    if (serve->options.json)
        return print_json(serve, job);
    if (serve->options.dry_run) {
        serve_show_plan(serve, stdout);
        show_job(serve, job);
        return cli_flush(stdout, "plan");
    }
    printf("%s answers at %s\n\n  %s\n\n", cli_printable(serve_question_for(serve, true).model),
           serve_url(serve), curl_line(serve));
    printf("It starts again after a failure. See `braid status`, `braid logs %s` and `braid stop "
           "%s`.\n",
           job->name, job->name);
    return cli_flush(stdout, "endpoint");
}
