/* `braid top`. On each node, `braid top-node` samples the ranks' pages, the halves and the GPUs,
 * and prints a line of JSON at each interval. The command joins those into a view (docs/top.md
 * gives its members), and prints that. These loops run for days, so they keep no texts. */
#pragma once

#include "ssh/remote.h"
#include "telemetry/telemetry.h"

/* Each takes what it gave last time, or NULL, for the rates. */

/* pages.c. `hidden` counts the processes that use Braid and cannot be read. */
json_t *top_pages_sample(const json_t *before, uint32_t *hidden);
/* halves.c */
json_t *top_halves_sample(const json_t *before, double seconds);
/* gpus.c */
json_t *top_gpus_sample(void);

/* view.c. `reports` has each node's latest line, with its "name", or with an "error". */
json_t *top_view_make(const json_t *reports, double patience);

/* table.c and metrics.c */
void top_table_print(FILE *file, const json_t *view, bool coloured);
void top_metrics_print(FILE *file, const json_t *view);

/* serve.c */
int top_listen(const char *place);
/* Answers one call that waits. */
void top_serve(int listener, const json_t *view);

static inline double top_real_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

/* The first item whose `key` equals that of `like`; or NULL. */
static inline json_t *top_find(const json_t *array, const json_t *like, const char *key) {
    JSON_EACH (item, array)
        if (json_equal(json_object_get(item, key), json_object_get(like, key)))
            return item;
    return NULL;
}
