braid_test(comm_state state.c)
