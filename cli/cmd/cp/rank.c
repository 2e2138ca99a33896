/* `braid cp-rank files|compare|image SOURCE DEST`: joins the other ranks, through the library. */
#include "cmd/cp/cp.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <unistd.h>

#include "nccl.h"

#define FUNCTIONS(X)                                                                               \
    X(ncclCommInitRank) X(ncclBroadcast) X(ncclAllReduce) X(ncclCommDestroy) X(ncclGetLastError)
#define FIELD(name) __typeof__(name) *(name);
#define BIND(name)                                                                                 \
    if (!(library.name = (__typeof__(name) *)dlsym(handle, #name)))                                \
        cp_fail("the library has no " #name);

static struct {
    FUNCTIONS(FIELD)
    ncclComm_t comm;
} library;

static uint8_t key[crypto_onetimeauth_KEYBYTES];
uint32_t cp_rank;

void cp_tell(json_t *news) {
    flockfile(stdout);
    json_dumpf(news, stdout, JSON_COMPACT);
    putchar('\n');
    (void)fflush(stdout);
    funlockfile(stdout);
    json_decref(news);
}

void cp_tell_progress(uint64_t done, uint64_t total) {
    static int64_t due;
    if (cp_rank != 0 || (base_now() < due && done != total))
        return;
    due = base_now() + 100 * MILLISECOND;
    cp_tell(json_pack("{sI sI}", "done", (json_int_t)done, "total", (json_int_t)total));
}

/* It waits to be ended, since the other ranks would otherwise report its going as their error. */
void cp_fail(const char *format, ...) {
    char why[4 * BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    base_format_list(why, sizeof why, format, arguments);
    va_end(arguments);
    cp_tell(json_pack("{so}", "error", cli_json_text(why)));
    base_sleep(10 * SECOND);
    _Exit(CLI_FAULT);
}

static void check(ncclResult_t outcome) {
    if (outcome != ncclSuccess)
        cp_fail("%s", library.ncclGetLastError(NULL));
}

void cp_broadcast(void *bytes, size_t size) {
    check(library.ncclBroadcast(bytes, bytes, size, ncclUint8, 0, library.comm, NULL));
}

void cp_agree(uint64_t *numbers, size_t count, bool greatest) {
    check(library.ncclAllReduce(numbers, numbers, count, ncclUint64, greatest ? ncclMax : ncclMin,
                                library.comm, NULL));
}

/* Poly1305 is several times as fast as a hash. With a key that the data cannot depend on, two
 * different blocks get the same sum with a chance below 2^-80. It guards against accidents only. */
void cp_sum(const void *bytes, size_t size, uint8_t sum[CP_SUM]) {
    crypto_onetimeauth(sum, bytes, size, key);
}

static void join(const struct bootstrap_id *id, uint32_t size) {
    ncclUniqueId unique;
    setenv(setting_name(SETTING_DEVICE), "cpu", 1);
    setenv(setting_name(SETTING_COMM_BLOCKING), "1", 1);
    void *handle = dlopen(remote_own_library(), RTLD_NOW);
    if (!handle)
        cp_fail("cannot load the library: %s", dlerror());
    FUNCTIONS(BIND)
    memcpy(&unique, id, sizeof unique);
    check(library.ncclCommInitRank(&library.comm, (int)size, unique, (int)cp_rank));
    randombytes_buf(key, sizeof key);
    cp_broadcast(key, sizeof key);
}

int cli_cp_rank(int argc, char **argv) {
    struct bootstrap_id id;
    uint64_t rank;
    uint64_t size;
    if (argc != 4 || sodium_init() < 0 || !run_id_take(&id) || !getenv("RANK") ||
        !getenv("WORLD_SIZE") || !cli_parse_number(getenv("RANK"), &rank) ||
        !cli_parse_number(getenv("WORLD_SIZE"), &size) || !remote_own_library())
        return CLI_FAIL(CLI_USAGE, "`braid cp` runs this command, on each node");
    cp_rank = (uint32_t)rank;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    join(&id, (uint32_t)size);
    const char *path = argv[cp_rank ? 3 : 2];
    if (strcmp(argv[1], "image") == 0)
        cp_image(path);
    else
        cp_files(path, strcmp(argv[1], "compare") == 0);
    cp_agree(&rank, 1, false); /* nobody leaves while another needs it as a relay */
    check(library.ncclCommDestroy(library.comm));
    return CLI_OK;
}
