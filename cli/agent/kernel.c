/* The kernel's devices and routes, as JSON. */
#include "agent/node.h"

#include <string.h>
#include <time.h>

#include "util/netlink.h"
#include "util/schema.h"

static json_t *describe_route(const struct netlink_route *route) {
    return json_pack("{ss ss ss so sI sI sI}", "to", route->to, "via", route->via, "source",
                     route->source, "device", cli_json_text(route->device), "metric",
                     (json_int_t)route->metric, "table", (json_int_t)route->table, "protocol",
                     (json_int_t)route->protocol);
}

json_t *node_devices(void) {
    json_t *devices = cli_json_keep(json_array());
    struct netlink_links links = netlink_list_links();
    ARRAY_EACH (link, links) {
        json_t *device = json_pack(
            "{si sI sb sb so so so so ss so ss}", "index", link->index, "mtu",
            (json_int_t)link->mtu, "up", link->up, "carrier", link->carrier, "addresses",
            schema_pack(&texts_schema, &link->addresses), "leased",
            schema_pack(&texts_schema, &link->leased), "addresses6",
            schema_pack(&texts_schema, &link->addresses6), "name", cli_json_text(link->name), "mac",
            link->mac, "master", cli_json_text(link->master), "kind", link->kind);
        if (*link->parent)
            cli_set_text(device, "parent", link->parent);
        json_array_append_new(devices, device);
    }
    return devices;
}

json_t *node_routes(void) {
    json_t *list = cli_json_keep(json_array());
    struct netlink_routes routes = netlink_list_routes();
    ARRAY_EACH (route, routes)
        json_array_append_new(list, describe_route(route));
    return list;
}

json_t *node_entries(const json_t *device) {
    int index = (int)cli_number_at(device, "index");
    json_t *saved = cli_json_keep(json_pack("{si sI s[] s[]}", "index", index, "time",
                                            (json_int_t)time(NULL), "addresses", "routes"));
    struct netlink_addresses addresses = netlink_addresses_of(index);
    struct netlink_routes routes = netlink_routes_of(index);
    ARRAY_EACH (one, addresses)
        json_array_append_new(json_object_get(saved, "addresses"),
                              json_pack("{ss ss sb sb}", "address", one->address, "message",
                                        one->message, "leased", one->leased, "of_note",
                                        one->of_note));
    ARRAY_EACH (one, routes) {
        json_t *route = describe_route(one);
        json_object_update_new(route, json_pack("{ss sb sb}", "message", one->message, "leased",
                                                one->leased, "of_note", one->of_note));
        json_array_append_new(json_object_get(saved, "routes"), route);
    }
    return saved;
}

json_t *node_named(const json_t *array, const char *name) {
    JSON_EACH (item, array)
        if (strcmp(cli_text_at(item, "name"), name) == 0)
            return item;
    return NULL;
}

json_t *node_survey_devices(void) {
    struct inventory_devices devices = node_inventory_devices();
    return cli_json_keep(schema_pack(&inventory_devices_schema, &devices));
}
