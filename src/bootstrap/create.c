/* Making an id. */
#include "bootstrap/id.h"

#include <sodium.h>

/* Only so many addresses fit. IPv4 ones are short, so they come first; and among each kind the
 * management network leads, as it is the one that joins every node of a ring. */
static void choose_addresses(const struct fabric *fabric, struct bootstrap_id_fields *fields) {
    static const enum fabric_role order[] = {FABRIC_MANAGEMENT, FABRIC_DATA, FABRIC_LAST_RESORT};
    for (size_t pass = 0; pass < 2 * COUNT_OF(order); pass++) {
        for (uint32_t i = 0; i < fabric->count; i++) {
            const struct fabric_nic *nic = &fabric->nics[i];
            if (nic->infiniband || nic->role != order[pass % COUNT_OF(order)])
                continue;
            for (uint32_t a = 0; a < nic->address_count; a++) {
                if (fabric_address_is_v4(&nic->addresses[a]) == (pass < COUNT_OF(order)) &&
                    fields->address_count < BOOTSTRAP_ADDRESSES_MAX) {
                    fields->addresses[fields->address_count++] = nic->addresses[a];
                    break;
                }
            }
        }
    }
}

result bootstrap_id_create_fresh(struct bootstrap_id *id) {
    struct fabric fabric;
    struct bootstrap_id_fields fields = {.namespace = fabric_namespace()};
    TRY(bootstrap_cipher_init());
    randombytes_buf(fields.secret, sizeof fields.secret);
    TRY(fabric_scan_all(&fabric));
    choose_addresses(&fabric, &fields);
    TRY(bootstrap_server_add(&fabric, &fields));
    bootstrap_id_encode(&fields, id);
    return OK;
}

result bootstrap_id_create(struct bootstrap_id *id) {
    struct bootstrap_id_fields fields = {0};
    char host[BOOTSTRAP_COMM_ID_ENV_MAX];
    const char *comm_id_env = setting_text(SETTING_COMM_ID);
    if (!comm_id_env)
        return bootstrap_id_create_fresh(id);
    TRY(bootstrap_comm_id_env_parse(comm_id_env, host, &fields.port));
    base_format(fields.comm_id_env, sizeof fields.comm_id_env, "%s", comm_id_env);
    bootstrap_id_encode(&fields, id);
    return OK;
}
