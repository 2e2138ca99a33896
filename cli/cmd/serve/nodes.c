/* What the nodes can do, and how another `braid` command is given the same nodes. */
#include "cmd/serve/serve.h"

#define DISK_SPARE (INT64_C(1) << 30)

int serve_survey(struct serve *serve) {
    const struct serve_options *options = &serve->options;
    struct remote *remote = &serve->map.remote;
    json_t *request = REQUEST("serving", serving_request, .image = options->image,
                              .program = options->image ? NULL : options->engine->program[0],
                              .path = cli_getenv("PATH"), .port = options->port);
    struct serving_node *facts = remote_call(remote, "looking at the nodes", false, request,
                                             &serving_node_schema, MAP_PATIENCE);
    if (remote_count_faults(remote))
        return CLI_FAULT;
    serve->count = remote->count;
    for (uint32_t i = 0; i < serve->count; i++) {
        serve->nodes[i].remote = &remote->nodes[i];
        serve->nodes[i].facts = facts[i];
        if (strcmp(facts[i].identity, serving_identity()) == 0)
            serve->head = &serve->nodes[i];
        for (uint32_t other = 0; other < i; other++)
            if (strcmp(facts[i].identity, facts[other].identity) == 0)
                return CLI_FAIL(CLI_USAGE, "%s and %s are one machine", remote->nodes[other].name,
                                remote->nodes[i].name);
    }
    return CLI_OK;
}

int serve_check_nodes(struct serve *serve) {
    int status = CLI_OK;
    SERVE_EACH (node, serve) {
        int64_t needed = node->missing ? node->missing + DISK_SPARE : 0;
        if (node->facts.trouble)
            status = CLI_FAIL(CLI_FAULT, "%s: %s", node->remote->name, node->facts.trouble);
        if (needed > node->disk_free)
            status =
                CLI_FAIL(CLI_FAULT, "%s needs %s for the model in %s, and that disk has %s free",
                         node->remote->name, cli_size_text((uint64_t)needed), node->root,
                         cli_size_text((uint64_t)node->disk_free));
    }
    if (serve->head->facts.port_taken)
        return CLI_FAIL(CLI_FAULT,
                        "port %u is in use on %s; give another --port, or see `braid status` for "
                        "a job to stop",
                        serve->options.port, serve->head->remote->name);
    return status;
}

/* Only a host file can give a node's port. */
const char *serve_line_for(const struct serve *serve, const char *braid, struct texts command,
                           struct texts words, const bool *chosen) {
    const struct remote *remote = &serve->map.remote;
    struct texts all = {0};
    const char *hosts = "";
    TEXTS_ADD(&all, braid);
    texts_add_all(&all, command);
    TEXTS_ADD(&all, "--hostfile=/dev/fd/3");
    if (remote->rsh)
        TEXTS_ADD(&all, cli_format("--rsh=%s", remote->rsh));
    texts_add_all(&all, words);
    for (uint32_t i = 0; i < remote->count; i++) {
        const struct remote_node *node = &remote->nodes[i];
        if (!chosen || chosen[i])
            hosts = cli_format("%s%s%s\n", hosts, node->host,
                               node->port ? cli_format(" port=%u", node->port) : "");
    }
    return cli_format("exec %s 3<<'# end'\n%s# end\n", texts_quote(all), hosts);
}

/* For the shell at the far end, which reads them from its stdin. */
static const char *exports_of(const struct serve *serve) {
    struct texts names = {0};
    const char *exports = "";
    TEXTS_ADD(&names, "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE");
    texts_add_all(&names, serve->options.variables);
    ARRAY_EACH (name, names)
        if (!strchr(*name, '=') && getenv(*name))
            exports = cli_format("%sexport %s\n", exports,
                                 cli_quote(cli_format("%s=%s", *name, getenv(*name))));
    struct texts inherited = {0};
    launch_settings_inherit(&inherited);
    ARRAY_EACH (setting, inherited)
        exports = cli_format("%sexport %s\n", exports, cli_quote(*setting));
    return exports;
}

static void pass_on(struct queue *queue, FILE *file) {
    if (queue_length(queue))
        (void)fwrite(queue_front(queue), 1, queue_length(queue), file);
    queue_drop(queue, queue_length(queue));
    (void)fflush(file);
}

int serve_hand_over(struct serve *serve, struct texts words) {
    struct remote *remote = &serve->map.remote;
    struct remote_node *head = remote->nodes;
    struct remote_process process;
    const char *exports = exports_of(serve);
    const char *line = serve_line_for(serve, head->command, TEXTS_OF("serve"), words, NULL);
    cli_say("this machine is not one of the nodes, so %s does the work", head->name);
    if (!remote_spawn(remote, head, cli_format("eval \"$(cat)\"; %s", line), false, &process))
        return CLI_FAULT;
    channel_send_raw(&process.channel, exports, strlen(exports));
    while (process.status < 0) {
        if (!channel_backlog(&process.channel))
            channel_close_output(&process.channel);
        remote_poll(&(struct remote_process *){&process}, 1, -1, 100);
        pass_on(&process.errors, stderr);
        pass_on(&process.channel.received, stdout);
    }
    int status = remote_reap(&process, 0);
    if (status == CLI_OK && !serve->options.lan && !serve->options.dry_run)
        cli_say("that address is on %s. To reach it from here: ssh -N -L %u:127.0.0.1:%u %s",
                head->name, serve->options.port, serve->options.port, head->host);
    if (status == CLI_OK && serve->options.lan && !serve->options.dry_run)
        cli_say("the file with the key is on %s", head->name);
    return status == CLI_OK || status == CLI_USAGE ? status : CLI_FAULT;
}
