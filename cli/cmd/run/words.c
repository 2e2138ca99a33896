/* Lists of arguments and settings, in the form that exec takes. */
#include "cmd/run/run.h"

void run_words_add(struct run_words *words, const char *word) {
    const char **before = words->items;
    if (words->count + 2 > words->capacity) {
        words->capacity = 2 * words->count + 16;
        words->items = cli_keep(cli_allocate(words->capacity, sizeof(char *)));
        if (before)
            memcpy((void *)words->items, (void *)before, words->count * sizeof(char *));
    }
    words->items[words->count++] = word;
}

void run_words_add_all(struct run_words *words, const char *const *more) {
    for (; more && *more; more++)
        run_words_add(words, *more);
}
