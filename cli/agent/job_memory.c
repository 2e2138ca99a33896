/* The node's memory, which a GB10's GPU shares. No cgroup is charged for what the GPU allocates,
 * and a node that runs out locks up, so the guard goes by what the kernel says is available. */
#include "agent/job_parts.h"

#include <fcntl.h>
#include <ftw.h>
#include <unistd.h>

static int uncache_file(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)place;
    int fd = kind == FTW_F && S_ISREG(status->st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return 0;
    (void)fdatasync(fd); /* dirty pages would stay */
    (void)posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
    return 0;
}

/* Links are followed, since a model's files are links in the Hugging Face cache. */
void job_memory_uncache(struct texts folders) {
    enum { OPEN_FOLDERS = 16 };
    ARRAY_EACH (folder, folders)
        (void)nftw(job_expand_home(*folder, cli_getenv("HOME")), uncache_file, OPEN_FOLDERS, 0);
}

const char *job_memory_lack(int64_t floor) {
    const char *field = floor ? node_field("/proc/meminfo", "MemAvailable:") : "";
    int64_t available = strtoll(field, NULL, 10) * 1024;
    if (!*field || available >= floor)
        return NULL;
    return cli_format("only %s of memory is available, and the job's floor is %s",
                      cli_size_text((uint64_t)available), cli_size_text((uint64_t)floor));
}
