#include "util/array.h"

#include <dirent.h>
#include <fnmatch.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

struct any_array ARRAY_OF(char);

void *array_add(void *array, size_t item_size) {
    struct any_array any;
    memcpy(&any, array, sizeof any);
    if (any.count >= any.capacity) { /* TEXTS_OF gives no capacity */
        any.capacity = MAX(2 * any.count, 4);
        char *larger = cli_new(any.capacity, item_size);
        any.items = any.count ? memcpy(larger, any.items, any.count * item_size) : larger;
    }
    char *item = any.items + any.count * item_size;
    any.count++;
    memcpy(array, &any, sizeof any);
    return memset(item, 0, item_size);
}

void *array_find(const void *array, size_t item_size, const char *name) {
    struct any_array any;
    memcpy(&any, array, sizeof any);
    for (uint32_t i = 0; i < any.count; i++) {
        void *item = any.items + i * item_size;
        if (strcmp(*(const char **)item, name) == 0)
            return item;
    }
    return NULL;
}

void *array_put(void *array, size_t item_size, const char *name) {
    const char **item = array_find(array, item_size, name);
    if (!item) {
        item = array_add(array, item_size);
        *item = name;
    }
    return item;
}

int array_by_name(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void texts_add_all(struct texts *texts, struct texts more) {
    ARRAY_EACH (text, more)
        *ARRAY_ADD(*texts) = *text;
}

struct texts texts_split_at(const char *text, const char *separators) {
    struct texts items = {0};
    for (char *rest = text ? cli_format("%s", text) : NULL; rest;)
        *ARRAY_ADD(items) = strsep(&rest, separators);
    return items;
}

struct texts texts_split(const char *list) {
    return texts_split_at(list, ",");
}

struct texts texts_glob_with(const char *pattern, int flags) {
    struct texts paths = {0};
    glob_t found = {0};
    (void)glob(pattern, flags, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        *ARRAY_ADD(paths) = cli_format("%s", found.gl_pathv[i]);
    globfree(&found);
    return paths;
}

struct texts texts_in_folder(const char *folder, const char *pattern) {
    struct texts names = {0};
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        if (fnmatch(pattern, entries[i]->d_name, FNM_PERIOD) == 0)
            *ARRAY_ADD(names) = cli_format("%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

const char *texts_quote(struct texts words) {
    const char *line = "";
    ARRAY_EACH (word, words)
        line = cli_join(line, " ", cli_quote(*word));
    return line;
}

const char *texts_join(struct texts texts, const char *between) {
    const char *list = "";
    ARRAY_EACH (text, texts)
        list = cli_join(list, between, *text);
    return list;
}

const char *pairs_value(struct pairs pairs, const char *name) {
    const struct pair *pair = ARRAY_FIND(pairs, name);
    return pair ? pair->value : "";
}
