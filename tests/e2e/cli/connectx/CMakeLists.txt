# The emulated ConnectX. The programs use plain verbs, and rdma.py runs them inside labs.
find_program(BRAID_PYTHON python3 REQUIRED)

add_library(lab_fixture STATIC fixture.c)
target_include_directories(lab_fixture PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(lab_fixture PUBLIC verbs_end ${CMOCKA_LIBRARY} ${CMAKE_DL_LIBS})

foreach(name objects transfers faults nodes)
    add_executable(lab_${name} ${name}.c)
    target_link_libraries(lab_${name} PRIVATE lab_fixture)
    set_target_properties(lab_${name} PROPERTIES SKIP_BUILD_RPATH ON)
    add_dependencies(label_native lab_${name})
endforeach()
add_dependencies(label_native braid connectx_speed)

add_test(NAME lab_rdma COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/rdma.py -v)
set_tests_properties(lab_rdma PROPERTIES LABELS native TIMEOUT 600 ENVIRONMENT
    "BUILD=${PROJECT_BINARY_DIR};SANITIZED=${BRAID_SANITIZE};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/e2e/cli/commands")
