/* How a model is split among the nodes, and whether it then fits in their memory. */
#include "cmd/serve/serve.h"

#include <math.h>

#define GIB (UINT64_C(1) << 30)
/* Of a node's memory. Owners of GB10s report lock-ups from 90%. */
#define SHARE_MAX 0.85
#define HEADROOM 0.08           /* stays available to the host, unless the user gives the share */
#define WORKING_BYTES (4 * GIB) /* activations, CUDA graphs and the like */
enum { TOKENS_MIN = 4096 };

static uint32_t given_size(const struct serve *serve, enum engine_flag flag) {
    const char *text = serve_given(serve, flag);
    const char *name = serve->options.engine->flags[flag][0];
    return text ? cli_option_number(name, text, 1, REMOTE_NODES_MAX) : 0;
}

static double given_share(const struct serve *serve) {
    char *end;
    const char *text = serve_given(serve, ENGINE_SHARE);
    double share = text ? strtod(text, &end) : 0;
    if (text && (*end || !(share > 0 && share <= 1)))
        cli_refuse("%s is '%s', and must be above 0 and at most 1",
                   serve->options.engine->flags[ENGINE_SHARE][0], text);
    return share;
}

/* vLLM takes "32k" for 32,000, "32K" for 32,768, and "auto" or -1 for whatever fits. */
static uint64_t tokens_needed(const struct serve *serve) {
    static const char units[] = "kKmM";
    static const double sizes[] = {1e3, 1 << 10, 1e6, 1 << 20};
    char *end;
    const char *text = serve_given(serve, ENGINE_CONTEXT);
    double tokens = text ? strtod(text, &end) : 0;
    if (!(tokens >= 1 && tokens < 1e9))
        return serve->shape.context ? MIN(serve->shape.context, TOKENS_MIN) : TOKENS_MIN;
    return (uint64_t)(tokens *
                      (*end && strchr(units, *end) ? sizes[strchr(units, *end) - units] : 1));
}

static uint64_t least_memory(const struct serve *serve) {
    int64_t least = INT64_MAX;
    for (uint32_t i = 0; i < serve->count; i++)
        least = MIN(least, serve->nodes[i].facts.memory_total);
    return (uint64_t)least;
}

/* For a node of the longest stage. */
static struct serve_sums sums_of(const struct serve *serve, uint32_t tensor, uint32_t pipeline) {
    const struct serve_shape *shape = &serve->shape;
    const char *type = serve_given(serve, ENGINE_CACHE_TYPE);
    struct serve_sums sums = {.total = least_memory(serve), .tokens_needed = tokens_needed(serve)};
    sums.share = (uint64_t)(serve->share * (double)sums.total);
    sums.weights = shape->weights / shape->layers * DIVIDE_UP(shape->layers, pipeline) / tensor;
    sums.working = MIN(WORKING_BYTES, sums.share / 8);
    /* Ranks that outnumber the KV heads each keep a whole one. */
    sums.token = (uint64_t)DIVIDE_UP(shape->caching_layers, pipeline) *
                 DIVIDE_UP(shape->kv_heads, tensor) * shape->cached_numbers *
                 (type && cli_starts_with(type, "fp8") ? 1 : 2);
    if (sums.share > sums.weights + sums.working)
        sums.tokens = (sums.share - sums.weights - sums.working) / sums.token;
    return sums;
}

static bool fits(struct serve_sums sums) {
    return sums.tokens >= sums.tokens_needed;
}

/* Why the model cannot be split so, or NULL. */
static const char *objection(const struct serve_shape *shape, uint32_t tensor, uint32_t pipeline) {
    ARRAY_EACH (part, shape->divided)
        if (part->count % tensor)
            return cli_format("its %u %s do not divide by %u", part->count, part->what, tensor);
    if (shape->kv_heads % tensor && tensor % shape->kv_heads)
        return cli_format("its %u KV heads do not divide by %u", shape->kv_heads, tensor);
    if (pipeline > shape->layers)
        return cli_format("its %u layers do not make %u stages", shape->layers, pipeline);
    return NULL;
}

/* A step's time falls with the tensor size and not with the stages, so the largest size wins: of
 * those that the model allows, that cables join, and that fit. If none fits, the roomiest does. */
static const char *choose_split(struct serve *serve, uint32_t nodes, uint32_t replicas) {
    struct serve_split *best = &serve->split;
    struct serve_split split = {.replicas = replicas};
    *best = (struct serve_split){0};
    for (split.tensor = nodes; split.tensor && !(best->tensor && fits(best->sums));
         split.tensor--) {
        if (nodes % split.tensor)
            continue;
        split.pipeline = nodes / split.tensor;
        split.sums = sums_of(serve, split.tensor, split.pipeline);
        const char *why = objection(&serve->shape, split.tensor, split.pipeline);
        if (!why && !serve_order(serve, &split))
            why = cli_format("cables do not join the nodes in groups of %u", split.tensor);
        if (!why && (!best->tensor || split.sums.tokens > best->sums.tokens))
            *best = split;
        if (!why)
            why = cli_format("with a tensor size of %u, the KV cache does not fit", split.tensor);
        split.reason = cli_join(split.reason, ", and ", why);
    }
    return best->tensor ? NULL : split.reason;
}

/* The user's sizes are the engine's to judge. */
static int settle_split(struct serve *serve) {
    struct serve_split *split = &serve->split;
    uint32_t tensor = given_size(serve, ENGINE_TENSOR);
    uint32_t pipeline = given_size(serve, ENGINE_PIPELINE);
    uint32_t replicas = given_size(serve, ENGINE_REPLICAS);
    replicas = MAX(replicas, 1);
    uint32_t nodes = serve->count / replicas;
    bool chooses = !tensor && !pipeline;
    if (!tensor)
        tensor = MAX(nodes / MAX(pipeline, 1), 1);
    if (!pipeline)
        pipeline = MAX(nodes / tensor, 1);
    uint32_t product = tensor * pipeline * replicas;
    if (product != serve->count)
        return CLI_FAIL(CLI_USAGE,
                        "the parallel sizes after the -- make %u ranks, which does not "
                        "suit %u nodes; --hosts chooses others",
                        product, serve->count);
    if (chooses) {
        const char *why = choose_split(serve, nodes, replicas);
        return why ? CLI_FAIL(CLI_FAULT,
                              "%s cannot be split among %u nodes: %s; --hosts chooses fewer",
                              serve->model.name, nodes, why)
                   : CLI_OK;
    }
    *split = (struct serve_split){.tensor = tensor,
                                  .pipeline = pipeline,
                                  .replicas = replicas,
                                  .reason = "as the arguments say",
                                  .sums = sums_of(serve, tensor, pipeline)};
    (void)serve_order(serve, split);
    return CLI_OK;
}

static const char *sum_line(char sign, uint64_t bytes, const char *what) {
    return cli_format("  %c %6.1f GiB  %s\n", sign, (double)bytes / GIB, what);
}

const char *serve_sums_text(const struct serve *serve) {
    const struct serve_sums *sums = &serve->split.sums;
    uint64_t used = sums->weights + sums->working;
    const char *share = cli_format("for the engine, %.0f%% of %.1f GiB", serve->share * 100,
                                   (double)sums->total / GIB);
    const char *weights =
        cli_format("of the %.1f GiB of weights", (double)serve->shape.weights / GIB);
    const char *text = cli_format("%s%s%s", sum_line(' ', sums->share, share),
                                  sum_line('-', sums->weights, weights),
                                  sum_line('-', sums->working, "for activations and graphs"));
    const char *rate = cli_format("tokens at %s each", cli_size_text(sums->token));
    if (fits(*sums))
        return cli_format(
            "%s%s", text,
            sum_line('=', sums->share - used,
                     cli_format("for the KV cache: about %ju %s", sums->tokens, rate)));
    uint64_t cache = sums->tokens_needed * sums->token;
    return cli_format(
        "%s%s%s", text,
        sum_line('-', cache, cli_format("for a KV cache of %ju %s", sums->tokens_needed, rate)),
        sum_line('=', used + cache - sums->share, "too much"));
}

/* Such as "it would fit on 4 nodes; ", or "". */
static const char *nodes_needed(const struct serve *serve) {
    for (uint32_t nodes = serve->count + 1; nodes <= 64; nodes++)
        for (uint32_t tensor = 1; tensor <= nodes; tensor++)
            if (nodes % tensor == 0 && !objection(&serve->shape, tensor, nodes / tensor) &&
                fits(sums_of(serve, tensor, nodes / tensor)))
                return cli_format("It would fit on %u nodes. ", nodes);
    return "";
}

static int refuse(const struct serve *serve, const char *why, const char *cure) {
    cli_say("%s%s does not fit%s. On each of %u node%s:", serve->options.force ? "warning: " : "",
            serve->model.name, why, serve->count, serve->count == 1 ? "" : "s");
    fputs(serve_sums_text(serve), stderr);
    if (serve->options.force)
        return CLI_OK;
    fprintf(stderr, "%s --force goes on, for a model that the engine will make smaller.\n", cure);
    return CLI_FAULT;
}

static double available_share(const struct serve_node *node) {
    return (double)node->facts.memory_available / (double)node->facts.memory_total;
}

static const struct serve_node *find_fullest(const struct serve *serve) {
    const struct serve_node *fullest = serve->nodes;
    for (uint32_t i = 0; i < serve->count; i++)
        if (available_share(&serve->nodes[i]) < available_share(fullest))
            fullest = &serve->nodes[i];
    return fullest;
}

/* The largest share that every node could give now. */
static double room_now(const struct serve *serve) {
    double headroom = given_share(serve) > 0 ? 0 : HEADROOM;
    return floor((available_share(find_fullest(serve)) - headroom) * 100) / 100;
}

bool serve_has_room(const struct serve *serve) {
    return room_now(serve) >= serve->share;
}

int serve_fit(struct serve *serve, bool now) {
    const struct serve_node *fullest = find_fullest(serve);
    double given = given_share(serve);
    serve->share = given > 0 ? given : SHARE_MAX;
    int status = settle_split(serve);
    if (status != CLI_OK)
        return status;
    if (!fits(serve->split.sums))
        return refuse(serve, "",
                      cli_format("%sA quantized version, or a shorter context, needs less.",
                                 nodes_needed(serve)));
    if (!now || serve_has_room(serve))
        return CLI_OK;
    const char *left = cli_format("%s has only %s available", fullest->remote->name,
                                  cli_size_text((uint64_t)fullest->facts.memory_available));
    const char *cure = "End what holds the memory there; `braid status` shows Braid's jobs.";
    if (given > 0)
        return serve->options.force ? CLI_OK
                                    : CLI_FAIL(CLI_FAULT, "the engine is to take %s, and %s. %s",
                                               cli_size_text(serve->split.sums.share), left, cure);
    serve->share = MAX(room_now(serve), 0.01);
    (void)settle_split(serve);
    return fits(serve->split.sums) ? CLI_OK
                                   : refuse(serve, cli_format(" now, since %s", left), cure);
}
