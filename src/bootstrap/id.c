#include "bootstrap/id.h"

#include <netinet/in.h>
#include <sodium.h>

static const char magic[4] = {'B', 'R', 'D', '!'};

enum { V4_AT = 12, REST_OF_SECRET = BOOTSTRAP_SECRET_BYTES - BOOTSTRAP_TOKEN_BYTES };

_Static_assert(sizeof(struct bootstrap_id_head) + BOOTSTRAP_COMM_ID_ENV_MAX == BOOTSTRAP_ID_BYTES,
               "an id");

void bootstrap_id_encode(const struct bootstrap_id_fields *fields, struct bootstrap_id *id) {
    struct bootstrap_id_head head = {.protocol = BOOTSTRAP_PROTOCOL};
    struct writer writer = writer_on(id->bytes, sizeof id->bytes);
    *id = (struct bootstrap_id){0};
    memcpy(head.magic, magic, sizeof magic);
    if (fields->comm_id_env[0]) {
        put_bytes(&writer, &head, sizeof head);
        put_bytes(&writer, fields->comm_id_env, strlen(fields->comm_id_env));
        return;
    }
    bool in_head = fields->address_count && fabric_address_is_v4(&fields->addresses[0]);
    memcpy(head.token, fields->secret, sizeof head.token);
    head.place.family = AF_INET;
    head.place.port = htons(fields->port);
    if (in_head)
        memcpy(head.place.address, fields->addresses[0].bytes + V4_AT, 4);
    put_bytes(&writer, &head, sizeof head);
    put_bytes(&writer, fields->secret + BOOTSTRAP_TOKEN_BYTES, REST_OF_SECRET);
    put_u64(&writer, fields->namespace);
    put_u32(&writer, fields->listener);
    for (uint32_t i = in_head; i < fields->address_count; i++) {
        const struct fabric_address *address = &fields->addresses[i];
        uint8_t length = fabric_address_is_v4(address) ? 4 : 16;
        if (writer.used + 1 + length > writer.size)
            continue;
        put_u8(&writer, length);
        put_bytes(&writer, address->bytes + sizeof address->bytes - length, length);
    }
}

static result fail_damaged(void) {
    return FAIL(ERR_ARGUMENT, "commId is damaged: pass all %d bytes of it to every rank",
                BOOTSTRAP_ID_BYTES);
}

static void add_address(struct bootstrap_id_fields *fields, const uint8_t *bytes, size_t length) {
    struct fabric_address *address = &fields->addresses[fields->address_count++];
    *address = fabric_loopback;
    memcpy(address->bytes + sizeof address->bytes - length, bytes, length);
}

static result decode_addresses(struct reader *reader, struct bootstrap_id_fields *fields) {
    while (reader->left && fields->address_count < BOOTSTRAP_ADDRESSES_MAX) {
        uint8_t length = get_u8(reader);
        if (!length)
            break;
        if ((length != 4 && length != 16) || length > reader->left)
            return fail_damaged();
        add_address(fields, get_view(reader, length), length);
    }
    return OK;
}

void bootstrap_id_secret(const struct bootstrap_id *id, uint8_t secret[BOOTSTRAP_SECRET_BYTES]) {
    memcpy(secret, id->bytes, BOOTSTRAP_TOKEN_BYTES);
    memcpy(secret + BOOTSTRAP_TOKEN_BYTES, id->bytes + sizeof(struct bootstrap_id_head),
           REST_OF_SECRET);
}

bool bootstrap_id_is_ours(const struct bootstrap_id *id) {
    struct bootstrap_id_head head;
    memcpy(&head, id->bytes, sizeof head);
    return memcmp(head.magic, magic, sizeof magic) == 0 && head.protocol == BOOTSTRAP_PROTOCOL;
}

result bootstrap_id_decode(const struct bootstrap_id *id, struct bootstrap_id_fields *fields) {
    struct bootstrap_id_head head;
    struct reader reader = reader_on(id->bytes, sizeof id->bytes);
    get_bytes(&reader, &head, sizeof head);
    if (memcmp(head.magic, magic, sizeof magic) != 0)
        return FAIL(ERR_ARGUMENT,
                    "commId was not made by Braid: it comes from NCCL itself, or was never filled "
                    "in. Preload Braid in every process of the job, the one that calls "
                    "ncclGetUniqueId included");
    if (head.protocol != BOOTSTRAP_PROTOCOL)
        return FAIL(ERR_USAGE,
                    "commId was made by a Braid with protocol %u, and this is Braid " BRAID_VERSION
                    " with protocol %d; install one release on every node",
                    head.protocol, BOOTSTRAP_PROTOCOL);

    *fields = (struct bootstrap_id_fields){.port = ntohs(head.place.port)};
    if (head.place.family != AF_INET) {
        get_bytes(&reader, fields->comm_id_env, BOOTSTRAP_COMM_ID_ENV_MAX - 1);
        return !head.place.family && fields->comm_id_env[0] ? OK : fail_damaged();
    }
    bootstrap_id_secret(id, fields->secret);
    get_view(&reader, REST_OF_SECRET);
    fields->namespace = get_u64(&reader);
    fields->listener = get_u32(&reader);
    if (!sodium_is_zero(head.place.address, sizeof head.place.address))
        add_address(fields, head.place.address, sizeof head.place.address);
    return decode_addresses(&reader, fields);
}

/* The port sets it apart from every other server of its namespace. */
uint64_t bootstrap_id_local_name(const struct bootstrap_id_fields *fields) {
    return (uint64_t)fields->listener << 32 | (uint64_t)fields->port << 1 | 1;
}

uint64_t bootstrap_id_derive(const struct bootstrap_id_fields *fields,
                             uint8_t key[BOOTSTRAP_KEY_BYTES]) {
    crypto_generichash(key, BOOTSTRAP_KEY_BYTES, fields->secret, sizeof fields->secret, NULL, 0);
    return bootstrap_id_local_name(fields);
}
