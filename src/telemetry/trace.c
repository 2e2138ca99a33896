/* Calls as NVTX ranges, and as events in the JSON format that Perfetto and Chrome open. */
#include "telemetry/telemetry.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* The toolkit's NVTX is all in its headers, and opens the library that a profiler names. */
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
static nvtxDomainHandle_t domain;

static bool nvtx_prepare(void) {
    return getenv("NVTX_INJECTION64_PATH") && (domain = nvtxDomainCreateA("Braid"));
}

static void nvtx_push(const char *name) {
    if (domain)
        nvtxDomainRangePushEx(domain,
                              &(nvtxEventAttributes_t){.version = NVTX_VERSION,
                                                       .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                                       .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                                       .message.ascii = name});
}

static void nvtx_pop(void) {
    if (domain)
        nvtxDomainRangePop(domain);
}
#else
static bool nvtx_prepare(void) {
    return false;
}

static void nvtx_push(const char *name) {
    (void)name;
}

static void nvtx_pop(void) {}
#endif

enum { FILE_MAX = 1 << 30 };
static const char closing[] = "\n]\n";

atomic_bool telemetry_tracing;

static struct {
    pthread_mutex_t lock;
    int fd;
    off_t end;        /* where `closing` stands */
    uint32_t process; /* a number for it that other hosts' are unlikely to have */
    int64_t epoch;    /* turns base_now() into the time of day, so that hosts line up */
} file = {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};

/* Each event is written over the closing bracket, so the file is whole however the process ends. */
static void put_event(const char *event) {
    char text[BASE_MESSAGE_MAX];
    BASE_ASSERT(base_may_block());
    base_lock(&file.lock);
    base_format(text, sizeof text, "%s\n%s%s", file.end ? "," : "[", event, closing);
    ssize_t size = (ssize_t)strlen(text);
    bool is_allowed = (uint64_t)(file.end + size) <= base_file_size_limit();
    if (file.fd >= 0 && file.end < FILE_MAX && is_allowed &&
        pwrite(file.fd, text, (size_t)size, file.end) == size) {
        file.end += size - (ssize_t)strlen(closing);
    } else if (file.fd >= 0) {
        base_warn("BRAID_TRACE: the trace ends here, since %s",
                  !is_allowed           ? "it has reached `ulimit -f`"
                  : file.end < FILE_MAX ? "its file cannot be written"
                                        : "it has reached 1 GiB");
        if (is_allowed && ftruncate(file.fd, file.end) == 0)
            (void)!pwrite(file.fd, closing, strlen(closing), file.end);
        close(file.fd);
        file.fd = -1;
    }
    base_unlock(&file.lock);
}

static bool open_file(const char *folder) {
    char host[TELEMETRY_NAME_MAX] = "";
    char text[PATH_MAX];
    struct timespec now;
    gethostname(host, sizeof host - 1);
    for (char *at = host; *at; at++) {
        if (*at <= ' ' || *at > '~' || strchr("\"\\/", *at))
            *at = '_';
        file.process = file.process * 31 + (uint8_t)*at;
    }
    file.process = (file.process % 509) << 22 | (uint32_t)getpid();
    base_make_folder(folder, 0777);
    base_format(text, sizeof text, "%s/%s-%d.json", folder, host, getpid());
    file.fd = base_create_file(text, O_TRUNC | O_NOFOLLOW);
    if (file.fd < 0) {
        base_warn("BRAID_TRACE: cannot write %s: %m", text);
        return false;
    }
    clock_gettime(CLOCK_REALTIME, &now);
    file.epoch = now.tv_sec * SECOND + now.tv_nsec - base_now();
    base_format(text, sizeof text,
                "{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%u,\"args\":{\"name\":\"%s:%d\"}}",
                file.process, host, getpid());
    put_event(text);
    return true;
}

static void prepare(void) {
    const char *folder = setting_text(SETTING_TRACE);
    bool to_file = folder && open_file(folder);
    telemetry_tracing = nvtx_prepare() || to_file;
}

void telemetry_trace_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
}

void telemetry_span_begin(struct telemetry_span *span) {
    nvtx_push(span->name);
    span->begun = base_now();
}

void telemetry_span_end(const struct telemetry_span *span) {
    char event[BASE_MESSAGE_MAX / 2];
    int64_t length = base_now() - span->begun;
    int64_t begun = span->begun + file.epoch;
    nvtx_pop();
    if (!file.epoch)
        return;
    /* Not %f, whose decimal point is the locale's. */
    base_format(event, sizeof event,
                "{\"ph\":\"X\",\"cat\":\"braid\",\"name\":\"%s\",\"pid\":%u,\"tid\":%d,"
                "\"ts\":%" PRId64 ".%03" PRId64 ",\"dur\":%" PRId64 ".%03" PRId64 ","
                "\"args\":{\"communicator\":\"%08" PRIx64 "\",\"rank\":%u,\"calls\":%u,"
                "\"bytes\":%" PRIu64 "}}",
                span->name, file.process, gettid(), begun / 1000, begun % 1000, length / 1000,
                length % 1000, span->comm >> 32, span->rank, span->calls, span->bytes);
    put_event(event);
}
