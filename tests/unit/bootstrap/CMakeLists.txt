braid_test(bootstrap_conn conn.c)
braid_test(bootstrap_rendezvous rendezvous.c LABELS threads)
# These look at their own descriptors and limits, where qemu-user would add its own.
braid_test(bootstrap_comm_id_env comm_id_env.c LIBRARIES braid_ranks LABELS native)
braid_test(bootstrap_strangers strangers.c LIBRARIES braid_ranks LABELS native)
braid_test(bootstrap_forks forks.c LIBRARIES braid_ranks LABELS native)
braid_test(bootstrap_unused unused.c LIBRARIES braid_ranks LABELS native)
