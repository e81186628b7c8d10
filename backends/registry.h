/* Which backend serves which addresses. */
#ifndef BACKENDS_REGISTRY_H
#define BACKENDS_REGISTRY_H

#include <chunkpoint/backend.h>

typedef struct backend {
    ckpt_backend_ops ops;
    void *arg;
} backend;

/* Copies out the backend for an address, so it outlasts being unregistered. */
int registry_resolve(backend *out, const char *address);

#endif
