#include "fabric/fabric.h"

enum { EXCLUDED_TCP = 1, EXCLUDED_RDMA = 2, GONE = 4 }; /* an address's flags */

void fabric_encode(const struct fabric *fabric, struct writer *writer) {
    put_u32(writer, fabric->count);
    put_u8(writer, fabric->is_isolated);
    put_u8(writer, fabric->bans_tcp);
    put_u8(writer, fabric->bans_rdma);
    for (uint32_t i = 0; i < fabric->count; i++) {
        const struct fabric_nic *nic = &fabric->nics[i];
        put_text(writer, nic->name);
        put_u8(writer, nic->has_twin);
        put_u32(writer, nic->index);
        put_u32(writer, nic->mtu);
        put_u32(writer, nic->speed);
        put_u32(writer, nic->bus);
        put_u32(writer, nic->bus_speed);
        put_u8(writer, nic->port);
        put_bytes(writer, nic->mac, sizeof nic->mac);
        put_u32(writer, nic->role);
        put_u8(writer, nic->is_lan);
        put_u8(writer, nic->has_router);
        if (nic->has_router)
            put_bytes(writer, nic->router.bytes, sizeof nic->router.bytes);
        put_u8(writer, nic->excluded_tcp);
        put_u8(writer, nic->excluded_rdma);
        put_text(writer, nic->rdma_name);
        put_u8(writer, nic->rdma_port);
        put_u8(writer, nic->has_roce_v1);
        put_u8(writer, nic->infiniband);
        put_u32(writer, nic->address_count);
        for (uint32_t a = 0; a < nic->address_count; a++) {
            put_bytes(writer, nic->addresses[a].bytes, sizeof nic->addresses[a].bytes);
            put_u32(writer, nic->addresses[a].prefix);
            put_u16(writer, (uint16_t)nic->addresses[a].gid_index);
            put_u8(writer, (uint8_t)(nic->addresses[a].excluded_tcp * EXCLUDED_TCP |
                                     nic->addresses[a].excluded_rdma * EXCLUDED_RDMA |
                                     nic->addresses[a].is_gone * GONE));
        }
    }
}

void fabric_decode(struct reader *reader, struct fabric *fabric) {
    *fabric = (struct fabric){.count = get_count(reader, FABRIC_NICS_MAX)};
    fabric->is_isolated = get_u8(reader);
    fabric->bans_tcp = get_u8(reader);
    fabric->bans_rdma = get_u8(reader);
    for (uint32_t i = 0; i < fabric->count; i++) {
        struct fabric_nic *nic = &fabric->nics[i];
        get_text(reader, nic->name, sizeof nic->name);
        nic->has_twin = get_u8(reader);
        nic->index = get_u32(reader);
        nic->mtu = get_u32(reader);
        nic->speed = get_u32(reader);
        nic->bus = get_u32(reader);
        nic->bus_speed = get_u32(reader);
        nic->port = get_u8(reader);
        get_bytes(reader, nic->mac, sizeof nic->mac);
        nic->role = get_count(reader, FABRIC_LAST_RESORT);
        nic->is_lan = get_u8(reader);
        nic->has_router = get_u8(reader);
        if (nic->has_router)
            get_bytes(reader, nic->router.bytes, sizeof nic->router.bytes);
        nic->excluded_tcp = get_u8(reader);
        nic->excluded_rdma = get_u8(reader);
        get_text(reader, nic->rdma_name, sizeof nic->rdma_name);
        nic->rdma_port = get_u8(reader);
        nic->has_roce_v1 = get_u8(reader);
        nic->infiniband = get_u8(reader);
        nic->address_count = get_count(reader, FABRIC_ADDRESSES_MAX);
        for (uint32_t a = 0; a < nic->address_count; a++) {
            get_bytes(reader, nic->addresses[a].bytes, sizeof nic->addresses[a].bytes);
            nic->addresses[a].prefix = (uint8_t)get_count(reader, 128);
            nic->addresses[a].gid_index = (int16_t)get_u16(reader);
            uint8_t flags = get_u8(reader);
            nic->addresses[a].excluded_tcp = flags & EXCLUDED_TCP;
            nic->addresses[a].excluded_rdma = flags & EXCLUDED_RDMA;
            nic->addresses[a].is_gone = flags & GONE;
        }
    }
}
