/* Which setting a name that is nearly right was meant for. */
#include "base/conf.h"

#include <ctype.h>

enum { NAME_MAX_LENGTH = 64, SLIPS_MAX = 2 };

/* Levenshtein's distance, in any case. `known` is in capitals. */
static size_t slips_between(const char *typed, const char *known) {
    size_t length = strlen(typed);
    size_t row[NAME_MAX_LENGTH + 1];
    if (length > NAME_MAX_LENGTH)
        return SIZE_MAX;
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (; *known; known++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replaced = diagonal + (toupper((unsigned char)typed[i - 1]) != *known);
            diagonal = row[i];
            row[i] = MIN(replaced, MIN(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

enum setting setting_nearest(const char *name) {
    enum setting nearest = SETTING_COUNT;
    size_t fewest = SIZE_MAX;
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
        size_t slips = slips_between(name, setting_name(setting));
        /* NCCL has hundreds of names, some of them a letter apart. */
        if (slips < fewest && slips <= (setting_is_ours(setting) ? SLIPS_MAX : 0)) {
            nearest = setting;
            fewest = slips;
        }
    }
    return nearest;
}
