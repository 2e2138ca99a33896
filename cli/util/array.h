/* Growing arrays that live until the command ends. All zeros is an empty one. For one thread. */
#pragma once

#include "util/text.h"

#define ARRAY_OF(type)                                                                             \
    {                                                                                              \
        __typeof__(type) *items;                                                                   \
        uint32_t count;                                                                            \
        uint32_t capacity;                                                                         \
    }

struct texts ARRAY_OF(const char *);

struct pair {
    const char *name, *value;
};
struct pairs ARRAY_OF(struct pair);

/* `array` is evaluated once, so it may be a call. The outer loop only holds its value. */
#define ARRAY_EACH(item, array)                                                                    \
    for (__typeof__(array) item##_of = (array), *item##_once = &item##_of; item##_once;            \
         item##_once = NULL)                                                                       \
        for (__typeof__ (&*item##_of.items)(item) = item##_of.items;                               \
             (item) && (item) < item##_of.items + item##_of.count; (item)++)
/* Appends an item of zeros and returns it. Earlier items may move. */
#define ARRAY_ADD(array)                                                                           \
    ((__typeof__((array).items))array_add(&(array), sizeof(__typeof__(*(array).items))))

/* These three are for items whose first member is their name. */

/* NULL if there is none. */
#define ARRAY_FIND(array, name)                                                                    \
    ((__typeof__((array).items))array_find(&(array), sizeof(__typeof__(*(array).items)), name))
/* Appends the item if there is none. */
#define ARRAY_PUT(array, name)                                                                     \
    ((__typeof__((array).items))array_put(&(array), sizeof(__typeof__(*(array).items)), name))
#define ARRAY_SORT(array)                                                                          \
    ((array).count ? qsort((array).items, (array).count, sizeof *(array).items, array_by_name)     \
                   : (void)0)

int array_by_name(const void *a, const void *b);
void *array_add(void *array, size_t item_size);
void *array_find(const void *array, size_t item_size, const char *name);
void *array_put(void *array, size_t item_size, const char *name);

void texts_add_all(struct texts *texts, struct texts more);
#define TEXTS_OF(...)                                                                              \
    ((struct texts){.items = (const char *[]){__VA_ARGS__},                                        \
                    .count = COUNT_OF(((const char *[]){__VA_ARGS__}))})
#define TEXTS_ADD(texts, ...) texts_add_all(texts, TEXTS_OF(__VA_ARGS__))
/* The items of a list with commas. They may be empty. */
struct texts texts_split(const char *list);
/* The same at any of the separators. NULL has no item. */
struct texts texts_split_at(const char *text, const char *separators);
/* The paths that match a pattern, in order. */
struct texts texts_glob_with(const char *pattern, int flags);
#define texts_glob(pattern) texts_glob_with(pattern, 0)
/* The names in a folder that match a pattern, in order, without the hidden ones. */
struct texts texts_in_folder(const char *folder, const char *pattern);
/* A line for a POSIX shell. */
const char *texts_quote(struct texts words);
/* "" if there are none. */
const char *texts_join(struct texts texts, const char *between);
/* The value of that name, or "". */
const char *pairs_value(struct pairs pairs, const char *name);
