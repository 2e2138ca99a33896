/* Reads and edits netplan's files, in any of YAML's styles. */
#include "agent/change.h"

#include <string.h>
#include <yaml.h>

/* Aliases can make a small file endless. */
enum { DEPTH_MAX = 32, VALUES_MAX = 100000 };

struct reading {
    yaml_document_t document;
    const char *path, *why;
    uint32_t values;
};

static const char *load(const char *path, yaml_document_t *document) {
    yaml_parser_t parser;
    size_t size;
    const char *text = cli_file_read(path, NODE_FILE_MAX, &size);
    if (!text)
        return cli_format("cannot read %s: %m", path);
    if (!yaml_parser_initialize(&parser))
        return "out of host memory";
    yaml_parser_set_input_string(&parser, (const uint8_t *)text, size);
    const char *why = yaml_parser_load(&parser, document)
                          ? NULL
                          : cli_format("%s:%zu: %s", path, parser.problem_mark.line + 1,
                                       parser.problem ? parser.problem : "out of host memory");
    yaml_parser_delete(&parser);
    return why;
}

static const char *scalar_at(yaml_document_t *document, int index) {
    const yaml_node_t *node = yaml_document_get_node(document, index);
    return node && node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : "";
}

/* NOLINTBEGIN(misc-no-recursion): DEPTH_MAX bounds it. */
static json_t *convert(struct reading *reading, int index, int depth);

static json_t *convert_mapping(struct reading *reading, const yaml_node_t *node, int depth) {
    json_t *object = json_object();
    json_t *inherited = cli_json_keep(json_object());
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         pair < node->data.mapping.pairs.top; pair++) {
        const char *key = scalar_at(&reading->document, pair->key);
        size_t line = yaml_document_get_node(&reading->document, pair->key)->start_mark.line + 1;
        json_t *value = cli_json_keep(convert(reading, pair->value, depth + 1));
        json_object_set_new(value, NODE_YAML_LINE, json_integer((json_int_t)line));
        if (strcmp(key, "<<") == 0) {
            json_object_update_missing(inherited, value);
            JSON_EACH (item, value)
                json_object_update_missing(inherited, item);
        } else if (json_object_get(object, key) &&
                   !json_equal(json_object_get(object, key), value)) {
            reading->why = cli_format("%s:%zu: '%s' is given twice in one mapping; keep one",
                                      reading->path, line, cli_printable(key));
        } else {
            json_object_set(object, key, value);
        }
    }
    json_object_update_missing(object, inherited);
    return object;
}

static json_t *convert(struct reading *reading, int index, int depth) {
    const yaml_node_t *node = yaml_document_get_node(&reading->document, index);
    if (node && (depth > DEPTH_MAX || ++reading->values > VALUES_MAX))
        reading->why = cli_format("%s:%zu: it nests deeper than %d, or has over %d values",
                                  reading->path, node->start_mark.line + 1, DEPTH_MAX, VALUES_MAX);
    if (!node || reading->why)
        return json_null();
    if (node->type == YAML_MAPPING_NODE)
        return convert_mapping(reading, node, depth);
    if (node->type == YAML_SCALAR_NODE)
        return cli_json_text(scalar_at(&reading->document, index));
    json_t *array = json_array();
    for (const yaml_node_item_t *item = node->data.sequence.items.start;
         item < node->data.sequence.items.top; item++)
        json_array_append_new(array, convert(reading, *item, depth + 1));
    return array;
}
/* NOLINTEND(misc-no-recursion) */

const char *node_yaml_read(const char *path, json_t **value) {
    struct reading reading = {.path = path};
    NODE_TRY(load(path, &reading.document));
    *value = cli_json_keep(convert(&reading, 1, 0));
    yaml_document_delete(&reading.document);
    return reading.why;
}

static yaml_node_t *mapping_at(yaml_document_t *document, int index) {
    yaml_node_t *node = yaml_document_get_node(document, index);
    return node && node->type == YAML_MAPPING_NODE ? node : NULL;
}

/* Returns how many members are left. */
static ptrdiff_t drop(yaml_document_t *document, yaml_node_t *mapping, struct texts keys) {
    yaml_node_pair_t *to = mapping->data.mapping.pairs.start;
    for (const yaml_node_pair_t *pair = to; pair < mapping->data.mapping.pairs.top; pair++)
        if (!ARRAY_FIND(keys, scalar_at(document, pair->key)))
            *to++ = *pair;
    mapping->data.mapping.pairs.top = to;
    return to - mapping->data.mapping.pairs.start;
}

/* Returns whether anything but the version is left. */
static bool prune(yaml_document_t *document, yaml_node_t *network, struct texts ids) {
    struct texts emptied = {0};
    bool anything = false;
    for (const yaml_node_pair_t *pair = network->data.mapping.pairs.start;
         pair < network->data.mapping.pairs.top; pair++) {
        const char *key = scalar_at(document, pair->key);
        yaml_node_t *section = mapping_at(document, pair->value);
        if (section && !drop(document, section, ids))
            *ARRAY_ADD(emptied) = key;
        else
            anything |= strcmp(key, "version") != 0;
    }
    drop(document, network, emptied);
    return anything;
}

static int append(void *data, unsigned char *bytes, size_t size) {
    const char **text = data;
    *text = cli_format("%s%.*s", *text, (int)size, (char *)bytes);
    return 1;
}

const char *node_yaml_without(const char *path, struct texts ids, const char **text) {
    yaml_document_t document;
    yaml_emitter_t emitter;
    bool anything = false;
    NODE_TRY(load(path, &document));
    const yaml_node_t *root = mapping_at(&document, 1);
    for (const yaml_node_pair_t *pair = root ? root->data.mapping.pairs.start : NULL;
         root && pair < root->data.mapping.pairs.top; pair++)
        if (!strcmp(scalar_at(&document, pair->key), "network") &&
            mapping_at(&document, pair->value))
            anything |= prune(&document, mapping_at(&document, pair->value), ids);
    *text = NULL;
    if (!anything || !yaml_emitter_initialize(&emitter)) {
        yaml_document_delete(&document);
        return anything ? "out of host memory" : NULL;
    }
    *text = "# `braid up` took the fabric's ports out of this file. `braid down` restores it.\n";
    yaml_emitter_set_output(&emitter, append, text);
    yaml_emitter_set_unicode(&emitter, 1);
    bool written = yaml_emitter_dump(&emitter, &document) && yaml_emitter_close(&emitter) &&
                   yaml_emitter_flush(&emitter);
    yaml_emitter_delete(&emitter);
    return written ? NULL : cli_format("cannot write %s again as YAML", path);
}
