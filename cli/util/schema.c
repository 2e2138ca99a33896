#include "util/schema.h"

#include <math.h>
#include <string.h>

const struct schema text_schema = {.kind = SCHEMA_KIND_TEXT, .size = sizeof(char *)};
const struct schema flag_schema = {.kind = SCHEMA_KIND_FLAG, .size = sizeof(bool)};
const struct schema number_schema = {.kind = SCHEMA_KIND_NUMBER, .size = sizeof(int64_t)};
const struct schema real_schema = {.kind = SCHEMA_KIND_REAL, .size = sizeof(double)};
const struct schema texts_schema = {
    .kind = SCHEMA_KIND_ARRAY, .size = sizeof(struct texts), .item = &text_schema};
const struct schema pairs_schema = {.kind = SCHEMA_KIND_MAP,
                                    .size = sizeof(struct pairs),
                                    .item = &text_schema,
                                    .entry_size = sizeof(struct pair),
                                    .item_offset = offsetof(struct pair, value)};

/* The types of JSON value that each kind takes, as bits. */
static const struct {
    unsigned types;
    const char *name;
} kinds[] = {
    [SCHEMA_KIND_TEXT] = {1 << JSON_STRING, "a string"},
    [SCHEMA_KIND_FLAG] = {1 << JSON_TRUE | 1 << JSON_FALSE, "true or false"},
    [SCHEMA_KIND_NUMBER] = {1 << JSON_INTEGER, "an integer"},
    [SCHEMA_KIND_REAL] = {1 << JSON_INTEGER | 1 << JSON_REAL, "a number"},
    [SCHEMA_KIND_STRUCT] = {1 << JSON_OBJECT, "an object"},
    [SCHEMA_KIND_POINTER] = {~0U, "anything"},
    [SCHEMA_KIND_ARRAY] = {1 << JSON_ARRAY, "an array"},
    [SCHEMA_KIND_MAP] = {1 << JSON_OBJECT, "an object"},
};

static const char *key_of(const struct schema_field *field) {
    return field->renamed ? field->renamed : field->key;
}

/* NOLINTBEGIN(misc-no-recursion): jansson's parser bounds the depth. */

/* `value` is all zeros. A complaint begins with the path below it, as in ".mtu is missing". */
static const char *unpack(const struct schema *schema, const json_t *json, void *value);

static const char *unpack_struct(const struct schema *schema, const json_t *json, char *value) {
    for (const struct schema_field *field = schema->fields; field->key; field++) {
        const json_t *member = json_object_get(json, key_of(field));
        bool is_absent = !member || json_is_null(member);
        if (!field->schema || (is_absent && field->presence != SCHEMA_REQUIRED))
            continue;
        if (field->only_with && !json_object_get(json, field->only_with))
            continue;
        const char *why = unpack(field->schema, member, value + field->offset);
        if (why)
            return cli_format(".%s%s", key_of(field), why);
    }
    return NULL;
}

static const char *unpack_array(const struct schema *schema, const json_t *json, void *array) {
    for (size_t i = 0; i < json_array_size(json); i++) {
        void *item = array_add(array, schema->item->size);
        const char *why = unpack(schema->item, json_array_get(json, i), item);
        if (why)
            return cli_format("[%zu]%s", i, why);
    }
    return NULL;
}

static const char *unpack_map(const struct schema *schema, const json_t *json, void *array) {
    const char *key;
    json_t *member;
    json_object_foreach ((json_t *)json, key, member) {
        char *entry = array_put(array, schema->entry_size, cli_format("%s", key));
        const char *why = unpack(schema->item, member, entry + schema->item_offset);
        if (why)
            return cli_format(".%s%s", cli_printable(key), why);
    }
    return NULL;
}

static const char *unpack(const struct schema *schema, const json_t *json, void *value) {
    if (!json)
        return " is missing";
    if (!(kinds[schema->kind].types & 1U << json_typeof(json)))
        return cli_format(" is not %s", kinds[schema->kind].name);
    switch (schema->kind) {
    case SCHEMA_KIND_TEXT:
        *(const char **)value = cli_format("%s", json_string_value(json));
        break;
    case SCHEMA_KIND_FLAG:
        *(bool *)value = json_is_true(json);
        break;
    case SCHEMA_KIND_NUMBER:
        *(int64_t *)value = json_integer_value(json);
        break;
    case SCHEMA_KIND_REAL:
        *(double *)value = json_number_value(json);
        break;
    case SCHEMA_KIND_STRUCT:
        return unpack_struct(schema, json, value);
    case SCHEMA_KIND_POINTER:
        if (json_is_null(json))
            break;
        *(void **)value = cli_new(1, schema->item->size);
        return unpack(schema->item, json, *(void **)value);
    case SCHEMA_KIND_ARRAY:
        return unpack_array(schema, json, value);
    case SCHEMA_KIND_MAP:
        return unpack_map(schema, json, value);
    }
    return NULL;
}

static bool is_zero(const char *bytes, size_t size) {
    return !bytes[0] && memcmp(bytes, bytes + 1, size - 1) == 0;
}

json_t *schema_pack_into(json_t *object, const struct schema *schema, const void *value) {
    for (const struct schema_field *field = schema->fields; field->key; field++) {
        const char *member = (const char *)value + field->offset;
        if (!field->schema ||
            (field->presence == SCHEMA_OPTIONAL && is_zero(member, field->schema->size)))
            continue;
        if (!field->only_with || json_object_get(object, field->only_with))
            json_object_set_new(object, key_of(field), schema_pack(field->schema, member));
    }
    return object;
}

static json_t *pack_items(const struct schema *schema, const void *array) {
    struct ARRAY_OF(char) any;
    bool is_map = schema->kind == SCHEMA_KIND_MAP;
    json_t *json = is_map ? json_object() : json_array();
    memcpy(&any, array, sizeof any);
    for (uint32_t i = 0; i < any.count; i++) {
        const char *entry = any.items + i * (is_map ? schema->entry_size : schema->item->size);
        json_t *item = schema_pack(schema->item, entry + schema->item_offset);
        if (is_map)
            json_object_set_new(json, *(const char *const *)entry, item);
        else
            json_array_append_new(json, item);
    }
    return json;
}

json_t *schema_pack(const struct schema *schema, const void *value) {
    switch (schema->kind) {
    case SCHEMA_KIND_TEXT:
        return *(const char *const *)value ? cli_json_text(*(const char *const *)value)
                                           : json_null();
    case SCHEMA_KIND_FLAG:
        return json_boolean(*(const bool *)value);
    case SCHEMA_KIND_NUMBER:
        return json_integer(*(const int64_t *)value);
    case SCHEMA_KIND_REAL:
        return isfinite(*(const double *)value) ? json_real(*(const double *)value) : json_null();
    case SCHEMA_KIND_STRUCT:
        return schema_pack_into(json_object(), schema, value);
    case SCHEMA_KIND_POINTER:
        return *(void *const *)value ? schema_pack(schema->item, *(void *const *)value)
                                     : json_null();
    default:
        return pack_items(schema, value);
    }
}
/* NOLINTEND(misc-no-recursion) */

const char *schema_unpack(const struct schema *schema, const json_t *json, void *value) {
    const char *why = unpack(schema, json, memset(value, 0, schema->size));
    if (!why)
        return NULL;
    return *why == '.' ? why + 1 : cli_format("the JSON value%s", why);
}

void *schema_copy(const struct schema *schema, const void *value) {
    void *copy = cli_new(1, schema->size);
    (void)unpack(schema, cli_json_keep(schema_pack(schema, value)), copy);
    return copy;
}

bool schema_equal(const struct schema *schema, const void *a, const void *b) {
    return json_equal(cli_json_keep(schema_pack(schema, a)), cli_json_keep(schema_pack(schema, b)));
}
