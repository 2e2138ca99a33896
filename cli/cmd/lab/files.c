/* The lab's mounts. All are in its own mount namespaces, so the machine's folders do not change. */
#include "cmd/lab/rdma.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/text.h"

#define PLAIN (MS_NOSUID | MS_NODEV)
#define KERNEL_SYS LAB_FOLDER "/sys"
#define MACHINE_DEV LAB_FOLDER "/dev"

static void make_folder(const char *path) {
    LAB_MUST(mkdir(path, 0755) == 0, "cannot make %s in the lab: %m", path);
}

static void make_link(const char *target, const char *path) {
    LAB_MUST(symlink(target, path) == 0, "cannot make %s in the lab: %m", path);
}

static void cover(const char *path) {
    LAB_MUST(mount("lab", path, "tmpfs", PLAIN, "mode=755") == 0,
             "cannot mount a tmpfs on %s in the lab: %m", path);
}

static bool is_dots(const char *name) {
    return strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

/* Through these, a tool that is run on a node would configure the machine's own network. */
static bool is_withheld(const char *name) {
    static const char *const names[] = {"NetworkManager", "braid-lab", "dbus", "netns",
                                        "netplan",        "systemd",   "udev"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

/* Shows an entry of an open folder in another. One that the user may not reach stays out. */
static void carry_over(int folder, const char *name, const char *into) {
    char from[PATH_MAX];
    char to[PATH_MAX];
    char target[PATH_MAX] = "";
    struct stat status;
    base_format(from, sizeof from, "/proc/self/fd/%d/%s", folder, name);
    base_format(to, sizeof to, "%s/%s", into, name);
    if (lstat(to, &status) == 0 || lstat(from, &status) != 0)
        return;
    if (readlink(from, target, sizeof target - 1) > 0)
        make_link(target, to);
    else if (S_ISDIR(status.st_mode) ? mkdir(to, 0755) == 0 : cli_file_set(to, ""))
        (void)mount(from, to, NULL, MS_BIND | MS_REC, NULL);
}

static DIR *open_folder(const char *path) {
    DIR *folder = opendir(path);
    LAB_MUST(folder, "cannot read %s: %m", path);
    return folder;
}

/* Carries over what `into` lacks, and closes the folder. `is_left_out` may be NULL. */
static void carry_all(DIR *folder, const char *into, bool (*is_left_out)(const char *name)) {
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (!is_left_out || !is_left_out(entry->d_name))
            carry_over(dirfd(folder), entry->d_name, into);
    closedir(folder);
}

/* A folder made in the machine's own /run or /tmp would be left there if the lab were killed. */
static void make_own_run(void) {
    DIR *folder = open_folder("/run");
    cover("/run");
    carry_all(folder, "/run", is_withheld);
}

/* The files only show that a user may open the devices: the stand-in does not use them. */
void lab_files_add_verbs_devices(void) {
    DIR *folder = open_folder("/dev");
    make_folder(MACHINE_DEV);
    LAB_MUST(mount("/dev", MACHINE_DEV, NULL, MS_BIND | MS_REC, NULL) == 0 &&
                 mount("lab", "/dev", "tmpfs", MS_NOSUID, "mode=755") == 0,
             "cannot give the lab its own /dev: %m");
    /* The kernel looks for pts beside this one, on the same mount. */
    make_link(MACHINE_DEV "/ptmx", "/dev/ptmx");
    make_folder("/dev/infiniband");
    for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
        make_link("/dev/null", cli_format("/dev/infiniband/uverbs%u", slot));
    carry_all(folder, "/dev", NULL);
}

static void replace_in_etc(const char *name, const char *text) {
    const char *own = cli_format(LAB_FOLDER "/%s", name);
    const char *shown = cli_format("/etc/%s", name);
    LAB_MUST(access(shown, F_OK) != 0 ||
                 (cli_file_set(own, text) && mount(own, shown, NULL, MS_BIND, NULL) == 0),
             "cannot give the lab its own %s: %m", shown);
}

static void name_hosts(const struct lab *lab) {
    char text[64 * LAB_NODES_MAX] = "127.0.0.1 localhost\n::1 localhost\n";
    for (uint32_t node = 0; node < lab->node_count; node++) {
        char address[INET_ADDRSTRLEN] = "127.0.1.1";
        if (lab->has[LAB_MANAGEMENT])
            lab_address_text(lab->nodes[node].devices[LAB_MANAGEMENT].address, address);
        base_append(text, sizeof text, "%s node%u\n", address, node);
    }
    replace_in_etc("hosts", text);
    /* The machine's name servers are out of reach, and each lookup would wait for them. */
    replace_in_etc("resolv.conf", "");
}

void lab_files_share(const struct lab *lab) {
    char command[PATH_MAX];
    LAB_MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                 mount("proc", "/proc", "proc", PLAIN | MS_NOEXEC, NULL) == 0,
             "cannot mount the lab's own /proc: %m; run it as root, or in a privileged container");
    LAB_MUST(realpath("/proc/self/exe", command), "cannot find the command's own file: %m");
    make_own_run();
    make_folder(LAB_FOLDER);
    make_folder(LAB_SCRATCH);
    make_folder(KERNEL_SYS);
    make_folder(LAB_FOLDER "/pci");
    make_folder(LAB_FOLDER "/bin");
    make_link(command, LAB_FOLDER "/bin/braid");
    name_hosts(lab);
}

/* It shows the network namespace of whoever mounts it. */
static void mount_sys(const char *path) {
    unsigned long flags = PLAIN | MS_NOEXEC;
    LAB_MUST(
        mount("sysfs", path, "sysfs", flags, NULL) == 0 ||
            mount("sysfs", path, "sysfs", flags | MS_RDONLY, NULL) == 0,
        "cannot mount a node's own /sys: %m; run the lab as root, or in a privileged container");
}

/* A veth has no port or PCI device. Its folder is replaced by one that has both, and otherwise
 * links to the kernel's. */
static void dress_half(const struct lab_device *device, uint32_t port, uint32_t half) {
    const char *name = device->name;
    char real[BASE_TEXT_MAX];
    char shown[BASE_TEXT_MAX];
    char target[PATH_MAX];
    char path[PATH_MAX];
    base_format(real, sizeof real, KERNEL_SYS "/class/net/%s", name);
    base_format(shown, sizeof shown, "/sys/class/net/%s", name);
    DIR *folder = open_folder(real);
    cover(shown);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        base_format(target, sizeof target, "%s/%s", real, entry->d_name);
        base_format(path, sizeof path, "%s/%s", shown, entry->d_name);
        if (!is_dots(entry->d_name) && strcmp(entry->d_name, "phys_port_name") != 0)
            make_link(target, path);
    }
    closedir(folder);

    base_format(path, sizeof path, "%s/phys_port_name", shown);
    LAB_MUST(cli_file_set(path, port ? "p1\n" : "p0\n"), "cannot write %s: %m", path);
    if (device->pci[0]) {
        base_format(target, sizeof target, "/sys/%s", device->pci);
    } else {
        base_format(target, sizeof target, LAB_FOLDER "/pci/%04u:01:00.%u", 2 * half, port);
        make_folder(target);
    }
    base_format(path, sizeof path, "%s/device", shown);
    make_link(target, path);
}

/* Nothing can be made in sysfs. So a folder of it is replaced by one that has the node's own
 * entries, and those of the kernel's that have other names. */
static void add_to_sys(uint32_t node, const char *name) {
    const char *shown = cli_format("/sys/%s", name);
    DIR *kernels = opendir(cli_format(KERNEL_SYS "/%s", name));
    cover(shown);
    carry_all(open_folder(cli_format(LAB_RDMA_SYS "/%s", node, name)), shown, NULL);
    if (kernels)
        carry_all(kernels, shown, NULL);
}

void lab_files_show_node(const struct lab_node *node, uint32_t number) {
    char groups[BASE_TEXT_MAX];
    int fd = open("/sys/fs/cgroup", O_PATH | O_CLOEXEC);
    mount_sys(KERNEL_SYS);
    mount_sys("/sys");
    /* Programs read their limits there. */
    base_format(groups, sizeof groups, "/proc/self/fd/%d", fd);
    (void)mount(groups, "/sys/fs/cgroup", NULL, MS_BIND | MS_REC, NULL);
    cover(LAB_FOLDER "/pci");
    if (lab_has_rdma(node)) {
        add_to_sys(number, "devices");
        add_to_sys(number, "class");
        add_to_sys(number, "class/pci_bus");
    }
    for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
        dress_half(&node->devices[slot], slot / LAB_HALVES, slot % LAB_HALVES);
}
