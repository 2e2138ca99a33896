/* Hands a program an ibv_open_device that wraps each device's table of fast calls. */
#include "verbs_tap.h"

#include <dlfcn.h>
#include <string.h>

struct ibv_context_ops tap_real;
static struct ibv_context *(*real_open)(struct ibv_device *);

static struct ibv_context *open_device(struct ibv_device *device) {
    struct ibv_context *context = real_open(device);
    if (context) {
        tap_real = context->ops;
        tap_wrap(&context->ops);
    }
    return context;
}

/* For a program that is linked against libibverbs. */
struct ibv_context *ibv_open_device(struct ibv_device *device) {
    real_open = (__typeof__(real_open))dlsym(RTLD_NEXT, "ibv_open_device");
    return open_device(device);
}

/* For Braid, which opens libibverbs itself. */
void *dlvsym(void *restrict handle, const char *restrict name, const char *restrict version) {
    __typeof__(&dlvsym) real_dlvsym = (__typeof__(&dlvsym))dlsym(RTLD_NEXT, "dlvsym");
    void *symbol = real_dlvsym(handle, name, version);
    if (!symbol || strcmp(name, "ibv_open_device") != 0)
        return symbol;
    real_open = (__typeof__(real_open))symbol;
    return (void *)open_device;
}
