/* Numbers, sizes and rates from the command line. */
#include "cli.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* Returns what follows the digits, or NULL if there are none or too many. */
static const char *take_digits(const char *text, uint64_t *number) {
    const char *at = text;
    for (*number = 0; isdigit((unsigned char)*at); at++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *at - '0', number))
            return NULL;
    return at == text ? NULL : at;
}

/* The same, with an optional K, M, G or T, each `base` times the one before. */
static const char *take_scaled(const char *text, uint64_t base, uint64_t *number) {
    static const char prefixes[] = "KMGT";
    const char *rest = take_digits(text, number);
    const char *prefix = rest && *rest ? strchr(prefixes, toupper((unsigned char)*rest)) : NULL;
    if (!prefix)
        return rest;
    for (const char *at = prefixes; at <= prefix; at++)
        if (__builtin_mul_overflow(*number, base, number))
            return NULL;
    return rest + 1;
}

bool cli_parse_number(const char *text, uint64_t *number) {
    const char *rest = take_digits(text, number);
    return rest && !*rest;
}

bool cli_parse_size(const char *text, uint64_t *bytes) {
    const char *rest = take_scaled(text, 1024, bytes);
    return rest && (!*rest || strcasecmp(rest, "B") == 0 ||
                    (isalpha((unsigned char)rest[-1]) && strcasecmp(rest, "iB") == 0));
}

bool cli_parse_rate(const char *text, uint64_t *bits) {
    const char *rest = take_scaled(text, 1000, bits);
    return rest && (!*rest || strcasecmp(rest, "bit") == 0 || strcasecmp(rest, "bit/s") == 0);
}
