braid_test(fabric_devices devices.c)
braid_test(fabric_rdma rdma.c)
braid_test(fabric_roles roles.c)
