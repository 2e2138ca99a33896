# Whole jobs on the clusters of `braid lab`. tests/softroce runs the same puppet on Soft-RoCE.
find_program(BRAID_PYTHON python3 REQUIRED)

add_executable(cluster_puppet puppet.c)
target_link_libraries(cluster_puppet PRIVATE braid_ranks)
set_target_properties(cluster_puppet PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(cluster_puppet braid)
add_dependencies(label_native cluster_puppet)
add_dependencies(label_verbs cluster_puppet)

if(NOT BRAID_SANITIZE)
    foreach(name cabling failover finding growth interrupted introductions losses lossy rdma recipes
                 sealed stalls unreachable)
        add_test(NAME cluster_${name}
            COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}.py -v)
        set_tests_properties(cluster_${name} PROPERTIES
            LABELS native TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
    endforeach()
endif()
