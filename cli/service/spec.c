/* What a keeper must know of its job. Arguments and values are any bytes, which JSON cannot hold,
 * so the job's texts are in base64. */
#include "service/private.h"

enum { FORMAT = 1 };

static const struct schema origin_schema =
    SCHEMA_OF(launch_origin, TEXT(folder), TEXT(path, OPTIONAL), TEXTS(settings));
static const struct schema job_schema = SCHEMA_OF(
    launch_job, TEXT(name), TEXTS(program), TEXTS(head_arguments), TEXTS(worker_arguments),
    TEXTS(settings), TEXT(network, OPTIONAL), FLAG(fill), FLAG(unlabelled), FLAG(any_nccl),
    FLAG(on_nccl), TEXT(nccl_library, OPTIONAL), TEXT(image, OPTIONAL), TEXTS(docker_flags),
    FLAG(force), FLAG(as_user), TEXTS(unlisted), TEXTS(uncache), TEXT(weights, OPTIONAL),
    NUMBER(memory_floor), POINTER(launch_service, service, OPTIONAL));

SCHEMA(spec_node, TEXT(host), TEXT(name), NUMBER(port), NUMBER(slots));
SCHEMA(spec,
    NUMBER(format), TEXT(rsh, OPTIONAL), ARRAY(spec_node, nodes), NUMBER(master_port),
    FLAG(is_reachable), /* its first host is a name to log in by */
    FIELD(struct launch_job, job, &job_schema), FIELD(struct launch_origin, origin, &origin_schema));

static const char *encode(const char *text) {
    return base64_encode(text, strlen(text));
}

static const char *decode(const char *text) {
    size_t size;
    const char *bytes = base64_decode(text, &size);
    return bytes ? bytes : "";
}

static void convert_texts(const struct schema *schema, void *value,
                          const char *(*convert)(const char *text)) {
    for (const struct schema_field *field = schema->fields; field->key; field++) {
        void *member = (char *)value + field->offset;
        const char **text = member;
        struct texts converted = {0};
        if (field->schema == &text_schema && *text)
            *text = convert(*text);
        if (field->schema != &texts_schema)
            continue;
        ARRAY_EACH (item, *(struct texts *)member)
            TEXTS_ADD(&converted, convert(*item));
        *(struct texts *)member = converted;
    }
}

const char *spec_to_text(const struct launch_job *job) {
    struct spec spec = {.format = FORMAT,
                        .rsh = job->remote->rsh,
                        .master_port = job->master_port,
                        .is_reachable = job->head,
                        .job = *job,
                        .origin = job->origin};
    ARRAY_EACH (node, job->nodes)
        *ARRAY_ADD(spec.nodes) =
            (struct spec_node){(*node)->host, (*node)->name, (*node)->port, (*node)->slots};
    convert_texts(&job_schema, &spec.job, encode);
    convert_texts(&origin_schema, &spec.origin, encode);
    return cli_keep(json_dumps(cli_json_keep(schema_pack(&spec_schema, &spec)), JSON_INDENT(2)));
}

static const char *add_nodes(const struct spec *spec, struct remote *remote) {
    const char *why = NULL;
    remote->rsh = spec->rsh;
    (void)remote_add_local(remote, 1);
    ARRAY_EACH (entry, spec->nodes) {
        struct remote_node *node =
            entry == spec->nodes.items ? remote->nodes : remote_add(remote, entry->host, &why);
        if (!node)
            return why;
        node->host = entry->host;
        node->name = entry->name;
        node->port = (uint16_t)entry->port;
        node->slots = (uint32_t)entry->slots;
    }
    return NULL;
}

const char *spec_from_text(const char *text, struct launch_job *job) {
    struct spec spec;
    struct remote *remote = job->remote;
    const char *why = schema_unpack(&spec_schema, cli_json_keep(json_loads(text, 0, NULL)), &spec);
    if (why)
        return why;
    if (spec.format != FORMAT || !spec.nodes.count || !spec.job.program.count)
        return "another version of braid wrote it";
    convert_texts(&job_schema, &spec.job, decode);
    convert_texts(&origin_schema, &spec.origin, decode);
    *job = spec.job;
    job->remote = remote;
    job->origin = spec.origin;
    job->master_port = (uint32_t)spec.master_port;
    struct job_contact head = {spec.nodes.items->host, spec.nodes.items->port, spec.rsh};
    job->head = spec.is_reachable ? cli_copy(&head, sizeof head) : NULL;
    return add_nodes(&spec, remote);
}
