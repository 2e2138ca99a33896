find_package(Threads REQUIRED)
find_library(SODIUM_ARCHIVE libsodium.a REQUIRED)

# Everything below the entry points. The tests and the command link it too.
file(GLOB sources CONFIGURE_DEPENDS
    base/*.c fabric/*.c transport/*.c transport/*/*.c bootstrap/*.c link/*.c link/*/*.c plan/*.c
    plan/algorithms/*.c plan/cost/*.c
    exec/*.c comm/*.c telemetry/*.c)
add_library(braid_core STATIC ${sources} exec/host/host.c exec/host/combine.c exec/host/norm.c
    exec/host/pack.c exec/host/quantise.c exec/cuda/small_kernel.c exec/cuda/small_steps.c)
target_include_directories(braid_core PUBLIC . ../include)
target_compile_definitions(braid_core PUBLIC $<$<BOOL:${BRAID_TESTS}>:BRAID_ASSERTS=1>)
target_link_libraries(braid_core PUBLIC ${SODIUM_ARCHIVE} Threads::Threads ${CMAKE_DL_LIBS})

# The schedules' checker, for the tests and the command alone.
file(GLOB checker CONFIGURE_DEPENDS plan/check/*.c)
add_library(braid_check STATIC ${checker})
target_link_libraries(braid_check PUBLIC braid_core)

function(add_host_loops isa)
    add_library(braid_loops_${isa} OBJECT exec/host/loops.c)
    target_include_directories(braid_loops_${isa} PRIVATE .)
    target_compile_definitions(braid_loops_${isa} PRIVATE HOST_ISA=${isa})
    target_compile_options(braid_loops_${isa} PRIVATE -O3 -fno-trapping-math ${ARGN})
    target_sources(braid_core PRIVATE $<TARGET_OBJECTS:braid_loops_${isa}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    add_host_loops(sse2)
    add_host_loops(avx2 -mavx2)
    add_host_loops(avx512 -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    add_host_loops(neon)
else()
    message(FATAL_ERROR "Braid builds for x86_64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

include(../cmake/cuda.cmake)

file(GLOB entry_points CONFIGURE_DEPENDS nccl/*.c)
add_library(nccl SHARED ${entry_points})
target_link_libraries(nccl PRIVATE braid_core)
target_include_directories(nccl INTERFACE ../include)
set_target_properties(nccl PROPERTIES SOVERSION 2 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/nccl/exports.map)
# nodelete: the library's threads outlive a dlclose. Bsymbolic: a real NCCL in the same process
# must not catch its calls to itself.
target_link_options(nccl PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/nccl/exports.map
    LINKER:-z,nodelete LINKER:-z,now LINKER:-Bsymbolic
    $<$<NOT:$<BOOL:${BRAID_SANITIZE}>>:LINKER:--no-undefined>)
# So that a square root is one instruction, and the library needs no libm.
set_source_files_properties(exec/host/norm.c PROPERTIES COMPILE_OPTIONS "-O2;-fno-math-errno")
set_source_files_properties(exec/host/quantise.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
