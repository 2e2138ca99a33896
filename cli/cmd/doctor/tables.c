/* The figures of --deep, for people. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { COLUMNS_MAX = 8 };

/* A figure, or "-" for one that was not measured. */
static const char *figure(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    double number = json_number_value(value);
    if (!json_is_number(value))
        return "-";
    return json_is_integer(value) || number >= 100 ? cli_format("%.0f", number)
                                                   : cli_format("%#.3g", number);
}

static const char *size_at(const json_t *object, const char *key) {
    char text[CLI_SIZE_TEXT_MAX];
    if (!json_object_get(object, key))
        return "-";
    return cli_format("%s", cli_size_text((uint64_t)cli_number_at(object, key), text));
}

static void add_row(json_t *table, const char *const *cells) {
    json_t *row = json_array();
    for (; *cells; cells++)
        json_array_append_new(row, cli_json_text(cli_printable(*cells)));
    json_array_append_new(table, row);
}

#define ADD_ROW(table, ...) add_row(table, (const char *[]){__VA_ARGS__, NULL})

/* Prints nothing for a heading alone, and empties the table. */
static void print_table(json_t *table, FILE *file) {
    int widths[COLUMNS_MAX] = {0};
    JSON_EACH (row, table)
        JSON_EACH (cell, row)
            widths[cell_at] = MAX(widths[cell_at], (int)json_string_length(cell));
    JSON_EACH (row, json_array_size(table) > 1 ? table : NULL) {
        fputs(row_at ? "" : "\n", file);
        JSON_EACH (cell, row)
            fprintf(file, "%*s", cell_at ? widths[cell_at] + 2 : -widths[0],
                    json_string_value(cell));
        fputc('\n', file);
    }
    json_array_clear(table);
}

static const char *path_name(const json_t *entry) {
    if (!*cli_text_at(entry, "from"))
        return "all nodes at once";
    return cli_format("%s - %s", cli_text_at(entry, "from"), cli_text_at(entry, "to"));
}

void doctor_print_tables(const struct doctor *doctor, FILE *file) {
    json_t *table = cli_json_keep(json_array());
    ADD_ROW(table, "GPU", "product, TFLOP/s", "copy, GB/s", "watchdog");
    JSON_EACH (gpu, json_object_get(doctor->deep, "gpus"))
        ADD_ROW(table, cli_format("%s %s", cli_text_at(gpu, "node"), cli_text_at(gpu, "model")),
                figure(gpu, "product_tflops"), figure(gpu, "copy_gb_per_second"),
                cli_flag_at(gpu, "watchdog") ? "yes" : "no");
    print_table(table, file);

    ADD_ROW(table, "Path", "wire", "Gb/s", "back", "8 B, us", "8 KiB, us");
    JSON_EACH (path, doctor->measurements)
        ADD_ROW(table, path_name(path), cli_text_at(path, "wire"), figure(path, "gbps"),
                figure(path, "back_gbps"), figure(path, "write_8_us"),
                figure(path, "write_8192_us"));
    print_table(table, file);

    ADD_ROW(table, "Soak", "each way", "small laps", "bulk laps", "outcome");
    JSON_EACH (soak, json_object_get(doctor->deep, "soaks"))
        ADD_ROW(table, path_name(soak), size_at(soak, "bytes"), figure(soak, "small_laps"),
                figure(soak, "bulk_laps"), cli_flag_at(soak, "sound") ? "ok" : "FAILED");
    print_table(table, file);

    ADD_ROW(table, "Collective, bfloat16", "size", "Braid, us", "bus GB/s", "NCCL, us", "bus GB/s");
    JSON_EACH (row, json_object_get(doctor->deep, "collectives")) {
        const json_t *braid = json_object_get(row, "braid");
        const json_t *nccl = json_object_get(row, "nccl");
        ADD_ROW(table,
                cli_format("%s%s", cli_text_at(row, "operation"),
                           cli_flag_at(row, "graph") ? " in a graph" : ""),
                size_at(row, "bytes"), figure(braid, "time_us"), figure(braid, "busbw"),
                figure(nccl, "time_us"), figure(nccl, "busbw"));
    }
    print_table(table, file);
}
