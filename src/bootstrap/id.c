#include "bootstrap/id.h"

#include <netinet/in.h>
#include <sodium.h>

static const char magic[4] = {'B', 'R', 'D', '!'};

enum { V4_AT = 12, REST_OF_SECRET = BOOTSTRAP_SECRET_BYTES - BOOTSTRAP_TOKEN_BYTES };

_Static_assert(sizeof(struct bootstrap_id_head) + BOOTSTRAP_STANDING_MAX == BOOTSTRAP_ID_BYTES,
               "an id");

void bootstrap_id_encode(const struct bootstrap_invitation *invitation, struct bootstrap_id *id) {
    struct bootstrap_id_head head = {.protocol = BOOTSTRAP_PROTOCOL};
    struct writer writer = writer_on(id->bytes, sizeof id->bytes);
    *id = (struct bootstrap_id){0};
    memcpy(head.magic, magic, sizeof magic);
    if (invitation->standing[0]) {
        put_bytes(&writer, &head, sizeof head);
        put_bytes(&writer, invitation->standing, strlen(invitation->standing));
        return;
    }
    bool in_head = invitation->address_count && fabric_address_is_v4(&invitation->addresses[0]);
    memcpy(head.token, invitation->secret, sizeof head.token);
    head.place.family = AF_INET;
    head.place.port = htons(invitation->port);
    if (in_head)
        memcpy(head.place.address, invitation->addresses[0].bytes + V4_AT, 4);
    put_bytes(&writer, &head, sizeof head);
    put_bytes(&writer, invitation->secret + BOOTSTRAP_TOKEN_BYTES, REST_OF_SECRET);
    put_u64(&writer, invitation->namespace);
    for (uint32_t i = in_head; i < invitation->address_count; i++) {
        const struct fabric_address *address = &invitation->addresses[i];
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

static void add_address(struct bootstrap_invitation *invitation, const uint8_t *bytes,
                        size_t length) {
    struct fabric_address *address = &invitation->addresses[invitation->address_count++];
    *address = fabric_loopback;
    memcpy(address->bytes + sizeof address->bytes - length, bytes, length);
}

static result decode_addresses(struct reader *reader, struct bootstrap_invitation *invitation) {
    while (reader->left && invitation->address_count < BOOTSTRAP_ADDRESSES_MAX) {
        uint8_t length = get_u8(reader);
        if (!length)
            break;
        if ((length != 4 && length != 16) || length > reader->left)
            return fail_damaged();
        add_address(invitation, get_view(reader, length), length);
    }
    return OK;
}

result bootstrap_id_decode(const struct bootstrap_id *id, struct bootstrap_invitation *invitation) {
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

    *invitation = (struct bootstrap_invitation){.port = ntohs(head.place.port)};
    if (head.place.family != AF_INET) {
        get_bytes(&reader, invitation->standing, BOOTSTRAP_STANDING_MAX - 1);
        return !head.place.family && invitation->standing[0] ? OK : fail_damaged();
    }
    memcpy(invitation->secret, head.token, sizeof head.token);
    get_bytes(&reader, invitation->secret + BOOTSTRAP_TOKEN_BYTES, REST_OF_SECRET);
    invitation->namespace = get_u64(&reader);
    if (!sodium_is_zero(head.place.address, sizeof head.place.address))
        add_address(invitation, head.place.address, sizeof head.place.address);
    return decode_addresses(&reader, invitation);
}

uint64_t bootstrap_id_derive(const struct bootstrap_invitation *invitation,
                             uint8_t key[BOOTSTRAP_KEY_BYTES]) {
    uint64_t name;
    uint8_t digest[BOOTSTRAP_KEY_BYTES + sizeof name];
    crypto_generichash(digest, sizeof digest, invitation->secret, sizeof invitation->secret, NULL,
                       0);
    memcpy(key, digest, BOOTSTRAP_KEY_BYTES);
    memcpy(&name, digest + BOOTSTRAP_KEY_BYTES, sizeof name);
    return name | 1;
}
