/* Devices, limits, states and memlock. */
#include "fixture.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

static struct ibv_qp *make_qp(struct ibv_qp_cap *cap) {
    struct ibv_qp_init_attr shape = {
        .send_cq = a.cq, .recv_cq = a.cq, .cap = *cap, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(a.pd, &shape);
    *cap = shape.cap;
    return qp;
}

static void plain_names_have_the_versions_that_nccl_asks_for(void **state) {
    (void)state;
    char required[] = "get_device_list free_device_list get_device_name open_device close_device "
                      "get_async_event ack_async_event query_device query_port query_gid query_qp "
                      "query_pkey alloc_pd dealloc_pd reg_mr dereg_mr create_cq destroy_cq "
                      "create_qp modify_qp destroy_qp fork_init event_type_str";
    void *library = dlopen("libibverbs.so", RTLD_NOW);
    assert_ptr_equal(library, dlopen("libibverbs.so.1", RTLD_NOW));
    for (char *rest = required, name[64]; rest;) {
        snprintf(name, sizeof name, "ibv_%s", strsep(&rest, " "));
        assert_non_null(dlvsym(library, name, "IBVERBS_1.1"));
    }
    assert_non_null(dlvsym(library, "ibv_reg_mr_iova2", "IBVERBS_1.8"));
    assert_non_null(dlvsym(library, "ibv_set_ece", "IBVERBS_1.10"));
    assert_non_null(dlvsym(library, "ibv_reg_dmabuf_mr", "IBVERBS_1.12"));
    assert_int_equal(ibv_query_ece(a.qp, &(struct ibv_ece){0}), EOPNOTSUPP);
    assert_refused(ibv_reg_dmabuf_mr(a.pd, 0, 0, 0, -1, 0), EOPNOTSUPP);

    bool (*is_mlx5)(struct ibv_device *);
    *(void **)&is_mlx5 = dlvsym(dlopen("libmlx5.so", RTLD_NOW), "mlx5dv_is_supported", "MLX5_1.8");
    assert_false(is_mlx5(a.context->device));
}

/* NCCL goes from the device to its PCI address, and from that back to the folder. */
static void plain_devices_have_pci_paths(void **state) {
    (void)state;
    char path[PATH_MAX];
    char by_device[PATH_MAX];
    char by_bus[PATH_MAX];
    assert_non_null(realpath("/sys/class/infiniband/roceP2p1s0f1/device", by_device));
    const char *address = strrchr(by_device, '/') + 1;
    assert_string_equal(address + 3, "2:01:00.1");
    assert_memory_equal(by_device, "/sys/devices/pci", 16);
    snprintf(path, sizeof path, "/sys/class/pci_bus/%.7s/../../%.12s", address, address);
    assert_string_equal(realpath(path, by_bus), by_device);
    assert_string_equal(realpath("/sys/class/net/enP2p1s0f1np1/device", by_bus), by_device);
    assert_string_equal(port_file(DEVICE_A, "../../device/class"), "0x020000");
    assert_string_equal(port_file(DEVICE_A, "../../device/../max_link_width"), "4");
    assert_string_equal(port_file(DEVICE_A, "../../device/current_link_speed"), "32.0 GT/s PCIe");
}

static void plain_gids_are_in_a_connectxs_order(void **state) {
    (void)state;
    struct ibv_gid_entry entry;
    union ibv_gid gid;
    for (uint32_t index = 0; index < 4; index++) {
        assert_ok(ibv_query_gid_ex(a.context, 1, index, &entry, 0));
        assert_int_equal(entry.gid_type, index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1);
        assert_int_equal(entry.gid.raw[0], index < 2 ? 0xfe : 0);
    }
    assert_string_equal(port_file(DEVICE_A, "gids/3"), "0000:0000:0000:0000:0000:ffff:0a64:0001");
    assert_string_equal(port_file(DEVICE_A, "gid_attrs/types/2"), "IB/RoCE v1");
    assert_string_equal(port_file(DEVICE_A, "gid_attrs/types/3"), "RoCE v2");
    assert_string_equal(port_file(DEVICE_A, "gid_attrs/ndevs/3"), "enp1s0f0np0");
    assert_ok(ibv_query_gid(a.context, 1, 254, &gid));
    assert_memory_equal(&gid, &(union ibv_gid){0}, sizeof gid);
    assert_int_equal(ibv_query_gid(a.context, 1, 255, &gid), -1);
}

static void plain_queues_are_rounded_as_by_mlx5(void **state) {
    (void)state;
    struct ibv_qp_cap cap = {100, 100, 1, 1, 256};
    assert_ok(ibv_destroy_qp(make_qp(&cap)));
    assert_memory_equal(&cap, (&(struct ibv_qp_cap){128, 128, 1, 1, 316}), sizeof cap);
    cap = (struct ibv_qp_cap){100, 0, 1, 3, 64};
    assert_ok(ibv_destroy_qp(make_qp(&cap)));
    assert_memory_equal(&cap, (&(struct ibv_qp_cap){102, 0, 1, 4, 124}), sizeof cap);
    assert_int_equal(a.cq->cqe, 4 * END_DEPTH - 1);

    assert_ok(ibv_destroy_qp(make_qp(&(struct ibv_qp_cap){1, 1, 1, 1, 828})));
    assert_refused(make_qp(&(struct ibv_qp_cap){1, 1, 1, 1, 829}), EINVAL);
    assert_refused(make_qp(&(struct ibv_qp_cap){1, 1, 31, 1, 0}), EINVAL);
    assert_refused(make_qp(&(struct ibv_qp_cap){8193, 1, 1, 1, 0}), EINVAL);
    assert_refused(make_qp(&(struct ibv_qp_cap){1, 32769, 1, 1, 0}), EINVAL);
    assert_refused(ibv_create_cq(a.context, 1 << 22, NULL, NULL, 0), EINVAL);
}

static void plain_objects_in_use_stay(void **state) {
    (void)state;
    assert_int_equal(ibv_destroy_cq(a.cq), EBUSY);
    assert_int_equal(ibv_dealloc_pd(a.pd), EBUSY);
}

static void plain_registration_checks_memory_and_access(void **state) {
    (void)state;
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_refused(ibv_reg_mr(a.pd, a.memory, 1, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    assert_refused(ibv_reg_mr(a.pd, a.memory, 0, 0), EINVAL);
    assert_ok(ibv_dereg_mr(ibv_reg_mr(a.pd, page, 1, IBV_ACCESS_RELAXED_ORDERING)));
    munmap(page, 1);
    assert_refused(ibv_reg_mr(a.pd, page, 1, 0), EFAULT);
}

static void plain_each_move_takes_its_own_attributes(void **state) {
    (void)state;
    struct end_card card = end_card(&b);
    assert_int_equal(end_post(&a, IBV_WR_SEND, 0, 0, 0), EINVAL);
    assert_int_equal(end_move(&a, IBV_QPS_RTS), EINVAL);
    a.attributes.qp_state = IBV_QPS_RTR;
    assert_int_equal(ibv_modify_qp(a.qp, &a.attributes, IBV_QP_STATE | IBV_QP_AV), EINVAL);
    a.attributes.qp_state = IBV_QPS_INIT;
    assert_int_equal(ibv_modify_qp(a.qp, &a.attributes, IBV_QP_STATE | IBV_QP_TIMEOUT), EINVAL);
    a.attributes.ah_attr.is_global = 0;
    assert_int_equal(end_connect(&a, card), EINVAL);
    a.attributes.ah_attr.is_global = 1;
    a.attributes.ah_attr.grh.sgid_index = 9;
    assert_int_equal(end_connect(&a, card), ENODATA);
    a.attributes.ah_attr.grh.sgid_index = 1; /* IPv6, to IPv4 */
    assert_int_equal(end_connect(&a, card), EINVAL);
    assert_int_equal(state_of(&a), IBV_QPS_INIT);
    assert_ok(end_move(&a, IBV_QPS_RESET));
    assert_int_equal(end_receive(&a, 0, 0), EINVAL);
}

static void plain_error_flushes_and_reset_starts_afresh(void **state) {
    (void)state;
    connect_ends();
    assert_ok(end_receive(&a, 1, 0));
    assert_ok(end_move(&a, IBV_QPS_ERR));
    assert_int_equal(expect_completion(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 1);
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 2, 8, 0));
    struct ibv_wc flushed = expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
    assert_int_equal(flushed.wr_id, 2);
    assert_int_not_equal(flushed.opcode, IBV_WC_RDMA_WRITE);

    assert_ok(end_receive(&b, 3, 0));
    assert_ok(end_move(&b, IBV_QPS_ERR));
    for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
        assert_ok(end_move(end, IBV_QPS_RESET));
        assert_ok(end_move(end, IBV_QPS_INIT));
    }
    expect_no_completion(&b);
    connect_ends();
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_SUCCESS);
    assert_memory_equal(a.memory, b.memory, 8);
}

static void plain_only_polling_frees_a_queue(void **state) {
    (void)state;
    connect_ends();
    assert_int_equal(end_post(&a, IBV_WR_SEND, 0, 61, IBV_SEND_INLINE), ENOMEM);
    for (uint32_t i = 0; i < END_DEPTH; i++) {
        assert_ok(end_receive(&b, 0, 0));
        assert_ok(end_post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, i, 1, i == 1 ? SIGNALED : 0));
    }
    EVENTUALLY(b.memory[END_DEPTH - 1]);
    assert_int_equal(end_post(&a, IBV_WR_RDMA_WRITE, 0, 0, 0), ENOMEM);
    assert_int_equal(end_receive(&b, 0, 0), ENOMEM);
    expect_completion(&a, IBV_WC_SUCCESS);
    expect_completion(&b, IBV_WC_SUCCESS);
    assert_ok(end_receive(&b, 0, 0));
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 0, 0));
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 0, 0));
    assert_int_equal(end_post(&a, IBV_WR_RDMA_WRITE, 0, 0, 0), ENOMEM);
}

static void plain_a_nonblocking_context_without_events_says_so(void **state) {
    (void)state;
    struct ibv_async_event event;
    assert_ok(fcntl(a.context->async_fd, F_SETFL, O_NONBLOCK));
    assert_int_equal(ibv_get_async_event(a.context, &event), -1);
    assert_int_equal(errno, EAGAIN);
}

/* How many times the memory of `a` can be registered, up to 16. Closing the device undoes it. */
static uint32_t count_registrations(void) {
    struct ibv_context *context = end_open_device(DEVICE_A);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    uint32_t count = 0;
    while (count < 16 && ibv_reg_mr(pd, a.memory, MEMORY, 0))
        count++;
    assert_true(count == 16 || errno == ENOMEM);
    assert_ok(ibv_close_device(context));
    return count;
}

static void plain_memlock_is_boundless_until_it_is_lowered(void **state) {
    (void)state;
    struct rlimit usual;
    assert_int_equal(count_registrations(), 16);
    assert_ok(getrlimit(RLIMIT_MEMLOCK, &usual));
    assert_ok(setrlimit(RLIMIT_MEMLOCK,
                        &(struct rlimit){usual.rlim_cur > 1 << 16 ? 1 << 16 : 0, usual.rlim_max}));
    uint32_t count = count_registrations();
    assert_ok(setrlimit(RLIMIT_MEMLOCK, &usual));
    assert_int_equal(count, 0);
}

/* Of 8 MiB, the two ends hold 2, and a little more for their queues. */
static void memlock_charges_each_registration_and_queue(void **state) {
    (void)state;
    assert_int_equal(count_registrations(), 5);
    struct ibv_cq *cq = ibv_create_cq(a.context, MEMORY / 64 - 1, NULL, NULL, 0);
    assert_int_equal(count_registrations(), 4);
    struct ibv_qp *qp = make_qp(&(struct ibv_qp_cap){2 * MEMORY / 256, 0, 1, 1, 0});
    assert_int_equal(count_registrations(), 2);
    assert_refused(ibv_create_cq(a.context, 4 * MEMORY / 64 - 1, NULL, NULL, 0), ENOMEM);
    assert_ok(ibv_destroy_qp(qp));
    assert_ok(ibv_destroy_cq(cq));

    /* Two bytes on two pages cost two pages. */
    uint32_t page = (uint32_t)getpagesize();
    struct ibv_mr *straddling[MEMORY / 4096];
    for (uint32_t i = 0; i < MEMORY / page; i++)
        straddling[i] = ibv_reg_mr(a.pd, a.memory + page - 1, 2, 0);
    assert_int_equal(count_registrations(), 3);
    for (uint32_t i = 0; i < MEMORY / page; i++)
        assert_ok(ibv_dereg_mr(straddling[i]));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_ENDS(plain_names_have_the_versions_that_nccl_asks_for),
        WITH_ENDS(plain_devices_have_pci_paths),
        WITH_ENDS(plain_gids_are_in_a_connectxs_order),
        WITH_ENDS(plain_queues_are_rounded_as_by_mlx5),
        WITH_ENDS(plain_objects_in_use_stay),
        WITH_ENDS(plain_registration_checks_memory_and_access),
        WITH_ENDS(plain_each_move_takes_its_own_attributes),
        WITH_ENDS(plain_error_flushes_and_reset_starts_afresh),
        WITH_ENDS(plain_only_polling_frees_a_queue),
        WITH_ENDS(plain_a_nonblocking_context_without_events_says_so),
        WITH_ENDS(plain_memlock_is_boundless_until_it_is_lowered),
        WITH_ENDS(memlock_charges_each_registration_and_queue),
    };
    return RUN_TESTS(tests, argc, argv);
}
