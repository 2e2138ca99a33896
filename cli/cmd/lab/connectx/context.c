/* What all kinds of verbs object share: their context's list of them, and their engine's lock. */
#include "nic.h"

void cx_adopt(struct ibv_context *context, struct cx_resource *resource, void *object,
              void (*destroy)(void *)) {
    resource->object = object;
    resource->destroy = destroy;
    pthread_mutex_lock(&context->mutex);
    LIST_INSERT_HEAD(&((struct cx_context *)context)->resources, resource, in_context);
    pthread_mutex_unlock(&context->mutex);
}

void cx_disown(struct ibv_context *context, struct cx_resource *resource) {
    pthread_mutex_lock(&context->mutex);
    LIST_REMOVE(resource, in_context);
    pthread_mutex_unlock(&context->mutex);
}

/* A mutex is not fair, and a thread that spins would take it back at once. */
void cx_engine_lock(struct cx_engine *engine) {
    engine->waiters++;
    pthread_mutex_lock(&engine->lock);
    engine->waiters--;
}

void cx_engine_unlock(struct cx_engine *engine) {
    pthread_mutex_unlock(&engine->lock);
}
