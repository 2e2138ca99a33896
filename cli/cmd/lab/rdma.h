/* The supervisor's side of the emulated ConnectX-7s. The nodes' side is the library in connectx/.
 */
#pragma once

#include <poll.h>

#include "cmd/lab/connectx/shared.h"
#include "cmd/lab/lab.h"

_Static_assert((int)CX_NODES == LAB_NODES_MAX && (int)CX_HALVES == LAB_MANAGEMENT &&
                   (int)CX_LINKS == LAB_HALVES,
               "the model's nodes are the lab's");

/* A node's additions to /sys/class and /sys/devices, by its number. */
#define LAB_RDMA_SYS CX_FOLDER "/node%u"
#define LAB_RDMA_LIBRARIES CX_FOLDER "/lib"

/* rdma.c */

/* After the network is built. Gives a descriptor to poll for each node. */
void lab_rdma_start(struct lab *lab, struct pollfd *watches);
/* After each poll. Returns the milliseconds until it is next needed. */
int lab_rdma_serve(struct lab *lab, const struct pollfd *watches);
/* Brings the RDMA devices into line with the network devices and the cables. */
void lab_rdma_follow(struct lab *lab);

/* rdma_sysfs.c */

/* Also gives each half its `pci`. */
void lab_rdma_sysfs_make(struct lab *lab, uint32_t node);
void lab_rdma_sysfs_show_port(const struct lab *lab, uint32_t node, uint32_t slot);
void lab_rdma_sysfs_show_gid(const struct lab *lab, uint32_t node, uint32_t slot, uint32_t index,
                             const char *netdev);
void lab_rdma_sysfs_show_counters(const struct lab *lab, uint32_t node, uint32_t slot);

/* rdma_library.c */

/* In the supervisor: makes the stand-in the libibverbs that programs find. */
void lab_rdma_library_install(void);
