/* What a forked child must not inherit. Frameworks fork data loaders that never exec; one that kept
 * a rank's sockets open would hide that rank's death from its peers. */
#include "base/base.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

/* An entry outlives its descriptor, whose number the application may get next. So the child closes
 * only what is still the same file, and owners close theirs in the usual way. */
struct owned {
    dev_t device;
    ino_t inode;
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct owned *owned; /* by descriptor */
static uint32_t owned_count, owned_capacity;
static bool claimed, inherited;

static void take_lock(void) {
    base_lock(&lock);
}

static void after_fork_in_child(void) {
    struct stat file;
    int saved = errno;
    for (uint32_t fd = 0; fd < owned_count; fd++)
        if (owned[fd].inode && fstat((int)fd, &file) == 0 && file.st_dev == owned[fd].device &&
            file.st_ino == owned[fd].inode)
            close((int)fd);
    owned_count = 0;
    inherited = claimed;
    /* The thread has a new id here, so it no longer counts as the holder. */
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    base_critical_end();
    errno = saved;
}

static void watch_forks(void) {
    (void)pthread_atfork(take_lock, base_fork_allow, after_fork_in_child);
}

void base_fork_hold(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int saved = errno;
    pthread_once(&once, watch_forks);
    errno = saved;
    take_lock();
}

void base_fork_allow(void) {
    base_unlock(&lock);
}

int base_own_and_allow(int fd) {
    struct stat file;
    int saved = errno;
    if (fd >= 0 && fstat(fd, &file) == 0 && RESERVE(owned, owned_capacity, (size_t)fd + 1)) {
        while (owned_count <= (uint32_t)fd)
            owned[owned_count++] = (struct owned){0};
        owned[fd] = (struct owned){file.st_dev, file.st_ino};
    }
    base_fork_allow();
    errno = saved;
    return fd;
}

result base_fork_claim(void) {
    base_fork_hold();
    claimed = true;
    base_fork_allow();
    if (!inherited)
        return OK;
    return FAIL(ERR_USAGE,
                "this process was forked after its parent had made a communicator, so it "
                "can neither use that one nor make its own; start it with exec (in "
                "Python, the \"spawn\" method), or fork earlier");
}

bool base_fork_has_inherited(void) {
    return inherited;
}
