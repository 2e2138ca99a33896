/* Structs to JSON and back, from one table of fields for each. Unpacking is strict: a field that is
 * missing or of another type is an error that gives its path. Unknown fields are ignored. */
#pragma once

#include <stddef.h>

#include "util/array.h"

enum schema_kind {
    SCHEMA_KIND_TEXT,    /* const char * */
    SCHEMA_KIND_FLAG,    /* bool */
    SCHEMA_KIND_NUMBER,  /* int64_t */
    SCHEMA_KIND_REAL,    /* double */
    SCHEMA_KIND_STRUCT,  /* a JSON object with `fields` */
    SCHEMA_KIND_POINTER, /* to an `item`; NULL for null */
    SCHEMA_KIND_ARRAY,   /* an ARRAY_OF(item) */
    SCHEMA_KIND_MAP,     /* an object, as an ARRAY_OF structs whose first member takes the key */
};

enum schema_presence {
    SCHEMA_REQUIRED,
    SCHEMA_OPTIONAL,  /* missing or null gives zeros or NULL, and those are not written */
    SCHEMA_DEFAULTED, /* read likewise, but always written */
};

struct schema_field {
    const char *key;
    size_t offset;
    const struct schema *schema;
    enum schema_presence presence;
    const char *only_with; /* the key of an earlier field, without which this one is left out */
};

struct schema {
    enum schema_kind kind;
    size_t size;
    const struct schema_field *fields; /* up to one with no key */
    const struct schema *item;
    size_t entry_size, item_offset; /* of a map's structs, and of the value within one */
};

/* A field's key is its member's name. After the schema may come `presence` and `only_with`. */
#define SCHEMA_FIELD(type, member, ...)                                                            \
    { .key = #member, .offset = offsetof(struct type, member), .schema = __VA_ARGS__ }

#define SCHEMA_STRUCT(type, ...)                                                                   \
    {                                                                                              \
        .kind = SCHEMA_KIND_STRUCT, .size = sizeof(struct type),                                   \
        .fields = (const struct schema_field[]) {                                                  \
            __VA_ARGS__, {                                                                         \
                0                                                                                  \
            }                                                                                      \
        }                                                                                          \
    }
#define SCHEMA_POINTER(to)                                                                         \
    (&(const struct schema){.kind = SCHEMA_KIND_POINTER, .size = sizeof(void *), .item = (to)})
#define SCHEMA_ARRAY(of)                                                                           \
    (&(const struct schema){.kind = SCHEMA_KIND_ARRAY, .size = sizeof(struct texts), .item = (of)})
/* Each value goes to `offset` in a `struct type`. That is 0 where `of` describes the struct. */
#define SCHEMA_MAP(type, offset, of)                                                               \
    (&(const struct schema){.kind = SCHEMA_KIND_MAP,                                               \
                            .size = sizeof(struct texts),                                          \
                            .item = (of),                                                          \
                            .entry_size = sizeof(struct type),                                     \
                            .item_offset = (offset)})

extern const struct schema text_schema, flag_schema, number_schema, real_schema;
extern const struct schema texts_schema, pairs_schema;

/* Returns NULL, or such as "plan.devices.eth0.mtu is missing". It keeps nothing of `json`. */
const char *schema_unpack(const struct schema *schema, const json_t *json, void *value);
/* A new reference. */
json_t *schema_pack(const struct schema *schema, const void *value);
/* Adds a struct's fields to an object, and returns the object. */
json_t *schema_pack_into(json_t *object, const struct schema *schema, const void *value);
/* A deep copy, which lives until the command ends. */
void *schema_copy(const struct schema *schema, const void *value);
bool schema_equal(const struct schema *schema, const void *a, const void *b);
