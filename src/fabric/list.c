/* NCCL's syntax for choosing devices: an optional ^ (all but), an optional = (whole names, not
 * prefixes), then names with commas between, each with an optional :port. */
#include "fabric/fabric.h"

#include <stdlib.h>

static bool entry_matches(const char *entry, bool exact, const char *name, unsigned port) {
    size_t length = strcspn(entry, ":, ");
    if (!length || strncmp(entry, name, length) != 0 || (exact && name[length]))
        return false;
    unsigned long wanted = entry[length] == ':' ? strtoul(entry + length + 1, NULL, 10) : 0;
    return !wanted || !port || wanted == port;
}

bool fabric_list_bans(const char *list) {
    return list && *list == '^';
}

bool fabric_list_allows(const char *list, const char *name, unsigned port) {
    if (!list)
        return true;
    bool exclude = fabric_list_bans(list);
    list += exclude;
    bool exact = *list == '=';
    list += exact;
    while (*list) {
        list += strspn(list, ", ");
        if (entry_matches(list, exact, name, port))
            return !exclude;
        list += strcspn(list, ",");
    }
    return exclude;
}
