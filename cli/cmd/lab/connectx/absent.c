/* What the model leaves out. A program that links these calls still loads, and is refused as by a
 * device that lacks the feature. The library also stands in for libmlx5, which would take the
 * model's objects for its own. */
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

/* None of them reads its arguments, so one function serves for all that return the same. */
#define ALIAS(name, function) extern __typeof__(function) name __attribute__((alias(#function)))

static void *no_object(void) {
    errno = EOPNOTSUPP;
    return NULL;
}

static int no_service(void) {
    return errno = EOPNOTSUPP;
}

static bool no(void) {
    return false;
}

ALIAS(ibv_create_ah, no_object);
ALIAS(ibv_create_srq, no_object);
ALIAS(ibv_qp_to_qp_ex, no_object);
ALIAS(ibv_reg_dmabuf_mr, no_object);
ALIAS(ibv_attach_mcast, no_service);
ALIAS(ibv_destroy_ah, no_service);
ALIAS(ibv_destroy_srq, no_service);
ALIAS(ibv_detach_mcast, no_service);
ALIAS(ibv_modify_srq, no_service);
ALIAS(ibv_query_ece, no_service);
ALIAS(ibv_query_srq, no_service);
ALIAS(ibv_resize_cq, no_service);
ALIAS(ibv_set_ece, no_service);
ALIAS(mlx5dv_is_supported, no);
