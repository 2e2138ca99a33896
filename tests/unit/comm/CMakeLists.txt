braid_test(comm_state state.c)
braid_test(comm_pack_trial pack_trial.c LIBRARIES braid_job)
