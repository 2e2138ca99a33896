/* Structs to JSON and back. One declaration gives both a struct and its schema:
 *
 *     SCHEMA(peer, TEXT(name), NUMBER(port, OPTIONAL), ARRAY(route, routes));
 *
 * is `struct peer`, with those three members, and `peer_schema`. Unpacking is strict: a field that
 * is missing or of another type is an error that gives its path. Unknown fields are ignored. */
#pragma once

#include <stddef.h>

#include "util/array.h"

enum schema_kind {
    SCHEMA_KIND_TEXT,    /* const char * */
    SCHEMA_KIND_FLAG,    /* bool */
    SCHEMA_KIND_NUMBER,  /* int64_t */
    SCHEMA_KIND_REAL,    /* double; null unless it is finite */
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
    const struct schema *schema; /* NULL for a member that the JSON lacks */
    enum schema_presence presence;
    const char *only_with; /* the key of an earlier field, without which this one is left out */
    const char *renamed;   /* the key in the JSON, where it is not the member's name */
};

struct schema {
    enum schema_kind kind;
    size_t size;
    const struct schema_field *fields; /* up to one with no key */
    const struct schema *item;
    size_t entry_size, item_offset; /* of a map's structs, and of the value within one */
};

/* The kinds of field, which are written without the "SCHEMA_AS_". */
#define SCHEMA_AS_TEXT(...) const char *, &text_schema, __VA_ARGS__
#define SCHEMA_AS_FLAG(...) bool, &flag_schema, __VA_ARGS__
#define SCHEMA_AS_NUMBER(...) int64_t, &number_schema, __VA_ARGS__
#define SCHEMA_AS_REAL(...) double, &real_schema, __VA_ARGS__
#define SCHEMA_AS_NUMBER_OR_NULL(...) const int64_t *, SCHEMA_POINTER(&number_schema), __VA_ARGS__
#define SCHEMA_AS_REAL_OR_NULL(...) const double *, SCHEMA_POINTER(&real_schema), __VA_ARGS__
#define SCHEMA_AS_TEXTS(...) struct texts, &texts_schema, __VA_ARGS__
#define SCHEMA_AS_PAIRS(...) struct pairs, &pairs_schema, __VA_ARGS__
#define SCHEMA_AS_STRUCT(of, ...) struct of, &of##_schema, __VA_ARGS__
#define SCHEMA_AS_POINTER(to, ...) struct to *, SCHEMA_POINTER(&to##_schema), __VA_ARGS__
#define SCHEMA_AS_ARRAY(of, ...) struct ARRAY_OF(struct of), SCHEMA_ARRAY(&of##_schema), __VA_ARGS__
/* A JSON object, whose keys go to the KEY with which `struct of` begins. */
#define SCHEMA_AS_MAP(of, ...)                                                                     \
    struct ARRAY_OF(struct of), SCHEMA_MAP(of, 0, &of##_schema), __VA_ARGS__
#define SCHEMA_AS_KEY(member) const char *, NULL, member
/* Any other type, with its schema, or with NULL to keep it out of the JSON. */
#define SCHEMA_AS_FIELD(type, member, schema, ...) type, schema, member, __VA_ARGS__

/* What may follow a field's name, which is written without the "SCHEMA_IS_". */
#define SCHEMA_IS_
#define SCHEMA_IS_OPTIONAL .presence = SCHEMA_OPTIONAL
#define SCHEMA_IS_DEFAULTED .presence = SCHEMA_DEFAULTED
#define SCHEMA_IS_WITH(other) .only_with = #other
#define SCHEMA_IS_NAMED(key) .renamed = key

#define SCHEMA(type, ...)                                                                          \
    struct type {                                                                                  \
        SCHEMA_EACH(SCHEMA_MEMBER, type, __VA_ARGS__)                                              \
    };                                                                                             \
    static const struct schema type##_schema = SCHEMA_OF(type, __VA_ARGS__)
/* Only the schema, for some members of a struct that exists. */
#define SCHEMA_OF(type, ...)                                                                       \
    {                                                                                              \
        .kind = SCHEMA_KIND_STRUCT, .size = sizeof(struct type),                                   \
        .fields = ((const struct schema_field[]){SCHEMA_EACH(SCHEMA_ROW, type, __VA_ARGS__){0}})   \
    }
/* A named array of structs, and its schema. */
#define SCHEMA_LIST(type, of)                                                                      \
    struct type ARRAY_OF(struct of);                                                               \
    static const struct schema type##_schema = {                                                   \
        .kind = SCHEMA_KIND_ARRAY, .size = sizeof(struct type), .item = &of##_schema}

/* SCHEMA_EACH gives each of up to 48 fields to a macro. The preprocessor has no loop, so each step
 * leaves the next one for a later scan. */
#define SCHEMA_EACH(...) SCHEMA_SCAN_16(SCHEMA_SCAN_16(SCHEMA_SCAN_16(SCHEMA_STEP(__VA_ARGS__))))
#define SCHEMA_STEP(macro, type, field, ...)                                                       \
    SCHEMA_CALL(macro, type, SCHEMA_AS_##field)                                                    \
    __VA_OPT__(SCHEMA_NEXT SCHEMA_LATER(macro, type, __VA_ARGS__))
#define SCHEMA_NEXT() SCHEMA_STEP
#define SCHEMA_LATER ()
#define SCHEMA_SCAN_16(...) SCHEMA_SCAN_4(SCHEMA_SCAN_4(SCHEMA_SCAN_4(SCHEMA_SCAN_4(__VA_ARGS__))))
#define SCHEMA_SCAN_4(...) SCHEMA_SCAN(SCHEMA_SCAN(SCHEMA_SCAN(__VA_ARGS__)))
#define SCHEMA_SCAN(...) __VA_ARGS__
#define SCHEMA_CALL(macro, ...) macro(__VA_ARGS__)
#define SCHEMA_MEMBER(type, c_type, of, member, ...) c_type member;
#define SCHEMA_ROW(type, c_type, of, member, ...)                                                  \
    {.key = #member,                                                                               \
     .offset = offsetof(struct type, member),                                                      \
     .schema = of,                                                                                 \
     SCHEMA_IS_##__VA_ARGS__},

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
/* For a request or a reply that has no field. */
SCHEMA(nothing, FIELD(char, unused, NULL));

/* Returns NULL, or such as "plan.devices.eth0.mtu is missing". It keeps nothing of `json`. */
const char *schema_unpack(const struct schema *schema, const json_t *json, void *value);
/* A new reference. */
json_t *schema_pack(const struct schema *schema, const void *value);
/* Adds a struct's fields to an object, and returns the object. */
json_t *schema_pack_into(json_t *object, const struct schema *schema, const void *value);
/* A deep copy, which lives until the command ends. */
void *schema_copy(const struct schema *schema, const void *value);
bool schema_equal(const struct schema *schema, const void *a, const void *b);
