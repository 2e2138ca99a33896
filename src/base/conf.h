/* What the files of the settings share. */
#pragma once

#include "base/base.h"

struct conf_entry {
    const char *value; /* NULL if no file has the setting */
    const char *path;
    unsigned line;
};

/* The files are read once, on first use. */
const struct conf_entry *conf_entry_of(enum setting setting);
/* The setting that has this name, or else one of which it is a likely misspelling; or
 * SETTING_COUNT. */
enum setting setting_nearest(const char *name);
