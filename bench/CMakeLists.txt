# What bench/figures runs beside the command. `--target figures` builds all that it needs.
add_custom_target(figures DEPENDS braid)

# Debian ships mpicc apart from its headers, and FindMPI stops the whole build on finding it so.
execute_process(COMMAND mpicc -E -include mpi.h -x c /dev/null
    RESULT_VARIABLE lacks_mpi OUTPUT_QUIET ERROR_QUIET)
if(NOT lacks_mpi AND NOT CMAKE_CROSSCOMPILING)
    find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND)
    add_library(over_mpi MODULE EXCLUDE_FROM_ALL over_mpi.c)
    target_include_directories(over_mpi PRIVATE ${PROJECT_SOURCE_DIR}/include)
    target_compile_options(over_mpi PRIVATE -Wno-unused-parameter)
    target_link_libraries(over_mpi PRIVATE MPI::MPI_C)
    set_target_properties(over_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
    add_dependencies(figures over_mpi)
endif()

if(BRAID_HAS_CUDA)
    set(machines -gencode=arch=compute_${BRAID_CUDA_PTX},code=compute_${BRAID_CUDA_PTX})
    foreach(machine ${BRAID_CUDA_MACHINES})
        list(APPEND machines -gencode=arch=compute_${machine},code=sm_${machine})
    endforeach()
    set(links_of_bare_exchange verbs_end connectx)
    foreach(name floors pack_speed fused_speed bare_exchange)
        list(TRANSFORM links_of_${name} REPLACE "(.+)" "-Xlinker=$<TARGET_FILE:\\1>"
            OUTPUT_VARIABLE links)
        add_custom_command(
            OUTPUT ${name}
            COMMAND ${BRAID_NVCC} -std=c++17 -O3 ${machines} -I${PROJECT_SOURCE_DIR}/src
                -I${PROJECT_SOURCE_DIR}/include -MD -MF ${name}.d
                -o ${name} ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu ${links} -ldl
            DEPENDS ${name}.cu ${links_of_${name}}
            DEPFILE ${name}.d
            COMMENT "Compiling ${name}")
        add_custom_target(bench_${name} DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/${name})
        add_dependencies(figures bench_${name})
    endforeach()
endif()

add_executable(communicators communicators.c)
target_link_libraries(communicators PRIVATE nccl braid_core)
add_dependencies(figures communicators)

add_executable(sealing sealing.c)
target_link_libraries(sealing PRIVATE braid_core)

add_executable(planning EXCLUDE_FROM_ALL planning.c)
target_link_libraries(planning PRIVATE braid_core)
add_dependencies(figures planning)

# Plain verbs. These programs have no run path, so they get the libibverbs of wherever they run.
add_library(verbs_end STATIC verbs_end.c)
target_include_directories(verbs_end PUBLIC .)
target_link_libraries(verbs_end PUBLIC connectx)
add_executable(connectx_speed connectx_speed.c)
target_link_libraries(connectx_speed PRIVATE verbs_end)
set_target_properties(connectx_speed PROPERTIES SKIP_BUILD_RPATH ON)
add_dependencies(figures connectx_speed)

add_library(verbs_timeline MODULE verbs_timeline.c verbs_tap.c)
target_link_libraries(verbs_timeline PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(verbs_timeline PROPERTIES
    C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(figures verbs_timeline)
