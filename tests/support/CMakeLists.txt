# braid_job forks ranks. braid_ranks gives them a communicator of libnccl.so.2, and checked calls.
add_library(braid_job STATIC job.c number.c usage.c)
target_include_directories(braid_job PUBLIC ..)
target_link_libraries(braid_job PUBLIC braid_core ${CMOCKA_LIBRARY} m)

add_library(braid_ranks STATIC abandon.c call.c device.c rank.c)
target_link_libraries(braid_ranks PUBLIC braid_job nccl)
