/* The lab's mounts. All are in its own mount namespaces, so the machine's folders do not change. */
#include "cmd/lab/rdma.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ssh/remote.h"

#define PLAIN (MS_NOSUID | MS_NODEV)
#define KERNEL_SYS LAB_FOLDER "/sys"
#define MACHINE_DEV LAB_FOLDER "/dev"

const char *lab_files_make_folder(const char *path) {
    LAB_MUST(cli_folder_make(path, 0755), "cannot make %s in the lab: %m", path);
    return path;
}

void lab_files_make_link(const char *folder, const char *name, const char *target) {
    const char *path = cli_format("%s/%s", lab_files_make_folder(folder), name);
    LAB_MUST(symlink(target, path) == 0, "cannot make %s in the lab: %m", path);
}

static void cover(const char *path) {
    LAB_MUST(mount("lab", path, "tmpfs", PLAIN, "mode=755") == 0,
             "cannot mount a tmpfs on %s in the lab: %m", path);
}

/* Shows an entry of an open folder in another. One that the user may not reach stays out. */
static void carry_over(int folder, const char *name, const char *into) {
    struct stat status;
    const char *from = cli_format("/proc/self/fd/%d/%s", folder, name);
    const char *to = cli_format("%s/%s", into, name);
    if (lstat(to, &status) == 0 || lstat(from, &status) != 0)
        return;
    if (S_ISLNK(status.st_mode))
        lab_files_make_link(into, name, cli_link_target(from));
    else if (S_ISDIR(status.st_mode) ? mkdir(to, 0755) == 0 : cli_file_set(to, ""))
        (void)mount(from, to, NULL, MS_BIND | MS_REC, NULL);
}

static DIR *open_folder(const char *path) {
    DIR *folder = opendir(path);
    LAB_MUST(folder, "cannot read %s: %m", path);
    return folder;
}

/* Carries over what `into` lacks, and closes the folder. */
static void carry_all(DIR *folder, const char *into, struct texts left_out) {
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (!ARRAY_FIND(left_out, entry->d_name))
            carry_over(dirfd(folder), entry->d_name, into);
    closedir(folder);
}

/* A folder made in the machine's own /run or /tmp would be left there if the lab were killed. */
static void make_own_run(void) {
    /* Through these, a tool that is run on a node would configure the machine's own network. */
    struct texts withheld =
        TEXTS_OF("NetworkManager", "braid-lab", "dbus", "netns", "netplan", "systemd", "udev");
    DIR *folder = open_folder("/run");
    cover("/run");
    carry_all(folder, "/run", withheld);
}

/* The files only show that a user may open the devices: the stand-in does not use them. */
void lab_files_add_verbs_devices(void) {
    DIR *folder = open_folder("/dev");
    lab_files_make_folder(MACHINE_DEV);
    LAB_MUST(mount("/dev", MACHINE_DEV, NULL, MS_BIND | MS_REC, NULL) == 0 &&
                 mount("lab", "/dev", "tmpfs", MS_NOSUID, "mode=755") == 0,
             "cannot give the lab its own /dev: %m");
    /* The kernel looks for pts beside this one, on the same mount. */
    lab_files_make_link("/dev", "ptmx", MACHINE_DEV "/ptmx");
    for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
        lab_files_make_link("/dev/infiniband", cli_format("uverbs%u", slot), "/dev/null");
    carry_all(folder, "/dev", (struct texts){0});
}

static void replace_in_etc(const char *name, const char *text) {
    const char *own = cli_format(LAB_FOLDER "/%s", name);
    const char *shown = cli_format("/etc/%s", name);
    LAB_MUST(access(shown, F_OK) != 0 ||
                 (cli_file_set(own, text) && mount(own, shown, NULL, MS_BIND, NULL) == 0),
             "cannot give the lab its own %s: %m", shown);
}

static void name_hosts(const struct lab *lab) {
    const char *text = "127.0.0.1 localhost\n::1 localhost\n";
    for (uint32_t node = 0; node < lab->node_count; node++) {
        struct subnet address = lab->nodes[node].devices[LAB_MANAGEMENT].ipv4;
        text = cli_format("%s%s node%u\n", text,
                          address.prefix ? subnet_address_text(address) : "127.0.1.1", node);
    }
    replace_in_etc("hosts", text);
    /* The machine's name servers are out of reach, and each lookup would wait for them. */
    replace_in_etc("resolv.conf", "");
}

void lab_files_share(const struct lab *lab) {
    LAB_MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                 mount("proc", "/proc", "proc", PLAIN | MS_NOEXEC, NULL) == 0,
             "cannot mount the lab's own /proc: %m; run it as root, or in a privileged container");
    make_own_run();
    lab_files_make_folder(LAB_SCRATCH);
    lab_files_make_folder(KERNEL_SYS);
    lab_files_make_folder(LAB_FOLDER "/pci");
    lab_files_make_link(LAB_FOLDER "/bin", "braid", remote_own_command());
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
    const char *real = cli_format(KERNEL_SYS "/class/net/%s", device->name);
    const char *shown = cli_format("/sys/class/net/%s", device->name);
    cover(shown);
    ARRAY_EACH (name, texts_in_folder(real, "*"))
        if (strcmp(*name, "phys_port_name") != 0)
            lab_files_make_link(shown, *name, cli_format("%s/%s", real, *name));

    const char *path = cli_format("%s/phys_port_name", shown);
    LAB_MUST(cli_file_set(path, port ? "p1\n" : "p0\n"), "cannot write %s: %m", path);
    const char *pci =
        device->pci[0]
            ? cli_format("/sys/%s", device->pci)
            : lab_files_make_folder(cli_format(LAB_FOLDER "/pci/%04u:01:00.%u", 2 * half, port));
    lab_files_make_link(shown, "device", pci);
}

/* Nothing can be made in sysfs. So a folder of it is replaced by one that has the node's own
 * entries, and those of the kernel's that have other names. */
static void add_to_sys(uint32_t node, const char *name) {
    const char *shown = cli_format("/sys/%s", name);
    DIR *kernels = opendir(cli_format(KERNEL_SYS "/%s", name));
    cover(shown);
    carry_all(open_folder(cli_format(LAB_RDMA_SYS "/%s", node, name)), shown, (struct texts){0});
    if (kernels)
        carry_all(kernels, shown, (struct texts){0});
}

void lab_files_show_node(const struct lab_node *node, uint32_t number) {
    int fd = open("/sys/fs/cgroup", O_PATH | O_CLOEXEC);
    mount_sys(KERNEL_SYS);
    mount_sys("/sys");
    /* Programs read their limits there. */
    (void)mount(cli_format("/proc/self/fd/%d", fd), "/sys/fs/cgroup", NULL, MS_BIND | MS_REC, NULL);
    cover(LAB_FOLDER "/pci");
    if (lab_has_rdma(node)) {
        add_to_sys(number, "devices");
        add_to_sys(number, "class");
        add_to_sys(number, "class/pci_bus");
    }
    for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
        dress_half(&node->devices[slot], slot / LAB_HALVES, slot % LAB_HALVES);
}
