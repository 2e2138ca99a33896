cmake_minimum_required(VERSION 3.22)
project(braid VERSION 0.2.0 LANGUAGES C)

option(BRAID_CUDA "Build the GPU executor if nvcc is found" ON)
option(BRAID_TESTS "Build the tests" OFF)
option(BRAID_WERROR "Treat warnings as errors" OFF)
set(BRAID_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# A build folder keeps working when it is copied to another path.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_definitions(_GNU_SOURCE BRAID_VERSION="${PROJECT_VERSION}")
add_compile_options(
    "SHELL:-include \"${PROJECT_SOURCE_DIR}/src/base/libc.h\""
    -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
    -fno-semantic-interposition -fstack-protector-strong -ffp-contract=off
    -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=
    $<$<BOOL:${BRAID_WERROR}>:-Werror>)
if(BRAID_SANITIZE)
    add_compile_options(-fsanitize=${BRAID_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    # gcc warns of conversions in UBSan's own code. The builds without a sanitizer check ours.
    add_compile_options(-Wno-conversion)
    add_link_options(-fsanitize=${BRAID_SANITIZE})
    # From here on it is only a yes or a no, since a comma would split a generator expression.
    set(BRAID_SANITIZE ON)
endif()

if(SKBUILD AND NOT CMAKE_CROSSCOMPILING)
    include(packaging/borrow.cmake)
endif()
add_subdirectory(src)
add_subdirectory(cli)
add_subdirectory(packaging)
add_subdirectory(bench)
if(BRAID_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
