/* libibverbs, loaded on first use, and the RDMA devices that this process has open.
 * Private to the verbs transport. */
#pragma once

#include <infiniband/verbs.h>

#include "transport/transport.h"

/* The calls that are symbols of the library. Posting and polling go through the device's table. */
#define VERBS_CALLS(X)                                                                             \
    X(get_device_list)                                                                             \
    X(free_device_list)                                                                            \
    X(open_device)                                                                                 \
    X(close_device)                                                                                \
    X(query_device)                                                                                \
    X(query_port)                                                                                  \
    X(query_gid)                                                                                   \
    X(get_async_event)                                                                             \
    X(ack_async_event)                                                                             \
    X(dealloc_pd)                                                                                  \
    X(alloc_pd)                                                                                    \
    X(reg_mr)                                                                                      \
    X(dereg_mr)                                                                                    \
    X(create_cq)                                                                                   \
    X(destroy_cq)                                                                                  \
    X(create_qp)                                                                                   \
    X(modify_qp)                                                                                   \
    X(destroy_qp)                                                                                  \
    X(event_type_str)                                                                              \
    X(wc_status_str)

/* Completion channels only end a nap early, so Braid also runs on a stand-in that lacks them. */
#define VERBS_CHANNEL_CALLS(X)                                                                     \
    X(create_comp_channel)                                                                         \
    X(destroy_comp_channel)                                                                        \
    X(get_cq_event)                                                                                \
    X(ack_cq_events)

struct verbs_library {
#define X(name) __typeof__(&ibv_##name) name;
    VERBS_CALLS(X)
    VERBS_CHANNEL_CALLS(X)
#undef X
};

/* Filled in once any domain exists. */
extern struct verbs_library verbs;

struct verbs_registration {
    struct verbs_registration *next;
    const struct transport_region *region;
    struct ibv_mr *handle;
};

/* The context of a queue pair or a completion queue: 1 + the first event that has ended it, or 0.
 */
typedef atomic_uint verbs_fatal_event;

/* About what a path pins with the default depth: its queues, control messages and stage. */
enum { VERBS_PATH_BYTES = 1 << 20 };

/* One opening of a device. A device that vanishes and comes back gets another. */
struct verbs_domain {
    uint32_t index;   /* into the keys of regions and targets */
    uint32_t opening; /* never 0, and never used again */
    struct ibv_context *context;
    struct ibv_pd *protection;
    struct ibv_comp_channel *channel; /* of all its paths; or NULL */
    struct ibv_device_attr limits;

    atomic_bool gone;
    atomic_uint falls[UINT8_MAX + 1]; /* how often each port has gone down */

    /* The rest is device.c's. */
    atomic_uint holders;
    uint32_t most_holders; /* at once, ever */
    ino_t inode;           /* of its folder in sysfs; or 0 */
    struct verbs_registration *registrations;
};

/* The domain lasts at least until it is released, which any thread may do without blocking. */
struct verbs_domain *verbs_domain_hold(const char *device, char why[BASE_TEXT_MAX]);
void verbs_domain_release(struct verbs_domain *domain);
/* Records the device's events in the queues and ports that they concern. It does not block, and any
 * holder may call it. */
void verbs_domain_take_events(struct verbs_domain *domain);
/* After a call that pins memory has failed. Appends the memlock limit, and how to lift it. */
void verbs_advise_on_memlock(char why[BASE_TEXT_MAX]);
/* Says why a registration has just failed, and what to do. */
void verbs_explain_registration(const struct verbs_domain *domain, size_t size,
                                char why[BASE_TEXT_MAX]);
