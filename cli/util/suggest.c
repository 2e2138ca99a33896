/* Suggestions for mistyped names. */
#include "cli.h"

#include <string.h>

enum { LENGTH_MAX = 40 };

/* Edits, of which a swap of neighbours is one. */
static size_t distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t table[LENGTH_MAX + 1][LENGTH_MAX + 1] = {0};
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            int best = (int)MAX(i, j);
            if (i && j)
                best = MIN(MIN(table[i - 1][j], table[i][j - 1]) + 1,
                           table[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, table[i - 2][j - 2] + 1);
            table[i][j] = (uint8_t)best;
        }
    }
    return table[a_length][b_length];
}

const char *cli_suggest(const char *typed, const char *const *names, size_t count) {
    size_t length = strcspn(typed, "=");
    size_t least = length / 4 + 2;
    const char *best = NULL;
    for (size_t i = 0; i < count && length && length <= LENGTH_MAX; i++) {
        size_t own = names[i] ? strlen(names[i]) : 0;
        if (!own || own > LENGTH_MAX)
            continue;
        bool alike = MIN(length, own) > 2 && strncmp(typed, names[i], MIN(length, own)) == 0;
        size_t edits = alike ? 1 : distance(typed, length, names[i], own);
        best = edits < least ? names[i] : best;
        least = MIN(edits, least);
    }
    return best;
}
