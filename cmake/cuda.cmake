# Adds the GPU executor to braid_core. nvcc only makes a fatbin, which the C code embeds, so nothing
# links against CUDA or C++.

set(BRAID_CUDA_MACHINES "90;121" CACHE STRING "Compute capabilities to compile the kernels for")
set(BRAID_CUDA_PTX "80" CACHE STRING "The compute capability of the PTX, for other GPUs")
set(BRAID_KERNELS "" CACHE FILEPATH "Another build's kernel.fatbin, to use in place of compiling")

if(BRAID_CUDA)
    find_program(BRAID_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(BRAID_CUDA AND BRAID_NVCC)
    execute_process(COMMAND ${BRAID_NVCC} --version OUTPUT_VARIABLE nvcc_says)
    string(REGEX MATCH "release ([0-9]+)" nvcc_release "${nvcc_says}")
    set(nvcc_major ${CMAKE_MATCH_1})
    get_filename_component(nvcc_path ${BRAID_NVCC} REALPATH)
    get_filename_component(nvcc_folder ${nvcc_path} DIRECTORY)
    find_path(BRAID_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include /usr/local/cuda/include)
endif()

if(NOT BRAID_CUDA)
    set(obstacle "BRAID_CUDA is OFF")
elseif(NOT BRAID_NVCC)
    set(obstacle "there is no nvcc on PATH, in CUDA_HOME or in /usr/local/cuda")
elseif(NOT nvcc_major GREATER_EQUAL 13)
    set(obstacle "${BRAID_NVCC} is not of CUDA 13 or later; -DBRAID_NVCC=PATH chooses another")
elseif(NOT BRAID_CUDA_INCLUDE)
    set(obstacle "there is no cuda.h beside ${BRAID_NVCC}")
endif()
if(obstacle)
    message(NOTICE "Braid: building for host memory only, since ${obstacle}.")
    target_sources(braid_core PRIVATE exec/cuda/absent.c)
    return()
endif()
set(BRAID_HAS_CUDA ON PARENT_SCOPE)

function(compile_kernels kernel fatbin)
    get_filename_component(name ${fatbin} NAME)
    set(machines -gencode=arch=compute_${BRAID_CUDA_PTX},code=compute_${BRAID_CUDA_PTX})
    foreach(machine ${BRAID_CUDA_MACHINES})
        list(APPEND machines -gencode=arch=compute_${machine},code=sm_${machine})
    endforeach()
    add_custom_command(
        OUTPUT ${fatbin}
        COMMAND ${BRAID_NVCC} -fatbin -std=c++17 -O3 --fmad=false ${machines} --threads 0
            $<$<BOOL:${BRAID_WERROR}>:--Werror=all-warnings> -I${CMAKE_CURRENT_SOURCE_DIR}
            -MMD -MF ${fatbin}.d -MT ${name} -o ${fatbin} ${kernel}
        DEPENDS ${kernel}
        DEPFILE ${fatbin}.d
        COMMAND_EXPAND_LISTS
        COMMENT "Compiling ${name}")
endfunction()

set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
if(BRAID_KERNELS)
    set(fatbin ${BRAID_KERNELS})
else()
    compile_kernels(${CMAKE_CURRENT_SOURCE_DIR}/exec/cuda/kernel.cu ${fatbin})
endif()

target_sources(braid_core PRIVATE ${fatbin}
    exec/cuda/device.c exec/cuda/driver.c exec/cuda/gpu.c exec/cuda/launch.c exec/cuda/ipc.c
    exec/cuda/order.c)
target_include_directories(braid_core SYSTEM PRIVATE ${BRAID_CUDA_INCLUDE})
set_source_files_properties(exec/cuda/device.c PROPERTIES
    COMPILE_DEFINITIONS BRAID_FATBIN="${fatbin}" OBJECT_DEPENDS ${fatbin})
