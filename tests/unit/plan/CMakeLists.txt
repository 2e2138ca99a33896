add_library(braid_plan_support STATIC graph.c world.c)
target_include_directories(braid_plan_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(braid_plan_support PUBLIC braid_check ${CMOCKA_LIBRARY})

foreach(name checker choice quantise rows topology)
    braid_test(plan_${name} ${name}.c LIBRARIES braid_plan_support)
endforeach()
# Its many proofs would take minutes under emulation.
braid_test(plan_algorithms algorithms.c LIBRARIES braid_plan_support LABELS native)

find_program(BRAID_PYTHON python3 REQUIRED)
add_dependencies(label_native braid)
add_test(NAME plan_command COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/braid_plan.py -v)
set_tests_properties(plan_command PROPERTIES LABELS native TIMEOUT 600
    ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/e2e/cli/commands")

if(NOT BRAID_SANITIZE)
    add_dependencies(label_native nccl_deterministic)
    add_test(NAME plan_on_lab COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/on_lab.py -v)
    set_tests_properties(plan_on_lab PROPERTIES LABELS native TIMEOUT 600 SKIP_RETURN_CODE 77
        ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/e2e/cli/commands")
endif()
