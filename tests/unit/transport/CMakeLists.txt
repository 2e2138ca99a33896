add_library(braid_cable STATIC cable.c)
target_link_libraries(braid_cable PUBLIC braid_job)

braid_test(transport_conformance conformance.c LIBRARIES braid_cable LABELS verbs)
braid_test(transport_processes processes.c LIBRARIES braid_cable LABELS verbs)
braid_test(transport_verbs verbs.c LIBRARIES braid_cable LABELS verbs)
braid_test(transport_framing framing.c LIBRARIES braid_cable)
braid_test(transport_sealed sealed.c LIBRARIES braid_cable LABELS threads)
braid_test(transport_pool pool.c LABELS threads)

# Again on the lab's emulated ConnectX, which is stricter than Soft-RoCE.
if(NOT BRAID_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    foreach(name conformance verbs)
        add_test(NAME transport_${name}_in_lab
            COMMAND braid lab pair --rdma --ranks 0 -- $<TARGET_FILE:transport_${name}>)
        set_tests_properties(transport_${name}_in_lab PROPERTIES LABELS native TIMEOUT 600
            SKIP_REGULAR_EXPRESSION "cannot make namespaces|privileged container")
    endforeach()
endif()
