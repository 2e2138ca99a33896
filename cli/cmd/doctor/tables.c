/* The figures of --deep, for people. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { COLUMNS_MAX = 8 };

struct row {
    const char *cells[COLUMNS_MAX]; /* up to a NULL */
};
struct table ARRAY_OF(struct row);

#define ADD_ROW(table, ...) (*ARRAY_ADD(table) = (struct row){{__VA_ARGS__}})

/* "-" for one that was not measured. */
static const char *figure(double number) {
    if (number <= 0)
        return "-";
    return number >= 100 ? cli_format("%.0f", number) : cli_format("%#.3g", number);
}

static const char *size_text(int64_t bytes) {
    return bytes ? cli_size_text((uint64_t)bytes) : "-";
}

static const char *laps_text(const struct result_soak *soak, int64_t laps) {
    return soak->bytes ? cli_format("%jd", laps) : "-";
}

static const char *path_name(const char *from, const char *to) {
    return from ? cli_format("%s - %s", from, to) : "all nodes at once";
}

/* Prints nothing for a heading alone, and empties the table. */
static void print_table(struct table *table, FILE *file) {
    int widths[COLUMNS_MAX] = {0};
    ARRAY_EACH (row, *table)
        for (size_t i = 0; row->cells[i]; i++)
            widths[i] = MAX(widths[i], (int)strlen(row->cells[i]));
    if (table->count > 1) {
        fputc('\n', file);
        ARRAY_EACH (row, *table) {
            for (size_t i = 0; row->cells[i]; i++)
                fprintf(file, "%*s", i ? widths[i] + 2 : -widths[0], cli_printable(row->cells[i]));
            fputc('\n', file);
        }
    }
    *table = (struct table){0};
}

void doctor_print_tables(const struct doctor *doctor, FILE *file) {
    static const struct result_timing untimed;
    const struct result_deep *deep = doctor->results.deep;
    struct table table = {0};
    ADD_ROW(table, "GPU", "product, TFLOP/s", "copy, GB/s", "watchdog");
    ARRAY_EACH (gpu, deep->gpus)
        ADD_ROW(table, cli_format("%s %s", gpu->node, gpu->model),
                figure(gpu->product_tflops ? *gpu->product_tflops : 0),
                figure(gpu->copy_gb_per_second), gpu->watchdog ? "yes" : "no");
    print_table(&table, file);

    ADD_ROW(table, "Path", "wire", "Gb/s", "back", "8 B, us", "8 KiB, us");
    ARRAY_EACH (path, doctor->results.measurements)
        ADD_ROW(table, path_name(path->from, path->to), path->wire, figure(path->gbps),
                figure(path->back_gbps), figure(path->write_8_us), figure(path->write_8192_us));
    print_table(&table, file);

    ADD_ROW(table, "Soak", "each way", "small laps", "bulk laps", "outcome");
    ARRAY_EACH (soak, deep->soaks)
        ADD_ROW(table, path_name(soak->from, soak->to), size_text(soak->bytes),
                laps_text(soak, soak->small_laps), laps_text(soak, soak->bulk_laps),
                soak->sound ? "ok" : "FAILED");
    print_table(&table, file);

    ADD_ROW(table, "Collective, bfloat16", "size", "Braid, us", "bus GB/s", "NCCL, us", "bus GB/s");
    ARRAY_EACH (row, deep->collectives) {
        const struct result_timing *braid = row->braid ? row->braid : &untimed;
        const struct result_timing *nccl = row->nccl ? row->nccl : &untimed;
        ADD_ROW(table, cli_format("%s%s", row->operation, row->graph ? " in a graph" : ""),
                size_text(row->bytes), figure(braid->time_us), figure(braid->busbw),
                figure(nccl->time_us), figure(nccl->busbw));
    }
    print_table(&table, file);
}
