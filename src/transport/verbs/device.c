#include "transport/verbs/device.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOOK_EVERY (250 * MILLISECOND)
#define AMPLE_MEMLOCK ((rlim_t)4 << 30) /* more than rings ever take */

struct verbs_library verbs;

/* Held across calls that block, so nothing that moves data takes it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct verbs_domain *domains[TRANSPORT_DOMAINS_MAX];

#define EACH_DOMAIN(domain)                                                                        \
    for (struct verbs_domain **at_ = domains, *domain; at_ < domains + TRANSPORT_DOMAINS_MAX;      \
         at_++)                                                                                    \
        if ((domain = *at_))

static bool load_library(char why[BASE_TEXT_MAX]) {
    static bool loaded;
    if (loaded)
        return true;
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    const char *missing = library ? NULL : "libibverbs.so.1";
#define X(name)                                                                                    \
    if (!missing && !(*(void **)&verbs.name = dlvsym(library, "ibv_" #name, "IBVERBS_1.1")))       \
        missing = "ibv_" #name;
    VERBS_CALLS(X)
#undef X
#define X(name) *(void **)&verbs.name = missing ? NULL : dlsym(library, "ibv_" #name);
    VERBS_CHANNEL_CALLS(X)
#undef X
    if (missing)
        base_format(why, BASE_TEXT_MAX,
                    "%s was not found; run `apt install libibverbs1 ibverbs-providers`", missing);
    loaded = !missing;
    return loaded;
}

/* Keeps errno, which is ENODEV if libibverbs does not list the device. */
static const char *cure_for_opening(int error) {
    bool has_files = access("/dev/infiniband", F_OK) == 0;
    bool has_module = access("/sys/class/infiniband_verbs", F_OK) == 0;
    errno = error;
    if (!has_files)
        return has_module
                   ? "there is no /dev/infiniband: give the container `--device /dev/infiniband`"
                   : "there is no /dev/infiniband: run `modprobe ib_uverbs` on the host, and "
                     "give a container `--device /dev/infiniband`";
    if (error == EPERM || error == EACCES)
        return "this process may not use /dev/infiniband: give a container `--device "
               "/dev/infiniband`, and not only a mount";
    return error == ENODEV ? "install ibverbs-providers, and see that /dev/infiniband has all the "
                             "host's devices"
                           : "`braid doctor` checks the device";
}

static struct ibv_context *open_by_name(const char *name, char why[BASE_TEXT_MAX]) {
    struct ibv_context *context = NULL;
    base_stdio_hold();
    struct ibv_device **devices = verbs.get_device_list(NULL);
    errno = ENODEV;
    for (struct ibv_device **device = devices; device && *device && !context; device++)
        if (strcmp((*device)->name, name) == 0)
            context = verbs.open_device(*device);
    base_stdio_release(0);
    if (!context)
        base_format(why, BASE_TEXT_MAX, "libibverbs cannot open %s: %m; %s", name,
                    cure_for_opening(errno));
    if (devices)
        verbs.free_device_list(devices);
    return context;
}

static int watch_locked(void) {
    static int watch = -1;
    return watch = watch < 0 ? BASE_OPEN(epoll_create1(EPOLL_CLOEXEC)) : watch;
}

int transport_verbs_watch(void) {
    base_lock(&lock);
    int watch = watch_locked();
    base_unlock(&lock);
    return watch;
}

static ino_t inode_of(const struct verbs_domain *domain) {
    struct stat folder;
    return stat(domain->context->device->dev_path, &folder) == 0 ? folder.st_ino : 0;
}

/* Only the first counts, since it is the cause of the rest. */
static void record_fatal(verbs_fatal_event *fatal, enum ibv_event_type type) {
    atomic_compare_exchange_strong(fatal, &(unsigned){0}, (unsigned)type + 1);
}

/* A queue cannot be destroyed while one of its events is unacknowledged, so its context is there.
 */
static void take_event(struct verbs_domain *domain, const struct ibv_async_event *event) {
    switch (event->event_type) {
    case IBV_EVENT_DEVICE_FATAL:
        domain->gone = true;
        break;
    case IBV_EVENT_PORT_ERR:
        domain->falls[(uint8_t)event->element.port_num]++;
        break;
    case IBV_EVENT_CQ_ERR:
        record_fatal(event->element.cq->cq_context, event->event_type);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        record_fatal(event->element.qp->qp_context, event->event_type);
        break;
    default:
        break;
    }
}

void verbs_domain_take_events(struct verbs_domain *domain) {
    struct ibv_async_event event;
    while (!domain->gone) {
        if (verbs.get_async_event(domain->context, &event) != 0) {
            if (errno == EIO)
                domain->gone = true;
            return;
        }
        take_event(domain, &event);
        verbs.ack_async_event(&event);
    }
}

/* A ConnectX that is taken away says so. Soft-RoCE does not: it leaves sysfs, and its removal then
 * waits for every user to close it. */
static void take_news(struct verbs_domain *domain, bool look) {
    verbs_domain_take_events(domain);
    if (look && domain->inode && inode_of(domain) != domain->inode)
        domain->gone = true;
    if (domain->gone)
        (void)epoll_ctl(watch_locked(), EPOLL_CTL_DEL, domain->context->async_fd, NULL);
}

static void drop_registration(struct verbs_registration **at) {
    struct verbs_registration *registration = *at;
    *at = registration->next;
    verbs.dereg_mr(registration->handle);
    free(registration);
}

static void close_domain(struct verbs_domain *domain) {
    domains[domain->index] = NULL;
    while (domain->registrations)
        drop_registration(&domain->registrations);
    if (domain->channel)
        verbs.destroy_comp_channel(domain->channel);
    if (domain->protection)
        verbs.dealloc_pd(domain->protection);
    if (domain->context)
        verbs.close_device(domain->context);
    free(domain);
}

int64_t transport_verbs_tend(int64_t now) {
    static int64_t looked_at;
    struct epoll_event news;
    int64_t due = INT64_MAX;
    base_lock(&lock);
    bool look = now - looked_at >= LOOK_EVERY;
    bool listen = look || epoll_wait(watch_locked(), &news, 1, 0) > 0;
    looked_at = look ? now : looked_at;
    EACH_DOMAIN (domain) {
        if (listen)
            take_news(domain, look);
        if (domain->gone && !domain->holders)
            close_domain(domain);
        due = looked_at + LOOK_EVERY;
    }
    base_unlock(&lock);
    return due;
}

static void open_channel(struct verbs_domain *domain) {
    if (!verbs.create_comp_channel)
        return;
    base_stdio_hold();
    struct ibv_comp_channel *channel = verbs.create_comp_channel(domain->context);
    base_stdio_release(0);
    if (channel && fcntl(channel->fd, F_SETFL, O_NONBLOCK) != 0)
        verbs.destroy_comp_channel(channel);
    else
        domain->channel = channel;
}

static bool set_up(struct verbs_domain *domain, const char *name, char why[BASE_TEXT_MAX]) {
    if (!load_library(why))
        return false;
    domain->context = open_by_name(name, why);
    if (!domain->context)
        return false;
    int events = domain->context->async_fd;
    errno = verbs.query_device(domain->context, &domain->limits);
    if (!errno)
        domain->protection = verbs.alloc_pd(domain->context);
    if (!domain->protection || fcntl(events, F_SETFL, O_NONBLOCK) != 0) {
        base_format(why, BASE_TEXT_MAX, "cannot set up %s: %m", name);
        return false;
    }
    /* In a forked child this would keep the queue pairs alive after their process had died. */
    BASE_OWN_MADE(domain->context->cmd_fd);
    /* Failing this, news waits for the next look. */
    (void)epoll_ctl(watch_locked(), EPOLL_CTL_ADD, events,
                    &(struct epoll_event){.events = EPOLLIN});
    domain->inode = inode_of(domain);
    open_channel(domain);
    return true;
}

static struct verbs_domain *find_or_open(const char *name, char why[BASE_TEXT_MAX]) {
    static uint32_t openings;
    EACH_DOMAIN (domain) {
        if (strcmp(domain->context->device->name, name) != 0)
            continue;
        take_news(domain, true);
        if (!domain->gone)
            return domain;
    }
    uint32_t index = 0;
    while (index < TRANSPORT_DOMAINS_MAX && domains[index])
        index++;
    struct verbs_domain *domain = index < TRANSPORT_DOMAINS_MAX ? calloc(1, sizeof *domain) : NULL;
    if (!domain) {
        base_format(why, BASE_TEXT_MAX, "out of host memory, or more than %d RDMA devices",
                    TRANSPORT_DOMAINS_MAX);
        return NULL;
    }
    domain->index = index;
    domain->opening = ++openings;
    if (set_up(domain, name, why))
        return domains[index] = domain;
    close_domain(domain);
    return NULL;
}

struct verbs_domain *verbs_domain_hold(const char *device, char why[BASE_TEXT_MAX]) {
    base_lock(&lock);
    struct verbs_domain *domain = find_or_open(device, why);
    if (domain) {
        uint32_t holders = ++domain->holders;
        domain->most_holders = MAX(domain->most_holders, holders);
    }
    base_unlock(&lock);
    return domain;
}

void verbs_domain_release(struct verbs_domain *domain) {
    domain->holders--;
}

bool transport_verbs_prepare(const char *device, char why[BASE_TEXT_MAX]) {
    struct verbs_domain *domain = verbs_domain_hold(device, why);
    if (domain)
        verbs_domain_release(domain);
    return domain;
}

/* In bytes, or RLIM_INFINITY. */
static rlim_t memlock_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

void verbs_advise_on_memlock(char why[BASE_TEXT_MAX]) {
    if (memlock_limit() != RLIM_INFINITY)
        base_append(why, BASE_TEXT_MAX,
                    "; the memlock limit is %ju KiB: run `ulimit -l unlimited`, or give a "
                    "container `--ulimit memlock=-1`",
                    (uintmax_t)memlock_limit() >> 10);
}

void verbs_explain_registration(const struct verbs_domain *domain, size_t size,
                                char why[BASE_TEXT_MAX]) {
    base_format(why, BASE_TEXT_MAX, "cannot register %zu KiB with %s: %m", size >> 10,
                domain->context->device->name);
    verbs_advise_on_memlock(why);
}

/* What it takes to make the paths that have been lost, and a first one on each device. */
static size_t bytes_kept_for_paths(void) {
    size_t missing = 0;
    EACH_DOMAIN (domain) {
        uint32_t wanted = MAX(domain->most_holders, 1);
        missing += wanted - MIN(domain->holders, wanted);
    }
    return memlock_limit() < AMPLE_MEMLOCK ? missing * VERBS_PATH_BYTES : 0;
}

/* No call tells how much of the limit is left. So the room for paths is held by a registration of
 * its own meanwhile. */
static struct ibv_mr *register_sparing_paths(const struct verbs_domain *domain,
                                             const struct transport_region *region) {
    size_t kept = bytes_kept_for_paths();
    void *room = kept ? malloc(kept) : NULL;
    struct ibv_mr *held = room ? verbs.reg_mr(domain->protection, room, kept, 0) : NULL;
    struct ibv_mr *handle = NULL;
    if (held || !kept)
        handle = verbs.reg_mr(domain->protection, region->base, region->size,
                              IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    int error = errno;
    if (held)
        verbs.dereg_mr(held);
    free(room);
    errno = error;
    return handle;
}

static bool register_with(struct verbs_domain *domain, struct transport_region *region,
                          char why[BASE_TEXT_MAX]) {
    struct transport_keys *keys = &region->keys[domain->index];
    if (domain->gone || keys->opening == domain->opening)
        return true;
    struct verbs_registration *registration = malloc(sizeof *registration);
    struct ibv_mr *handle = registration ? register_sparing_paths(domain, region) : NULL;
    if (!handle) {
        verbs_explain_registration(domain, region->size, why);
        free(registration);
        /* Keys of an earlier opening must not be granted. */
        keys->opening = 0;
        take_news(domain, true);
        return domain->gone;
    }
    *registration = (struct verbs_registration){domain->registrations, region, handle};
    domain->registrations = registration;
    keys->local = handle->lkey;
    keys->remote = handle->rkey;
    keys->opening = domain->opening;
    return true;
}

bool transport_region_register(struct transport_region *region, uint32_t devices,
                               char why[BASE_TEXT_MAX]) {
    bool registered = true;
    base_lock(&lock);
    EACH_DOMAIN (domain) {
        if (registered && devices >> domain->index & 1)
            registered = register_with(domain, region, why);
    }
    base_unlock(&lock);
    return registered;
}

static void forget_at(struct verbs_domain *domain, const struct transport_region *region) {
    struct verbs_registration **at = &domain->registrations;
    while (*at && (*at)->region != region)
        at = &(*at)->next;
    if (*at)
        drop_registration(at);
}

void transport_region_forget(struct transport_region *region, uint32_t devices) {
    base_lock(&lock);
    for (uint32_t i = 0; i < TRANSPORT_DOMAINS_MAX; i++)
        if (devices >> i & 1 && atomic_exchange(&region->keys[i].opening, 0) && domains[i])
            forget_at(domains[i], region);
    base_unlock(&lock);
}

struct transport_target transport_region_target(const struct transport_region *region,
                                                const uint8_t *at) {
    struct transport_target target = {.address = (uintptr_t)at};
    for (uint32_t i = 0; region && i < TRANSPORT_DOMAINS_MAX; i++)
        target.keys[i] = region->keys[i].opening ? region->keys[i].remote : 0;
    return target;
}
