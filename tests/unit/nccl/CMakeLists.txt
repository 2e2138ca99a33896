# Through the public interface, in host memory and again on the GPU.
foreach(name arguments arithmetic deterministic fused graphs held interface overlaps packing quantised residency)
    braid_test(nccl_${name} ${name}.c LIBRARIES braid_ranks LABELS gpu)
endforeach()
foreach(name collectives failures groups lifecycle nonblocking recovery split)
    braid_test(nccl_${name} ${name}.c LIBRARIES braid_ranks LABELS gpu threads)
endforeach()
braid_test(nccl_failure_record failure_record.c LIBRARIES braid_ranks LABELS threads)
braid_test(nccl_init_cancel init_cancel.c LIBRARIES braid_ranks LABELS threads)
# One rank reads another's log through /proc.
braid_test(nccl_notices notices.c LIBRARIES braid_ranks LABELS native threads)
braid_test(nccl_idle idle.c LIBRARIES braid_ranks LABELS gpu)
# An emulator's threads, descriptors and heap are not the program's.
braid_test(nccl_leaks leaks.c LIBRARIES braid_ranks LABELS gpu native)
braid_test(nccl_abandoned abandoned.c LIBRARIES braid_ranks LABELS native)
# In host memory alone: the CUDA driver allocates as it likes.
braid_test(nccl_allocation allocation.c LIBRARIES braid_ranks)

# A sanitizer needs memory and descriptors of its own, and Python cannot load a library that has one.
if(NOT BRAID_SANITIZE)
    braid_test(nccl_guest guest.c LIBRARIES braid_ranks LABELS native)
    braid_test(nccl_guest_exit guest_exit.c LIBRARIES braid_ranks LABELS native)
    braid_test(nccl_limits limits.c LIBRARIES braid_ranks LABELS native)
    braid_test(nccl_unreached unreached.c LIBRARIES braid_ranks LABELS native)
    braid_test(nccl_stall stall.c LIBRARIES braid_ranks LABELS native)
    find_program(BRAID_PYTHON python3 REQUIRED)
    add_test(NAME nccl_table COMMAND ${BRAID_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/table.py -v)
    set_tests_properties(nccl_table PROPERTIES LABELS native TIMEOUT 120
        ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};CC=${CMAKE_C_COMPILER}")
endif()
