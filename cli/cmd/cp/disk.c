/* A GB10's GPU shares memory with the page cache, so files go round it: by O_DIRECT, or where a
 * file system lacks that, by dropping each block once it has been used. */
#include "cmd/cp/cp.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/cause.h"

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct cp_task tasks[CP_TASKS];
    uint64_t given, begun, collected;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static void *work(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (pool.begun == pool.given)
            pthread_cond_wait(&pool.changed, &pool.lock);
        struct cp_task *task = &pool.tasks[pool.begun++ % CP_TASKS];
        pthread_mutex_unlock(&pool.lock);
        task->work(task);
        pthread_mutex_lock(&pool.lock);
        task->done = true;
        pthread_cond_broadcast(&pool.changed);
    }
    return unused;
}

void cp_tasks_start(uint32_t threads) {
    for (struct cp_task *task = pool.tasks; task < pool.tasks + CP_TASKS; task++)
        if (!(task->bytes = aligned_alloc(CP_ALIGNMENT, CP_BLOCK + CP_ALIGNMENT)))
            cp_fail("out of host memory");
    struct base_cause cause;
    for (pthread_t thread; threads--; pthread_detach(thread))
        if (base_catch(base_thread_start("cp-disk", work, NULL, &thread), &cause) != OK)
            cp_fail("%s", cause.text);
}

struct cp_task *cp_task_take(void) {
    struct cp_task *task = &pool.tasks[pool.given % CP_TASKS];
    if (pool.given - pool.collected == CP_TASKS)
        return NULL;
    *task = (struct cp_task){.bytes = task->bytes};
    return task;
}

void cp_task_give(struct cp_task *task) {
    if (task->file)
        task->file->users++;
    pthread_mutex_lock(&pool.lock);
    pool.given++;
    pthread_cond_broadcast(&pool.changed);
    pthread_mutex_unlock(&pool.lock);
}

struct cp_task *cp_task_collect(void) {
    if (pool.collected == pool.given)
        return NULL;
    struct cp_task *task = &pool.tasks[pool.collected++ % CP_TASKS];
    pthread_mutex_lock(&pool.lock);
    while (!task->done)
        pthread_cond_wait(&pool.changed, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    return task;
}

struct cp_file *cp_file_make(struct cp_entry *entry, int fd) {
    struct cp_file *file = cli_allocate(1, sizeof *file);
    *file = (struct cp_file){entry, fd, fcntl(fd, F_SETFL, O_DIRECT) == 0, 1, NULL};
    return file;
}

void cp_file_drop(struct cp_file *file) {
    if (--file->users)
        return;
    if (file->finish)
        file->finish(file);
    close(file->fd);
    free(file);
}

static ssize_t move(const struct cp_file *file, uint8_t *bytes, size_t size, off_t offset,
                    bool writes) {
    ssize_t moved =
        writes ? pwrite(file->fd, bytes, size, offset) : pread(file->fd, bytes, size, offset);
    /* Some file systems accept the flag, and then want another alignment. */
    if (moved < 0 && errno == EINVAL && file->direct && fcntl(file->fd, F_SETFL, 0) == 0)
        moved =
            writes ? pwrite(file->fd, bytes, size, offset) : pread(file->fd, bytes, size, offset);
    return moved;
}

static bool move_all(const struct cp_file *file, uint8_t *bytes, size_t size, uint64_t offset,
                     bool writes) {
    size_t span = file->direct ? ROUND_UP(size, CP_ALIGNMENT) : size;
    for (size_t done = 0; done < size;) {
        errno = 0;
        ssize_t moved = move(file, bytes + done, span - done, (off_t)(offset + done), writes);
        if (moved <= 0)
            return false;
        done += (size_t)moved;
    }
    if (fcntl(file->fd, F_GETFL) & O_DIRECT)
        return true;
    /* An error that this sees would not be told to fsync again. */
    if (writes &&
        sync_file_range(file->fd, (off_t)offset, (off_t)span,
                        SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER) != 0 &&
        errno != ENOSYS)
        return false;
    posix_fadvise(file->fd, (off_t)offset, (off_t)span, POSIX_FADV_DONTNEED);
    return true;
}

bool cp_read(const struct cp_file *file, uint8_t *bytes, size_t size, uint64_t offset) {
    return move_all(file, bytes, size, offset, false);
}

bool cp_write(const struct cp_file *file, const uint8_t *bytes, size_t size, uint64_t offset) {
    return move_all(file, (uint8_t *)bytes, size, offset, true);
}
