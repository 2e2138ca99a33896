# The command, run as a user runs it.
find_program(BRAID_PYTHON python3 REQUIRED)

add_library(cli_shim MODULE shim.c)
target_include_directories(cli_shim PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(cli_shim PRIVATE -fsemantic-interposition)
target_link_libraries(cli_shim PRIVATE ${CMAKE_DL_LIBS})

add_library(cli_mock_gpu MODULE mock_gpu.c mock_kernels.c)
target_include_directories(cli_mock_gpu PRIVATE ${PROJECT_SOURCE_DIR}/cli)
set_target_properties(cli_mock_gpu PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
set_target_properties(cli_shim cli_mock_gpu PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(label_native braid cli_shim cli_mock_gpu verbs_timeline)

find_path(BRAID_CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include)
add_library(cli_cuda_driver OBJECT cuda_driver.c)
target_include_directories(cli_cuda_driver PRIVATE ${PROJECT_SOURCE_DIR}/cli)
if(BRAID_CUDA_INCLUDE AND NOT CMAKE_CROSSCOMPILING)
    target_include_directories(cli_cuda_driver SYSTEM PRIVATE ${BRAID_CUDA_INCLUDE})
endif()

foreach(name bench bench_steps drawing lab timelines)
    add_test(NAME cli_${name} COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}.py -v)
    set_tests_properties(cli_${name} PROPERTIES
        LABELS native TIMEOUT 600 SKIP_RETURN_CODE 77
        ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};SANITIZED=${BRAID_SANITIZE}")
endforeach()
