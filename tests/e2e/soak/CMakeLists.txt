# Seeded programs on lab clusters, under seeded faults. `make soak` runs the long forms.
find_program(BRAID_PYTHON python3 REQUIRED)

# The rank has the library's own objects linked in, so that census.c can count its rings.
add_executable(soak_rank batch.c census.c halfway.c main.c plant.c programs.c recovery.c team.c
    $<TARGET_OBJECTS:nccl>)
target_link_libraries(soak_rank PRIVATE braid_ranks)
target_link_options(soak_rank PRIVATE LINKER:--wrap=link_pool_take,--wrap=link_pool_give)
set_target_properties(soak_rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(soak_rank braid)
add_dependencies(label_native soak_rank)

if(NOT BRAID_SANITIZE)
    function(soak_test name pattern)
        add_test(NAME soak_${name}
            COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/ci.py -v -k ${pattern})
        set_tests_properties(soak_${name} PROPERTIES
            LABELS native TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
    endfunction()
    soak_test(programs random_programs)
    soak_test(recovery random_recoveries)
    soak_test(planted Planted)
endif()
